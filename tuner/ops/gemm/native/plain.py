"""The library types that have no catalogue file."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

from tuner.aiter.tree import AiterTree
from tuner.csv_files import Cells
from tuner.ops.gemm.bf16.table import Bf16Shape
from tuner.ops.gemm.native.library import Kernel, Library, Target

_SKINNY_MOST_ROWS = 16


@dataclass(frozen=True, eq=False, kw_only=True)
class Skinny(Library):
    """Three kernels for a few rows, chosen by solidx. aiter's default and its tuner use only the last."""

    DEFAULT_KERNEL: ClassVar[str] = "sol2"

    def takes(self, shape: Bf16Shape) -> bool:
        return not (shape.is_fp8 or shape.scaled or shape.shuffled)

    def read(self, tree: AiterTree, gfx: str) -> list[Kernel]:
        return [Kernel(index, f"sol{index}") for index in range(3)]

    def splits(self, kernel: Kernel, shape: Bf16Shape, target: Target) -> Collection[int]:
        return (0,) if kernel.name == self.DEFAULT_KERNEL and self.is_default(shape, target) else ()

    def named(self, cells: Cells, target: Target) -> str:
        return f"sol{cells['solidx']}"

    def has(self, cells: Cells, target: Target) -> bool:
        return self.named(cells, target) in self.kernels(target)

    def batch_limit(self, cells: Cells, shape: Bf16Shape, target: Target) -> tuple[int, str]:
        return _SKINNY_MOST_ROWS, "skinny kernels are for a few rows"

    def is_default(self, shape: Bf16Shape, target: Target) -> bool:
        most_n = 2 * target.cu_num if shape.m == 1 else target.cu_num
        most_k = next((k for m, k in ((4, 9216), (8, 5120), (_SKINNY_MOST_ROWS, 256)) if shape.m <= m), 0)
        return shape.k % 8 == 0 and shape.n <= most_n and shape.k <= most_k


@dataclass(frozen=True, eq=False, kw_only=True)
class Single(Library):
    """One call with nothing to choose. A Triton kernel takes its configuration from aiter's JSON files."""

    kernel_name: str  # as aiter's tuner writes it

    def read(self, tree: AiterTree, gfx: str) -> list[Kernel]:
        return [Kernel(0, self.kernel_name)]

    def named(self, cells: Cells, target: Target) -> str:
        return self.kernel_name


@dataclass(frozen=True, eq=False, kw_only=True)
class Torch(Single):
    DEFAULT_KERNEL: ClassVar[str] = "native"

    def is_default(self, shape: Bf16Shape, target: Target) -> bool:
        return True

    def takes(self, shape: Bf16Shape) -> bool:
        return not shape.shuffled


@dataclass(frozen=True, eq=False, kw_only=True)
class Bf16Triton(Single):
    def takes(self, shape: Bf16Shape) -> bool:
        return not (shape.scaled or shape.shuffled)
