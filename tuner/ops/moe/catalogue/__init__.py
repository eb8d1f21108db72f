"""The MoE kernels that an aiter holds, read from its source."""

from functools import cache

from tuner.aiter.tree import AiterTree
from tuner.ops.moe.catalogue.flydsl import FlyDsl, FlyDslLayout
from tuner.ops.moe.catalogue.kernel import Kernel, Source, Types
from tuner.ops.moe.catalogue.mxmoe import Mxmoe
from tuner.ops.moe.catalogue.native import Asm, Ck, CkTile, Opus

_SOURCES: tuple[type[Source], ...] = (Ck, CkTile, Asm, Opus, FlyDsl, FlyDslLayout, Mxmoe)
KERNEL_SOURCES = tuple(dict.fromkeys(pattern for source in _SOURCES for pattern in source.files))
PREFIXES = tuple(prefix for source in _SOURCES for prefix in source.prefixes)


class Catalogue:
    """The kernels for one set of types. A list that cannot be read costs only its own kernels."""

    def __init__(self, tree: AiterTree, types: Types) -> None:
        self.listed: dict[str, Kernel] = {}
        self.faults: dict[str, str] = {}  # by the label of the list
        self._sources = [source(tree, types) for source in _SOURCES]
        for source in self._sources:
            try:
                self.listed |= {kernel.name: kernel for kernel in source.listed()}
            except Exception as error:  # this runs aiter's code, of a release that we may never have seen
                self._blame(source, error)

    def find(self, name: str) -> Kernel | None:
        """The kernel, if it is listed or aiter's parser takes its name."""
        if name in self.listed:
            return self.listed[name]
        if source := self._source_of(name):
            try:
                return source.parsed(name)
            except Exception as error:
                self._blame(source, error)
        return None

    def denies(self, name: str) -> bool:
        """Whether the list that would hold the name could be read, and lacks it."""
        source = self._source_of(name)
        return source is not None and self.find(name) is None and source.label not in self.faults

    def _source_of(self, name: str) -> Source | None:
        return next((source for source in self._sources if name.startswith(source.prefixes)), None)

    def _blame(self, source: Source, error: Exception) -> None:
        self.faults.setdefault(source.label, f"{type(error).__name__}: {error}")


@cache
def catalogue_of(tree: AiterTree, types: Types) -> Catalogue:
    return Catalogue(tree, types)
