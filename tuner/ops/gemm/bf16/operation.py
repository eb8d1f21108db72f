"""The operation `bf16`, as far as it runs on every device."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.ops.family import Family
from tuner.ops.gemm.bf16.table import BF16_TABLE, Bf16Shape
from tuner.ops.gemm.bf16.torch_family import TorchBf16
from tuner.ops.gemm.bf16.triton_family import TritonA16w16
from tuner.ops.gemm.operation import GemmOperation
from tuner.ops.gemm.shape import FP8, FP16, FP32
from tuner.ops.operation import Operand
from tuner.settings import Settings

if TYPE_CHECKING:
    from tuner.ops.case import Case
    from tuner.quant.draw import Draw


class Bf16(GemmOperation[Bf16Shape]):
    table = BF16_TABLE
    families: ClassVar[tuple[type[Family], ...]] = (TorchBf16, TritonA16w16)
    aiter_files = TritonA16w16.triton_op.files
    label = "bf16 GEMM"
    examples = (
        Bf16Shape(32, 64, 512),
        Bf16Shape(5, 40, 200, bias=True, dtype=FP16, outdtype=FP32),
        Bf16Shape(16, 64, 256, bias=True, dtype=FP8, scaled=True, shuffled=True),
    )

    def logged_types(self, shape: Bf16Shape) -> str:
        flags = f"bias={shape.bias}, scaleAB={shape.scaled}, bpreshuffle={shape.shuffled}"
        return f" dtype={shape.dtype!r} otype={shape.outdtype!r} {flags}"

    def operands(self, shape: Bf16Shape) -> Sequence[Operand]:
        """FP8 values come as bytes, since torch can do little with tensors of that type."""
        dtype = "uint8" if shape.is_fp8 else shape.dtype.removeprefix("torch.")
        operands = [Operand("x", (shape.m, shape.k), dtype), Operand("w", (shape.n, shape.k), dtype, is_weight=True)]
        if shape.scaled:
            operands += [Operand("x_scale", (1,), "float32"), Operand("w_scale", (1,), "float32", is_weight=True)]
        if shape.bias:
            operands.append(Operand("bias", (shape.n,), shape.bias_dtype.removeprefix("torch."), is_weight=True))
        return operands

    def case(self, shape: Bf16Shape, draw: "Draw", settings: Settings) -> "Case[Any]":
        from tuner.ops.gemm.bf16.case import Bf16Case

        return Bf16Case(shape, draw, settings)
