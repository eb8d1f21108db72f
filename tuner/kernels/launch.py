"""Starts a Triton kernel on a GPU or in the CPU interpreter, or only compiles it."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret


def backend() -> str:
    """ "cuda", "hip" or "cpu"."""
    return "cpu" if INTERPRETED else str(triton.runtime.driver.active.get_current_target().backend)


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *args: Any, **options: Any) -> None:
    """Tensors on the meta device compile the kernel into Triton's cache, and run nothing."""
    if INTERPRETED:
        # With a recent NumPy, Triton 3.6's interpreter cannot loop up to a run-time integer.
        args = tuple(tl.constexpr(arg) if type(arg) is int else arg for arg in args)
    kernel.run(first, *args, grid=grid, warmup=first.is_meta, BACKEND=backend(), **options)
