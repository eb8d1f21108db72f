"""What the shapes and the tables of every GEMM share."""

import re
from abc import abstractmethod
from bisect import bisect_left
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, TypeVar

from typing_extensions import Self

from tuner.aiter.tree import AiterTree
from tuner.core.candidate import Candidate
from tuner.core.machine import Device
from tuner.core.shape import Product, Shape, Work, next_power_of_two, round_up
from tuner.core.table import TableFormat
from tuner.quant.sizes import fp8_of
from tuner.support.csv_files import Cells

BF16_LOADER, EIGHT_BIT_LOADER = "aiter.tuned_gemm", "aiter.ops.gemm_op_a8w8"
BF16, FP16, FP32, INT8 = "torch.bfloat16", "torch.float16", "torch.float32", "torch.int8"
FP8, FP8_FNUZ = "torch.float8_e4m3fn", "torch.float8_e4m3fnuz"
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "i8": "int8"}
_DTYPE = re.compile(r"(b?float|u?int)\d{1,2}(_[a-z\d_]{1,16})?")
OUR_LIBTYPE = "aiter-tuner"  # of a row that only tuner.runtime can launch


@dataclass(frozen=True, order=True)
class GemmShape(Shape):
    """Activations [m, k] times weights [n, k], to [m, n]."""

    SIZES: ClassVar[tuple[str, ...]] = ("M", "N", "K")
    COLUMNS: ClassVar[tuple[str, ...]] = SIZES

    m: int
    n: int
    k: int

    @property
    @abstractmethod
    def element_bytes(self) -> tuple[float, float, float]:
        """Returns the bytes of an activation as a launcher takes it, of a weight with its scale, and of an output."""

    @abstractmethod
    def dtype_on(self, gfx: str) -> str:
        """Returns the type that it multiplies in on this device."""

    def refusal_on(self, device: Device) -> str | None:
        """Says why aiter never looks for a key of these types on the device."""
        ours, theirs = self.dtype_on(device.gfx), f"torch.{fp8_of(device.gfx)}"
        if device.is_amd and ours in (FP8, FP8_FNUZ) and ours != theirs:
            return f"{self.OP} shapes of {ours} are left out: on {device.gfx}, aiter's FP8 is {theirs}"
        return None

    def work(self) -> Work:
        m, n, k = self.m, self.n, self.k
        x_bytes, w_bytes, out_bytes = self.element_bytes
        return Work(
            products=(Product(m, n, k),),
            flops=2 * m * n * k,
            weights=n * k,
            activations=m * (n + k),
            weight_bytes=n * k * w_bytes,
            activation_bytes=int(m * (k * x_bytes + n * out_bytes)),
            operand_bits=4 if w_bytes < 1 else 8 * int(w_bytes),
        )

    def lookup_order(self, tree: AiterTree | None = None) -> list[Self]:
        return [self.with_batch(m) for m in dict.fromkeys([self.m, *self._padded()])]

    def row_batches(self, tree: AiterTree | None = None) -> tuple[int, int]:
        fine, coarse = self._padded()
        return fine, fine if self.m <= 16 else coarse

    def unusual_cells(self) -> dict[str, str]:
        return {column: cell.removeprefix("torch.") for column, cell in super().unusual_cells().items()}

    def _padded(self) -> tuple[int, int]:
        """Returns aiter's fine rounding of M, and its coarse one."""
        m = self.m
        step = (16, 32, 64, 128)[bisect_left((256, 1024, 4096), m)]
        return round_up(m, step), 8192 if m > 8192 and self.n > 4096 else next_power_of_two(m)


Gemm = TypeVar("Gemm", bound=GemmShape)


def dtype_cell(cells: Cells, column: str, default: str) -> str:
    """Returns a type as aiter's keys spell it, or ValueError. "bf16" and "bfloat16" are torch.bfloat16."""
    if column not in cells:
        return default
    if not (name := _dtype_named(cells[column])):
        raise ValueError(f"{column} must be a type of torch's, such as {default}, not {cells[column][:40]!r}")
    return name


@lru_cache(maxsize=64)
def _dtype_named(text: str) -> str | None:
    name = text.strip("'\"").lower().removeprefix("torch.")
    name = _SHORT_NAMES.get(name, name)
    return f"torch.{name}" if _DTYPE.fullmatch(name) else None


def flag_cell(cells: Cells, column: str) -> bool:
    """Returns a boolean, False where the column is absent, or ValueError."""
    word = cells.get(column, "false").lower()
    if word not in ("true", "false", "1", "0", "1.0", "0.0"):
        raise ValueError(f"{column} must be True or False, not {cells[column][:40]!r}")
    return word in ("true", "1", "1.0")


@dataclass(frozen=True, eq=False)
class LibtypeTable(TableFormat):
    def named_cells(self, candidate: Candidate) -> dict[str, str]:
        return {**super().named_cells(candidate), "libtype": OUR_LIBTYPE}
