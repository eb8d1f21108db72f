"""What every GEMM shares, and a folder for each of aiter's GEMM tables."""
