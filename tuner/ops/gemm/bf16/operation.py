"""The operation `bf16`."""

from tuner.ops.gemm.bf16.table import BF16_TABLE, Bf16Shape, bf16_operands
from tuner.ops.gemm.bf16.torch_family import TorchBf16
from tuner.ops.gemm.bf16.triton_family import TritonA16w16
from tuner.ops.gemm.native.asm import Bf16Asm
from tuner.ops.gemm.native.flydsl import Bf16Flydsl
from tuner.ops.gemm.native.hipblaslt import Bf16Hipblaslt
from tuner.ops.gemm.native.operation import library_operation
from tuner.ops.gemm.native.opus import Bf16Opus
from tuner.ops.gemm.native.plain import Bf16Skinny, Bf16Torch, Bf16Triton
from tuner.ops.gemm.shape import FP8, FP16, FP32
from tuner.ops.operation import imported_on_call


def _logged_types(shape: Bf16Shape) -> str:
    flags = f"bias={shape.bias}, scaleAB={shape.scaled}, bpreshuffle={shape.shuffled}"
    return f" dtype={shape.dtype!r} otype={shape.outdtype!r} {flags}"


BF16_GEMM = library_operation(
    BF16_TABLE,
    (Bf16Skinny, Bf16Asm, Bf16Flydsl, Bf16Opus, Bf16Torch, Bf16Triton, Bf16Hipblaslt, TorchBf16, TritonA16w16),
    examples=(
        Bf16Shape(32, 64, 512),
        Bf16Shape(5, 40, 200, bias=True, dtype=FP16, outdtype=FP32),
        Bf16Shape(16, 64, 256, bias=True, dtype=FP8, scaled=True, shuffled=True),
    ),
    operands=bf16_operands,
    case=imported_on_call("tuner.ops.gemm.bf16.case", "Bf16Case"),
    logged_types=_logged_types,
)
