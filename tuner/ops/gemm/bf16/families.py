"""The families of `bf16` that need no library of aiter's: plain torch, and aiter's Triton GEMM."""

from tuner.core.candidate import Candidate
from tuner.core.shape import Shape
from tuner.ops.family import Launcher, Space
from tuner.ops.gemm.bf16.table import BF16_TABLE, Bf16Shape
from tuner.ops.gemm.family import TorchFamily
from tuner.ops.gemm.unpacked_triton import UnpackedOp, UnpackedTriton
from tuner.support.csv_files import Cells

_LINEAR = Candidate.of("torch_bf16", {"method": "linear"})


class TorchBf16(TorchFamily[Bf16Shape]):
    """This is torch's own GEMM. Its row is the one that aiter writes for the library type `torch`."""

    name = _LINEAR.family
    table = BF16_TABLE

    def candidates(self, shape: Bf16Shape, space: Space) -> list[Candidate]:
        return [_LINEAR]

    def default(self, shape: Bf16Shape) -> Candidate:
        return _LINEAR

    def bind(self, shape: Bf16Shape, candidate: Candidate) -> Launcher:
        from tuner.ops.gemm.bf16.case import torch_launcher

        return torch_launcher(shape)

    def to_cells(self, candidate: Candidate) -> dict[str, str]:
        return {"libtype": "torch", "solidx": "0", "splitK": "0", "kernelName": "native"}

    def from_cells(self, cells: Cells) -> Candidate | None:
        return _LINEAR if cells["libtype"] == "torch" else None


class TritonA16w16(UnpackedTriton[Bf16Shape]):
    """This is aiter's `gemm_a16w16`, which a row of the library type `triton` runs too."""

    name = "aiter_triton_a16w16"
    table = BF16_TABLE
    triton_op = UnpackedOp("gemm_a16w16", "gemm_a16w16", "GEMM-A16W16")
    config_pattern = "*GEMM-A16W16-N=*.json"

    def does(self, shape: Shape) -> bool:
        return isinstance(shape, Bf16Shape) and not shape.is_fp8 and not shape.shuffled

    def bind(self, shape: Bf16Shape, candidate: Candidate) -> Launcher:
        from tuner.ops.gemm.bf16.case import launcher

        gemm = self.configured_call(shape, candidate)
        return launcher(shape, lambda call: gemm(call.x, call.w, bias=call.bias, dtype=call.otype))
