"""The kernel libraries that rows of aiter's bf16 and 8-bit tables name, with their checks and proofs."""
