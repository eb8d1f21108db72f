"""Timing and numerics. All but `settings` import torch, and run in a worker process."""
