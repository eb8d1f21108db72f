"""aiter's two families of native a4w4 GEMM kernels, and their catalogues. splitK is the log2 of the slices."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from tuner.aiter.tree import AiterTree
from tuner.core.candidate import Candidate
from tuner.core.outcomes import Failed, Outcome
from tuner.core.shape import Shape
from tuner.ops.catalogue import Catalogue, Listing, Source
from tuner.ops.family import Launcher, Space
from tuner.ops.gemm.a4w4.table import A4W4_TABLE, A4w4Shape
from tuner.ops.gemm.family import CatalogueFamily, CkModuleFamily, GemmKernel, choice_of
from tuner.support.csv_files import Cells

CK_MODULE = "module_gemm_a4w4_blockscale"
_CK = "csrc/ck_gemm_a4w4_blockscale/gemm_a4w4_blockscale_common.py"
_ASM = "hsa/gfx950/f4gemm/f4gemm_bf16_per1x32Fp4.csv"
_LOG2_SLICES = range(7)
_PROBE_SHAPE = A4w4Shape(32, 512, 1024)
_MISSING = re.compile(r"is out of range|not find kernel|failed to open|No such file")


class A4w4Tile(NamedTuple):
    """This is the traits of a kernel."""

    m: int
    n: int
    k: int  # in elements
    splits: bool  # whether it honours splitK


def is_asm(kernel_name: str) -> bool:
    return "_ZN" in kernel_name


def is_opus(kernel_name: str) -> bool:
    return kernel_name.startswith("opus_a4w4_")


def _ck_kernels(source: Source) -> Iterator[GemmKernel]:
    """CK counts K in bytes of two values each."""
    for index, k in source.defined(_CK, "kernels_list")["kernels_list"].items():
        yield GemmKernel(index, k.name, A4w4Tile(k.MPerBLOCK, k.NPerBLOCK, 2 * k.KPerBLOCK, splits=True))


def _asm_kernels(source: Source) -> Iterator[GemmKernel]:
    """Yields those for preshuffled weights. An id is only a label, numbered on from the CK kernels as aiter does."""
    listed = sorted(
        (int(row["tilem"]), int(row["tilen"]), row["knlname"], row["splitk"] == "1")
        for row in source.rows(_ASM)
        if row["bpreshuffle"] == "1"
    )
    for index, (m, n, name, splits) in enumerate(listed, start=len(AiterCk.catalogue.of(source).by_name) + 1):
        yield GemmKernel(index, name, A4w4Tile(m, n, 256, splits))


class _A4w4Family(CatalogueFamily[A4w4Shape]):
    table = A4W4_TABLE
    allowed: Space = {"splitK": _LOG2_SLICES}
    missing: frozenset[str] = frozenset()

    def probe(self, run: Callable[[Shape, Candidate], Outcome]) -> list[str]:
        outcomes = {name: run(_PROBE_SHAPE, self.candidate(name, 0)) for name in self.listing.by_name}
        failures = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Failed)}
        self.missing = frozenset(name for name, failure in failures.items() if _MISSING.search(failure.detail))
        return sorted(self.missing)

    def candidates(self, shape: A4w4Shape, space: Space) -> list[Candidate]:
        return [found for found in super().candidates(shape, space) if choice_of(found)[0] not in self.missing]

    def chosen(self, cells: Cells) -> tuple[str, int]:
        kernel = self.listing.find(name := cells["kernelName"])
        return name, 0 if kernel and not kernel.traits.splits else int(cells.get("splitK", 0))

    def from_cells(self, cells: Cells) -> Candidate | None:
        name = cells["kernelName"]
        is_ours = name and "/" not in name and not is_opus(name) and is_asm(name) == isinstance(self, AiterAsm)
        return self.candidate(*self.chosen(cells)) if is_ours else None


class AiterAsm(_A4w4Family):
    name = "aiter_asm"
    catalogue = Catalogue("ASM", (_ASM,), _asm_kernels)

    def splits(self, kernel: GemmKernel, shape: A4w4Shape) -> list[int]:
        tile: A4w4Tile = kernel.traits
        if (tile.m, tile.n) == (128, 512) and shape.n % 512:
            return []  # aiter's own heuristic avoids this one there
        # aiter rounds each split up to whole K tiles, so further splits would launch the same work.
        choices = _LOG2_SLICES if tile.splits else [0]
        return [log2 for log2 in choices if shape.k % 2**log2 == 0 and shape.k > 2**log2 // 2 * tile.k]

    def default(self, shape: A4w4Shape) -> Candidate:
        return Candidate(self.name)

    def bind(self, shape: A4w4Shape, candidate: Candidate) -> Launcher:
        from tuner.ops.gemm.a4w4.calls import asm_gemm, launcher

        name, log2_splits = choice_of(candidate)
        name = self.kernel_named(name).name if candidate.params else ""
        return launcher(partial(asm_gemm, name=name, log2_splits=log2_splits), log2_splits)


class AiterCk(_A4w4Family, CkModuleFamily[A4w4Shape]):
    name = "aiter_ck"
    module = CK_MODULE
    catalogue = Catalogue("CK", (_CK,), _ck_kernels)

    def splits(self, kernel: GemmKernel, shape: A4w4Shape) -> list[int]:
        return [log2 for log2 in _LOG2_SLICES if shape.k % (2**log2 * kernel.traits.k) == 0]

    def bind(self, shape: A4w4Shape, candidate: Candidate) -> Launcher:
        from tuner.ops.gemm.a4w4.calls import ck_gemm, launcher

        name, log2_splits = choice_of(candidate)
        return launcher(partial(ck_gemm, kernel_id=self.kernel_named(name).id, log2_splits=log2_splits), log2_splits)


def listing_for(kernel_name: str, tree: AiterTree) -> Listing[GemmKernel]:
    """Returns the catalogue that would hold the name."""
    return (AiterAsm if is_asm(kernel_name) else AiterCk).catalogue.of(Source(tree, "gfx950"))
