"""A small aiter: the loaders and the dispatch that the tuner relies on, over stand-in kernels."""

from enum import Enum

ActivationType = Enum("ActivationType", ["Silu", "Swiglu"])
QuantType = Enum("QuantType", ["No", "per_1x32", "per_1x128"])

from aiter.ops.gemm_op_a4w4 import gemm_a4w4, gemm_a4w4_asm, gemm_a4w4_blockscale_tune  # noqa: E402, F401
