"""The bf16 and 8-bit operations as they are registered."""

from tuner.ops.gemm.a8w8.operations import A8w8, Blockscale, BlockscaleBpreshuffle, Bpreshuffle
from tuner.ops.gemm.bf16.operation import Bf16

GEMMS = (Bf16(), Blockscale(), BlockscaleBpreshuffle(), Bpreshuffle(), A8w8())
