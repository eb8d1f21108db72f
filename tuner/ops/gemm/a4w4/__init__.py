"""The GEMM on MXFP4 activations and weights."""
