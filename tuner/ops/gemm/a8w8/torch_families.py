"""The 8-bit GEMMs in torch. aiter's tables cannot name these: they let everything run without aiter."""

from tuner.candidate import Candidate
from tuner.ops.family import Launcher, Space
from tuner.ops.gemm.a8w8 import tables
from tuner.ops.gemm.a8w8.tables import EightBitShape
from tuner.ops.gemm.torch_family import TorchFamily


class _Torch(TorchFamily[EightBitShape]):
    def candidates(self, shape: EightBitShape, space: Space) -> list[Candidate]:
        """Dequantising works everywhere. torch's scaled product takes FP8 with a scale for each row."""
        if shape.HAS_BLOCKS or shape.is_int8 or shape.n % 16 or shape.k % 16:
            return [self.default(shape)]
        return [self.default(shape), Candidate.of(self.name, {"method": "scaled_mm"})]

    def default(self, shape: EightBitShape) -> Candidate:
        return Candidate.of(self.name, {"method": "dequantise"})

    def bind(self, shape: EightBitShape, candidate: Candidate) -> Launcher:
        from tuner.ops.gemm.a8w8.calls import torch_launcher

        return torch_launcher(shape, shape.dtype_on(self.machine.device.gfx), str(candidate.values()["method"]))


class TorchA8w8(_Torch):
    name = "torch_a8w8"
    table = tables.A8W8_TABLE


class TorchBpreshuffle(_Torch):
    name = "torch_a8w8_bpreshuffle"
    table = tables.BPRESHUFFLE_TABLE


class TorchBlockscale(_Torch):
    name = "torch_a8w8_blockscale"
    table = tables.BLOCKSCALE_TABLE


class TorchBlockscaleBpreshuffle(_Torch):
    name = "torch_a8w8_blockscale_bpreshuffle"
    table = tables.BLOCKSCALE_BPRESHUFFLE_TABLE
