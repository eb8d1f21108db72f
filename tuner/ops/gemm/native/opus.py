"""Opus kernels. A row names one by its id, and aiter's module is compiled from a list of ids."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any, ClassVar

from tuner.aiter.definitions import load_definitions
from tuner.aiter.modules import jit_directory
from tuner.aiter.tree import AiterTree
from tuner.aiter.whole_file import run_file
from tuner.csv_files import Cells
from tuner.ops.gemm.bf16.table import Bf16Shape
from tuner.ops.gemm.native.library import Kernel, Library, Target
from tuner.ops.gemm.rebuilding import TUNE_AGAIN
from tuner.ops.gemm.shape import BF16, FP32, GemmShape
from tuner.tables.table import Row

CATALOGUE = "csrc/opus_gemm/opus_gemm_common.py"
TUNER = "csrc/opus_gemm/opus_gemm_tune.py"
MODULE = "module_deepgemm_opus"
_ID_LIST = "build/compiled_kids_opus.json"  # beside the modules


@dataclass(frozen=True, eq=False, kw_only=True)
class Opus(Library):
    """As it stands, the FP8 kernels of gfx942, which do not split K."""

    def read(self, tree: AiterTree, gfx: str) -> list[Kernel]:
        return [Kernel(index, k.name, k) for index, k in _defined(tree)["gfx942_a8w8_kernels_list"].items()]

    def splits(self, kernel: Kernel, shape: Any, target: Target) -> Collection[int]:
        tile = kernel.traits
        return () if shape.n % tile.B_N or shape.k % tile.B_K or (shape.m % tile.B_M and not tile.has_oob) else (0,)

    def named(self, cells: Cells, target: Target) -> str:
        index = int(cells.get(self.table.id_column, -1))
        kernel = self.numbered(target).get(index)
        return kernel.name if kernel else f"with {self.table.id_column} {index}"

    def unbuilt_effect(self, row: Row, target: Target) -> str | None:
        return None if int(row.cells.get(self.table.id_column, -1)) in _built(self, target) else "raises an error"


@dataclass(frozen=True, eq=False, kw_only=True)
class Bf16Opus(Opus):
    """splitK is the number of slices, which go through a workspace; 0 leaves it to the kernel."""

    SPLITS: ClassVar[range] = range(17)

    def takes(self, shape: Bf16Shape) -> bool:
        return shape.dtype == BF16 and shape.outdtype in (BF16, FP32) and not (shape.scaled or shape.shuffled)

    def read(self, tree: AiterTree, gfx: str) -> list[Kernel]:
        listed = _defined(tree)["kernels_list"].items()
        ours = [(index, k) for index, k in listed if k.kernel_tag.startswith("a16w16")]
        return [Kernel(index, k.name, k) for index, k in ours if (getattr(k, "arch_prefix", "") or "gfx950") == gfx]

    def splits(self, kernel: Kernel, shape: Bf16Shape, target: Target) -> Collection[int]:
        defined, rules, instance = _defined(target.tree), _rules(target.tree), kernel.traits
        is_split = kernel.id in defined["SPLITK_KIDS"]
        if not is_split and (kernel.id not in defined["NON_SPLITK_KIDS"] or shape.k % 128):
            return ()
        if rules.kid_rejects_shape(instance, shape.m, shape.n, shape.k) or rules.kid_rejects_bias(instance, shape.bias):
            return ()
        if _has_bf16_workspace(instance) and shape.outdtype != BF16:
            return ()
        if not is_split:
            return (0,)
        splits: list[int] = rules.candidate_splitK(shape.m, shape.n, shape.k, 1, target.cu_num, instance)
        return splits

    def slices(self, name: str, split: int, target: Target) -> int:
        # The slices are summed in float32, so however many there are, they amount to one more rounding.
        kernel = self.kernels(target).get(name)
        return 2 if kernel and _has_bf16_workspace(kernel.traits) else 1

    def split(self, cells: Cells, tree: AiterTree) -> int:
        return int(cells.get("splitK", 0))

    def rebuild_advice(self, tree: AiterTree, then: str = TUNE_AGAIN) -> str:
        # The build reads aiter's own bf16 rows, not the table in use.
        return f"see that {jit_directory(tree) / _ID_LIST} lists the solidx, {super().rebuild_advice(tree, then)}"

    def faults(self, cells: Cells, shape: GemmShape, target: Target) -> Iterator[str]:
        if self.split(cells, target.tree) < 0:
            yield "splitK counts the slices here, and cannot be negative"


def device_ids(tree: AiterTree, gfx: str) -> list[int]:
    """Of all the kernels that rows for this architecture can name."""
    defined = _defined(tree)
    wanted = {*defined["SPLITK_KIDS"], *defined["NON_SPLITK_KIDS"], *defined.get("gfx942_a8w8_kernels_list", ())}
    listed = defined["kernels_list"]
    return [i for i in sorted(wanted & listed.keys()) if (getattr(listed[i], "arch_prefix", "") or "gfx950") == gfx]


def _has_bf16_workspace(instance: Any) -> bool:
    return getattr(instance, "splitk_workspace_dtype", "") == "bf16_t"


@cache
def _defined(tree: AiterTree) -> dict[str, Any]:
    return run_file(tree.path(CATALOGUE), {})


@cache
def _rules(tree: AiterTree) -> SimpleNamespace:
    """The tests by which aiter's tuner keeps a kernel from shapes that it would get wrong."""
    names = ("kid_rejects_shape", "kid_rejects_bias", "candidate_splitK")
    return SimpleNamespace(
        **load_definitions(tree.path(TUNER), names, {"dtypes": SimpleNamespace(bf16=BF16, fp32=FP32)})
    )


@cache
def _built(library: Opus, target: Target) -> set[int]:
    """The ids in a build from aiter's own rows."""
    shipped = {int(row.cells[library.table.id_column]) for row in library.shipped(target)}
    return shipped | set(_defined(target.tree).get("HEURISTIC_DEFAULT_KIDS", ()))
