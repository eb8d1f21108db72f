"""Opus kernels. A row names one by its id, and aiter's module is compiled from a list of ids."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, cached_property
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from tuner.aiter.definitions import load_definitions, run_file
from tuner.aiter.modules import FoundBy, Module
from tuner.aiter.tree import AiterTree
from tuner.core.candidate import Candidate
from tuner.core.shape import Shape
from tuner.core.table import Row
from tuner.ops.catalogue import Catalogue, Source
from tuner.ops.family import Launcher, ShapeType, Space
from tuner.ops.finding import Finding
from tuner.ops.gemm.a8w8.tables import BLOCKSCALE_BPRESHUFFLE_TABLE, EightBitShape
from tuner.ops.gemm.bf16.table import BF16_TABLE, Bf16Shape
from tuner.ops.gemm.family import GemmKernel, choice_of
from tuner.ops.gemm.native.family import LibraryFamily, row_error
from tuner.ops.gemm.shape import BF16, FP32
from tuner.support.csv_files import Cells

CATALOGUE = "csrc/opus_gemm/opus_gemm_common.py"
TUNER = "csrc/opus_gemm/opus_gemm_tune.py"
_BUILDER = "_ensure_kids_compiled"


def _fp8_kernels(source: Source) -> list[GemmKernel]:
    return [GemmKernel(index, k.name, k) for index, k in _defined(source.tree)["gfx942_a8w8_kernels_list"].items()]


def _bf16_kernels(source: Source) -> Iterator[GemmKernel]:
    for index, k in _defined(source.tree)["kernels_list"].items():
        if k.kernel_tag.startswith("a16w16") and (getattr(k, "arch_prefix", "") or "gfx950") == source.gfx:
            yield GemmKernel(index, k.name, k)


class _OpusFamily(LibraryFamily[ShapeType]):
    libtype = "opus"
    module = "module_deepgemm_opus"

    def chosen(self, cells: Cells) -> tuple[str, int]:
        index = int(cells.get(self.table.id_column, -1))
        kernel = self.kernel_numbered(index)
        return kernel.name if kernel else f"with {self.table.id_column} {index}", 0

    def warnings(self) -> list[str]:
        unknown = "it is unknown how this aiter adds kernels to its Opus module, so only those that it holds can win"
        return super().warnings() or ([] if self._can_build else [unknown])

    @cached_property
    def _can_build(self) -> bool:
        return _BUILDER in self.tree.capabilities.code(TUNER).functions

    def bind(self, shape: ShapeType, candidate: Candidate) -> Launcher:
        launcher = super().bind(shape, candidate)
        if self._can_build:  # all at once, as the module is loaded only once
            _build(self.tree, _device_ids(self.tree, self.machine.device.gfx))
        return launcher

    def modules_for(self, row: Row) -> list[Module]:
        index = int(row.cells.get(self.table.id_column, -1))
        return [Module(self.module, str(index), FoundBy.NUMBER, index in self._stock_ids or not self._can_build)]

    def build_module(self, rows: Sequence[Row], launch: Callable[[], object]) -> None:
        """A plain build reads aiter's own bf16 rows, and not the table in force."""
        _build(self.tree, tuple(int(module.kernel) for row in rows for module in self.modules_for(row)))

    @cached_property
    def _stock_ids(self) -> set[int]:
        """Returns the ids in a build from aiter's own rows."""
        shipped = {int(row.cells[self.table.id_column]) for row in self.shipped}
        return shipped | set(_defined(self.tree).get("HEURISTIC_DEFAULT_KIDS", ()))


class BlockscaleBpreshuffleOpus(_OpusFamily[EightBitShape]):
    """These are the FP8 kernels of gfx942, which do not split K."""

    name = "aiter_a8w8_blockscale_bpreshuffle_opus"
    table = BLOCKSCALE_BPRESHUFFLE_TABLE
    catalogue = Catalogue("Opus", (CATALOGUE,), _fp8_kernels)
    allowed: Space = {"splitK": range(1)}
    devices = ("gfx942",)
    entries = ("aiter.ops.opus.gemm_op_a8w8:_opus_gemm_a8w8_blockscale_bpreshuffle_tune_raw",)
    public = "gemm_a8w8_blockscale_bpreshuffle"

    def splits(self, kernel: GemmKernel, shape: EightBitShape) -> Collection[int]:
        tile = kernel.traits
        return () if shape.n % tile.B_N or shape.k % tile.B_K or (shape.m % tile.B_M and not tile.has_oob) else (0,)


class Bf16Opus(_OpusFamily[Bf16Shape]):
    """splitK is the number of slices, which go through a workspace; 0 leaves it to the kernel."""

    name = "aiter_bf16_opus"
    table = BF16_TABLE
    catalogue = Catalogue("Opus", (CATALOGUE, TUNER), _bf16_kernels)
    allowed: Space = {"splitK": range(17)}
    entries = ("aiter.ops.opus.gemm_op_a16w16:_opus_gemm_a16w16_tune_raw",)

    def does(self, shape: Shape) -> bool:
        if not isinstance(shape, Bf16Shape):
            return False
        return shape.dtype == BF16 and shape.outdtype in (BF16, FP32) and not (shape.scaled or shape.shuffled)

    def splits(self, kernel: GemmKernel, shape: Bf16Shape) -> Collection[int]:
        defined, rules, instance = _defined(self.tree), _rules(self.tree), kernel.traits
        is_split = kernel.id in defined["SPLITK_KIDS"]
        if not is_split and (kernel.id not in defined["NON_SPLITK_KIDS"] or shape.k % 128):
            return ()
        if rules.kid_rejects_shape(instance, shape.m, shape.n, shape.k) or rules.kid_rejects_bias(instance, shape.bias):
            return ()
        if _has_bf16_workspace(instance) and shape.outdtype != BF16:
            return ()
        if not is_split:
            return (0,)
        splits: list[int] = rules.candidate_splitK(shape.m, shape.n, shape.k, 1, self.machine.device.cu_num, instance)
        return splits

    def slices(self, candidate: Candidate) -> int:
        # The slices are summed in float32, so however many there are, they amount to one more rounding.
        kernel = self.listing.find(choice_of(candidate)[0])
        return 2 if kernel and _has_bf16_workspace(kernel.traits) else 1

    def chosen(self, cells: Cells) -> tuple[str, int]:
        return super().chosen(cells)[0], int(cells.get("splitK", 0))

    def row_findings(self, cells: Cells, shape: Bf16Shape) -> Iterator[Finding]:
        if self.chosen(cells)[1] < 0:
            yield row_error("splitK counts the slices here, and cannot be negative")


@cache
def _device_ids(tree: AiterTree, gfx: str) -> tuple[int, ...]:
    """Returns the ids of all the kernels that rows for this architecture can name."""
    defined = _defined(tree)
    wanted = {*defined["SPLITK_KIDS"], *defined["NON_SPLITK_KIDS"], *defined.get("gfx942_a8w8_kernels_list", ())}
    listed = defined["kernels_list"]
    ids = sorted(wanted & listed.keys())
    return tuple(i for i in ids if (getattr(listed[i], "arch_prefix", "") or "gfx950") == gfx)


def _has_bf16_workspace(instance: Any) -> bool:
    return getattr(instance, "splitk_workspace_dtype", "") == "bf16_t"


@cache
def _defined(tree: AiterTree) -> dict[str, Any]:
    return run_file(tree.path(CATALOGUE), {})


@cache
def _rules(tree: AiterTree) -> SimpleNamespace:
    """Returns the tests by which aiter's tuner keeps a kernel from shapes that it would get wrong."""
    names = ("kid_rejects_shape", "kid_rejects_bias", "candidate_splitK")
    return SimpleNamespace(
        **load_definitions(tree.path(TUNER), names, {"dtypes": SimpleNamespace(bf16=BF16, fp32=FP32)})
    )


@cache
def _build(tree: AiterTree, ids: tuple[int, ...]) -> None:
    """Has aiter's own tuner add these kernels to the Opus module."""
    sys.path.insert(0, str(tree.path(TUNER).parent))
    getattr(import_module(tree.path(TUNER).stem), _BUILDER)(ids)
