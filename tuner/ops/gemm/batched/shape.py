"""A batched GEMM's sizes, and the tensors that it takes."""

from dataclasses import dataclass, replace

from typing_extensions import Self

from tuner.core.shape import Product, Work
from tuner.ops.gemm.shape import GemmShape
from tuner.ops.operation import Operand
from tuner.quant.sizes import MXFP4_BYTES, SCALE_BLOCK, fp8_of
from tuner.support.csv_files import Cells, whole_number

FP8, MXFP4 = "fp8", "mxfp4"


@dataclass(frozen=True, order=True)
class BatchedShape(GemmShape):
    """Each head multiplies its own bf16 activations [m, k], which the kernel quantises, by its own weights [n, k]."""

    OP = "mla_bmm"
    SIZES = ("M", "N", "K", "heads")
    COLUMNS = (*SIZES, "weights")
    FORMAT_COLUMNS = ("weights",)

    heads: int
    weights: str = FP8  # with one scale for all; or MXFP4

    @classmethod
    def from_cells(cls, cells: Cells) -> Self:
        if (weights := cells.get("weights", "").lower() or FP8) not in (FP8, MXFP4):
            raise ValueError(f"weights is {weights[:40]!r}, and has to be {FP8} or {MXFP4}")
        m, n, k, heads = (whole_number(cells, column) for column in cls.SIZES)
        return cls(m, n, k, heads, weights)

    @property
    def element_bytes(self) -> tuple[float, float, float]:
        return 2, 1 if self.weights == FP8 else MXFP4_BYTES, 2

    def dtype_on(self, gfx: str) -> str:
        return f"torch.{fp8_of(gfx) if self.weights == FP8 else 'float4_e2m1fn_x2'}"

    def fault(self) -> str | None:
        return f"K has to be a multiple of {SCALE_BLOCK}" if self.k % SCALE_BLOCK else None

    def work(self) -> Work:
        one, heads = super().work(), self.heads
        return replace(
            one,
            products=(Product(self.m, self.n, self.k, heads),),
            flops=heads * one.flops,
            weights=heads * one.weights,
            activations=heads * one.activations,
            weight_bytes=heads * one.weight_bytes,
            activation_bytes=heads * one.activation_bytes,
        )


def batched_operands(shape: BatchedShape) -> list[Operand]:
    """The tokens come first in the activations and in the output, as the engines have them."""
    x, matrices = Operand("x", (shape.m, shape.heads, shape.k), "bfloat16"), (shape.heads, shape.n)
    if shape.weights == FP8:
        return [x, Operand("w", (*matrices, shape.k), "uint8", True), Operand("w_scale", (), "float32", True)]
    scales = Operand("w_scale", (*matrices, shape.k // 32), "uint8", True)
    return [x, Operand("w", (*matrices, shape.k // 2), "uint8", True), scales]
