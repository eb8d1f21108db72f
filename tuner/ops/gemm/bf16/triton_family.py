from tuner.candidate import Candidate
from tuner.ops.family import Launcher
from tuner.ops.gemm.aiter_triton.unpacked import UnpackedOp, UnpackedTriton
from tuner.ops.gemm.bf16.table import BF16_TABLE, Bf16Shape
from tuner.shape import Shape


class TritonA16w16(UnpackedTriton[Bf16Shape]):
    """aiter's `gemm_a16w16`, which a row of the library type `triton` runs too."""

    name = "aiter_triton_a16w16"
    table = BF16_TABLE
    triton_op = UnpackedOp("gemm_a16w16", "gemm_a16w16", "GEMM-A16W16")
    config_pattern = "*GEMM-A16W16-N=*.json"

    def does(self, shape: Shape) -> bool:
        return isinstance(shape, Bf16Shape) and not shape.is_fp8 and not shape.shuffled

    def bind(self, shape: Bf16Shape, candidate: Candidate) -> Launcher:
        from tuner.ops.gemm.bf16.calls import launcher

        gemm = self.configured_call(shape, candidate)
        return launcher(shape, lambda call: gemm(call.x, call.w, bias=call.bias, dtype=call.otype))
