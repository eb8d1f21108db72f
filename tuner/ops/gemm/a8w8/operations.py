"""The four 8-bit operations, as far as they run on every device."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.ops.family import Family
from tuner.ops.gemm.a8w8 import tables, torch_families, triton_families
from tuner.ops.gemm.a8w8.tables import A8w8Shape, EightBitShape, RowScaledShape
from tuner.ops.gemm.operation import GemmOperation
from tuner.ops.gemm.shape import FP8_FNUZ, INT8
from tuner.ops.operation import Operand
from tuner.settings import Settings

if TYPE_CHECKING:
    from tuner.ops.case import Case
    from tuner.quant.draw import Draw

Families = tuple[type[Family], ...]


class EightBit(GemmOperation[EightBitShape]):
    def logged_types(self, shape: EightBitShape) -> str:
        return f", q_dtype_w:{shape.q_dtype_w}" if isinstance(shape, RowScaledShape) else ""

    def operands(self, shape: EightBitShape) -> Sequence[Operand]:
        """The activations are quantised already, as aiter's ops take them. Both matrices come as bytes."""
        x_scales, w_scales = shape.scale_sizes
        return (
            Operand("x", (shape.m, shape.k), "uint8"),
            Operand("w", (shape.n, shape.k), "uint8", is_weight=True),
            Operand("x_scale", x_scales, shape.scale_dtype),
            Operand("w_scale", w_scales, shape.scale_dtype, is_weight=True),
        )

    def case(self, shape: EightBitShape, draw: "Draw", settings: Settings) -> "Case[Any]":
        from tuner.ops.gemm.a8w8.case import EightBitCase

        return EightBitCase(shape, draw, settings)


class Blockscale(EightBit):
    table = tables.BLOCKSCALE_TABLE
    families: ClassVar[Families] = (torch_families.TorchBlockscale, triton_families.TritonBlockscale)
    aiter_files = triton_families.TritonBlockscale.triton_op.files
    label = "a8w8_blockscale GEMM"
    examples = (tables.BlockscaleShape(32, 192, 512),)


class BlockscaleBpreshuffle(EightBit):
    table = tables.BLOCKSCALE_BPRESHUFFLE_TABLE
    families: ClassVar[Families] = (
        torch_families.TorchBlockscaleBpreshuffle,
        triton_families.TritonBlockscalePreshuffle,
    )
    aiter_files = triton_families.TritonBlockscalePreshuffle.triton_op.files
    label = "a8w8_blockscale_bpreshuffle GEMM"
    examples = (tables.BlockscaleBpreshuffleShape(32, 256, 512),)


class Bpreshuffle(EightBit):
    table = tables.BPRESHUFFLE_TABLE
    families: ClassVar[Families] = (torch_families.TorchBpreshuffle,)
    label = "a8w8_bpreshuffle GEMM"
    examples = (
        tables.BpreshuffleShape(32, 64, 512),
        tables.BpreshuffleShape(32, 64, 512, INT8),
        tables.BpreshuffleShape(32, 64, 512, FP8_FNUZ),
    )


class A8w8(EightBit):
    table = tables.A8W8_TABLE
    families: ClassVar[Families] = (torch_families.TorchA8w8, triton_families.TritonA8w8)
    aiter_files = triton_families.TritonA8w8.triton_op.files
    label = "a8w8 GEMM"
    examples = (A8w8Shape(32, 64, 512, FP8_FNUZ), A8w8Shape(5, 40, 200, INT8))
