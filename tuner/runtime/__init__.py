"""What a serving process imports. These three functions are the public Python interface."""

from tuner.runtime.activation import activate
from tuner.runtime.ops import fused_moe, gemm

__all__ = ["activate", "fused_moe", "gemm"]
