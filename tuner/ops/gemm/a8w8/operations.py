"""The four 8-bit operations."""

from collections.abc import Sequence
from functools import partial

from tuner.ops.gemm.a8w8.tables import (
    A8W8_TABLE,
    BLOCKSCALE_BPRESHUFFLE_TABLE,
    BLOCKSCALE_TABLE,
    BPRESHUFFLE_TABLE,
    A8w8Shape,
    BlockscaleBpreshuffleShape,
    BlockscaleShape,
    BpreshuffleShape,
    EightBitShape,
    RowScaledShape,
)
from tuner.ops.gemm.a8w8.torch_families import TorchA8w8, TorchBlockscale, TorchBlockscaleBpreshuffle, TorchBpreshuffle
from tuner.ops.gemm.a8w8.triton_families import TritonA8w8, TritonBlockscale, TritonBlockscalePreshuffle
from tuner.ops.gemm.native import asm, ck, flydsl, opus, plain
from tuner.ops.gemm.native.operation import library_operation
from tuner.ops.gemm.shape import FP8, FP8_FNUZ, INT8
from tuner.ops.operation import Operand, imported_on_call


def _operands(shape: EightBitShape) -> Sequence[Operand]:
    """The activations are quantised already, as aiter's ops take them. Both matrices come as bytes."""
    x_scales, w_scales = shape.scale_sizes
    return (
        Operand("x", (shape.m, shape.k), "uint8"),
        Operand("w", (shape.n, shape.k), "uint8", is_weight=True),
        Operand("x_scale", x_scales, shape.scale_dtype),
        Operand("w_scale", w_scales, shape.scale_dtype, is_weight=True),
    )


_eight_bit = partial(
    library_operation,
    operands=_operands,
    case=imported_on_call("tuner.ops.gemm.a8w8.case", "EightBitCase"),
    logged_types=lambda shape: f", q_dtype_w:{shape.q_dtype_w}" if isinstance(shape, RowScaledShape) else "",
)

BLOCKSCALE_GEMM = _eight_bit(
    BLOCKSCALE_TABLE,
    (ck.BlockscaleCk, ck.BlockscaleCkTile, TorchBlockscale, TritonBlockscale),
    (BlockscaleShape(32, 192, 512),),
)
BLOCKSCALE_BPRESHUFFLE_GEMM = _eight_bit(
    BLOCKSCALE_BPRESHUFFLE_TABLE,
    (
        ck.BlockscaleBpreshuffleCk,
        ck.BlockscaleBpreshuffleCkTile,
        asm.BlockscaleBpreshuffleAsm,
        opus.BlockscaleBpreshuffleOpus,
        plain.BlockscaleBpreshuffleTriton,
        TorchBlockscaleBpreshuffle,
        TritonBlockscalePreshuffle,
    ),
    (BlockscaleBpreshuffleShape(32, 256, 512),),
)
BPRESHUFFLE_GEMM = _eight_bit(
    BPRESHUFFLE_TABLE,
    (ck.BpreshuffleCk, ck.BpreshuffleCkTile, flydsl.BpreshuffleFlydsl, asm.BpreshuffleAsm, TorchBpreshuffle),
    tuple(BpreshuffleShape(32, 64, 512, dtype) for dtype in (FP8, INT8, FP8_FNUZ)),
    # CK's heuristic raises for any other K.
    has_sound_default=lambda shape: shape.is_int8 or (shape.k >= 192 and shape.k % 64 == 0),
)
A8W8_GEMM = _eight_bit(
    A8W8_TABLE,
    (ck.A8w8Ck, TorchA8w8, TritonA8w8),
    (A8w8Shape(32, 64, 512, FP8_FNUZ), A8w8Shape(5, 40, 200, INT8)),
)
