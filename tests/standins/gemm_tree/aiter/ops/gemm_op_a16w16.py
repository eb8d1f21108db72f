"""Marks the stand-in as an aiter whose split ASM kernels are safe in a graph."""

from torch.cuda import is_current_stream_capturing

__all__ = ["is_current_stream_capturing"]
