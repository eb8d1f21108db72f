"""The 8-bit families that no row of aiter's names: plain torch, and aiter's Triton GEMMs."""

from collections.abc import Callable
from typing import Any

from tuner.core.candidate import Candidate
from tuner.ops.family import Launcher, Space
from tuner.ops.gemm.a8w8 import tables
from tuner.ops.gemm.a8w8.tables import EightBitShape
from tuner.ops.gemm.family import TorchFamily
from tuner.ops.gemm.unpacked_triton import UnpackedOp, UnpackedTriton
from tuner.quant.sizes import SCALE_BLOCK

_BLOCKS_ALLOWED: Space = {**UnpackedTriton.allowed, "BLOCK_SIZE_K": (SCALE_BLOCK,)}  # aiter asserts it


class _Torch(TorchFamily[EightBitShape]):
    def candidates(self, shape: EightBitShape, space: Space) -> list[Candidate]:
        """Dequantising works everywhere. torch's scaled product takes FP8 with a scale for each row."""
        if shape.HAS_BLOCKS or shape.is_int8 or shape.n % 16 or shape.k % 16:
            return [self.default(shape)]
        return [self.default(shape), Candidate.of(self.name, {"method": "scaled_mm"})]

    def default(self, shape: EightBitShape) -> Candidate:
        return Candidate.of(self.name, {"method": "dequantise"})

    def bind(self, shape: EightBitShape, candidate: Candidate) -> Launcher:
        from tuner.ops.gemm.a8w8.case import torch_launcher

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


class _EightBitTriton(UnpackedTriton[EightBitShape]):
    def bind(self, shape: EightBitShape, candidate: Candidate) -> Launcher:
        from tuner.ops.gemm.a8w8.case import launcher

        return launcher(shape.dtype_on(self.machine.device.gfx), self.configured_call(shape, candidate))


class TritonA8w8(_EightBitTriton):
    name = "aiter_triton_a8w8"
    table = tables.A8W8_TABLE
    triton_op = UnpackedOp("gemm_a8w8", "gemm_a8w8", "GEMM-A8W8")
    config_pattern = "*GEMM-A8W8-N=*.json"

    def configured_call(self, shape: EightBitShape, candidate: Candidate) -> Callable[..., Any]:
        """The kernel multiplies the two scales in their own type, which in a server is float32."""
        from tuner.ops.gemm.a8w8.case import float_scales

        gemm = super().configured_call(shape, candidate)
        if not shape.is_int8:
            return gemm
        return lambda x, w, x_scale, w_scale: gemm(x, w, x_scale, float_scales(w_scale))


class TritonBlockscale(_EightBitTriton):
    name = "aiter_triton_a8w8_blockscale"
    table = tables.BLOCKSCALE_TABLE
    allowed: Space = _BLOCKS_ALLOWED
    triton_op = UnpackedOp("gemm_a8w8_blockscale", "gemm_a8w8_blockscale", "GEMM-A8W8_BLOCKSCALE")
    config_pattern = "*GEMM-A8W8_BLOCKSCALE-N=*.json"

    def takes(self, shape: EightBitShape) -> bool:
        return shape.k >= SCALE_BLOCK


class TritonBlockscalePreshuffle(_EightBitTriton):
    """A row of the library type `triton` runs it too."""

    name = "aiter_triton_a8w8_blockscale_preshuffle"
    table = tables.BLOCKSCALE_BPRESHUFFLE_TABLE
    allowed: Space = _BLOCKS_ALLOWED
    triton_op = UnpackedOp(
        "gemm_a8w8_blockscale", "gemm_a8w8_blockscale_preshuffle", "GEMM-A8W8_BLOCKSCALE_PRESHUFFLED"
    )
    config_pattern = "*GEMM-A8W8_BLOCKSCALE_PRESHUFFLED-N=*.json"

    def takes(self, shape: EightBitShape) -> bool:
        return shape.k % SCALE_BLOCK == 0  # its mask for a short last block does not fit the shuffled layout

    def configured_call(self, shape: EightBitShape, candidate: Candidate) -> Callable[..., Any]:
        gemm = super().configured_call(shape, candidate)
        return lambda x, w, *scales: gemm(x, w.view(len(w) // 16, -1), *scales)
