"""The key and the columns of bf16_tuned_gemm.csv."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from typing_extensions import Self

from tuner.ops.gemm.shape import BF16, FP8, FP8_FNUZ, FP16, FP32, GemmShape, LibtypeTable, dtype_cell, flag_cell
from tuner.ops.operation import Operand
from tuner.support.csv_files import Cells, whole_number


@dataclass(frozen=True, order=True)
class Bf16Shape(GemmShape):
    """This is [m, k] times [n, k], both of `dtype`, to `outdtype`.

    pandas reads the flags, as we write them, as booleans.
    """

    OP: ClassVar[str] = "bf16"
    COLUMNS: ClassVar[tuple[str, ...]] = (*GemmShape.SIZES, "bias", "dtype", "outdtype", "scaleAB", "bpreshuffle")

    bias: bool = False
    dtype: str = BF16
    outdtype: str = BF16
    scaled: bool = False  # by one scale for the activations and one for the weights
    shuffled: bool = False

    @classmethod
    def from_cells(cls, cells: Cells) -> Self:
        """Where the cells do not say, float16 gives float16, and FP8 has scales."""
        m, n, k = (whole_number(cells, column) for column in cls.SIZES)
        dtype = dtype_cell(cells, "dtype", BF16)
        outdtype = dtype_cell(cells, "outdtype", FP16 if dtype == FP16 else BF16)
        scaled = flag_cell(cells, "scaleAB") if "scaleAB" in cells else dtype in (FP8, FP8_FNUZ)
        return cls(m, n, k, flag_cell(cells, "bias"), dtype, outdtype, scaled, flag_cell(cells, "bpreshuffle"))

    def unusual_cells(self) -> dict[str, str]:
        """Returns those that `from_cells` would not fill in by itself."""
        usual = self.from_cells({column: self.cells()[column] for column in (*self.SIZES, "dtype")}).cells()
        usual["dtype"] = BF16
        return {column: cell.removeprefix("torch.") for column, cell in self.cells().items() if cell != usual[column]}

    @property
    def is_fp8(self) -> bool:
        return self.dtype in (FP8, FP8_FNUZ)

    @property
    def bias_dtype(self) -> str:
        return self.outdtype if self.is_fp8 else self.dtype

    @property
    def element_bytes(self) -> tuple[float, float, float]:
        size = 1 if self.is_fp8 else 2
        return size, size, 4 if self.outdtype == FP32 else 2

    def dtype_on(self, gfx: str) -> str:
        return self.dtype

    def unsupported(self) -> str | None:
        if self.dtype not in (BF16, FP16, FP8, FP8_FNUZ):
            return f"the bf16 table is tuned for bfloat16, float16 and FP8 inputs, not {self.dtype}"
        if self.outdtype not in (BF16, FP16, FP32):
            return f"the bf16 table is tuned for bfloat16, float16 and float32 outputs, not {self.outdtype}"
        if self.scaled != self.is_fp8:
            return "the bf16 table is tuned with scaleAB for FP8 inputs, and without it for the others"
        return None

    def fault(self) -> str | None:
        if self.shuffled and (self.n % 16 or self.k % 32):
            return f"shuffled weights need N to be a multiple of 16 and K of 32, not {self.n} and {self.k}"
        return self.unsupported()


def bf16_operands(shape: Bf16Shape) -> Sequence[Operand]:
    """FP8 values come as bytes, since torch can do little with tensors of that type."""
    dtype = "uint8" if shape.is_fp8 else shape.dtype.removeprefix("torch.")
    operands = [Operand("x", (shape.m, shape.k), dtype), Operand("w", (shape.n, shape.k), dtype, is_weight=True)]
    if shape.scaled:
        operands += [Operand("x_scale", (1,), "float32"), Operand("w_scale", (1,), "float32", is_weight=True)]
    if shape.bias:
        operands.append(Operand("bias", (shape.n,), shape.bias_dtype.removeprefix("torch."), is_weight=True))
    return operands


BF16_TABLE = LibtypeTable(
    Bf16Shape,
    stem="bf16_tuned_gemm",
    variable="AITER_CONFIG_GEMM_BF16",
    loader="aiter/tuned_gemm.py",
    columns=(
        *("gfx", "cu_num", *Bf16Shape.COLUMNS),
        *("libtype", "solidx", "splitK", "us", "kernelName", "err_ratio", "tflops", "bw"),
    ),
    kernel_columns=("kernelName",),
    choice_columns=("libtype", "solidx"),
    integer_columns=("solidx", "splitK"),
    launch_columns=("splitK",),
    id_column="solidx",
    text_columns=("dtype", "outdtype"),
    insists_on_gfx=True,
    kernel_pattern=r"bf16gemm|^flydsl_gemm\d*_abf16|^opus_gemm_(?!.*a\dw\d)",
)
