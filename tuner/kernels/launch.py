"""Starts a Triton kernel, on a GPU or in the CPU interpreter."""

from collections.abc import Callable
from functools import cache
from threading import Lock
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.interpreter import InterpretedFunction

from tuner.patching import replaced

INTERPRETED: bool = triton.knobs.runtime.interpret
_interpreter = Lock()  # it keeps its state in globals
_interpreted = cache(InterpretedFunction)


def launch_options() -> dict[str, Any]:
    """What every kernel of ours is launched with here. "hopper" stands for NVIDIA's later GPUs too."""
    if INTERPRETED:
        return {"BACKEND": "cpu"}
    target = triton.runtime.driver.active.get_current_target()
    return {"BACKEND": "hopper" if target.backend == "cuda" and target.arch >= 90 else target.backend}


class Launch:
    """A kernel with all its arguments but the tensors, which come first in its signature."""

    def __init__(self, kernel: Any, grid: tuple[int, ...], *sizes: int, **options: Any) -> None:
        self._kernel, self._grid, self._sizes = kernel, (*grid, 1, 1)[:3], sizes
        self._options = {**options, **launch_options()}
        self._rest = (*sizes, *(self._options[name] for name in kernel.arg_names if name in self._options))
        self._runners: dict[object, Callable[..., None]] = {}

    def __call__(self, *tensors: Tensor) -> None:
        # All that Triton specialises a tensor on. Knowing it, later calls skip Triton's own lookup.
        key = (tensors[0].get_device(), *[(tensor.dtype, tensor.data_ptr() % 16) for tensor in tensors])
        if runner := self._runners.get(key):
            runner(*tensors, *self._rest)
        elif INTERPRETED:
            self._interpret(tensors)
        elif compiled := self._kernel[self._grid](*tensors, *self._sizes, **self._options):
            self._runners[key] = compiled[self._grid]

    def _interpret(self, tensors: tuple[Tensor, ...]) -> None:
        # Where Triton was imported before we chose the interpreter, tl.sum and its kind expect the compiler.
        library = replaced(triton.JITFunction, "__call__", lambda f, *a, **k: _interpreted(f.fn)(*a, **k))
        with _interpreter, library:
            # With a recent NumPy, Triton 3.6's interpreter cannot loop up to a run-time integer.
            self._kernel[self._grid](*tensors, *map(tl.constexpr, self._sizes), **self._options)
