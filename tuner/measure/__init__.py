"""Validation, timing and proof. All but `interface`, `proof` and `benchmark` import torch, and run in a worker."""
