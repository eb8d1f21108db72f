"""Validation and timing. All but `interface` and `speedup` import torch, and run in a worker process."""
