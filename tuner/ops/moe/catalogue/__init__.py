"""The MoE kernels that an aiter holds, from all its catalogues."""

from functools import cache

from tuner.aiter.tree import AiterTree
from tuner.ops.catalogue import Listing, Source
from tuner.ops.moe.catalogue.flydsl import FLYDSL, FLYDSL_LAYOUT
from tuner.ops.moe.catalogue.kernel import MoeKernel, MoeTypes
from tuner.ops.moe.catalogue.mxmoe import MXMOE
from tuner.ops.moe.catalogue.native import ASM, CK, CK_TILE, OPUS

CATALOGUES = (CK, CK_TILE, ASM, OPUS, FLYDSL, FLYDSL_LAYOUT, MXMOE)
KERNEL_SOURCES = tuple(dict.fromkeys(pattern for catalogue in CATALOGUES for pattern in catalogue.files))
PREFIXES = tuple(prefix for catalogue in CATALOGUES for prefix in catalogue.prefixes)


class MoeKernels:
    """These are the kernels for one set of types."""

    def __init__(self, tree: AiterTree, types: MoeTypes) -> None:
        self._listings = [catalogue.of(Source(tree, types.gfx, types)) for catalogue in CATALOGUES]
        self.listed = {kernel.name: kernel for listing in self._listings for kernel in listing.kernels}

    @property
    def faults(self) -> dict[str, str]:
        """Says why some catalogues could not be read, by their labels."""
        return {listing.catalogue.label: listing.fault for listing in self._listings if listing.fault}

    def find(self, name: str) -> MoeKernel | None:
        return self.listed.get(name) or next((listing.find(name) for listing in self._holding(name)), None)

    def denies(self, name: str) -> bool:
        """Tells whether the catalogue that would hold the name could be read, and lacks it."""
        return name not in self.listed and any(listing.denies(name) for listing in self._holding(name))

    def _holding(self, name: str) -> list[Listing[MoeKernel]]:
        return [listing for listing in self._listings if name.startswith(listing.catalogue.prefixes)]


@cache
def moe_kernels(tree: AiterTree, types: MoeTypes) -> MoeKernels:
    return MoeKernels(tree, types)
