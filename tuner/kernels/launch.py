"""Starts a Triton kernel, on a GPU or in the CPU interpreter, with the hints that AMD's GPUs take."""

from collections.abc import Callable
from functools import cache
from threading import Lock
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.interpreter import InterpretedFunction

from tuner.support.patching import replaced

INTERPRETED: bool = triton.knobs.runtime.interpret
_interpreter = Lock()  # it keeps its state in globals
_interpreted = cache(InterpretedFunction)


def launch_options() -> dict[str, Any]:
    """Returns what every kernel of ours is launched with here. "hopper" stands for NVIDIA's later GPUs too."""
    if INTERPRETED:
        return {"BACKEND": "cpu"}
    target = triton.runtime.driver.active.get_current_target()
    return {"BACKEND": "hopper" if target.backend == "cuda" and target.arch >= 90 else target.backend}


class Launch:
    """This is a kernel with all its arguments but the tensors, which come first in its signature."""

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


class Hints(NamedTuple):
    """With the defaults, Triton and the hardware choose. The first three are named as in aiter's configurations."""

    matrix_instr_nonkdim: int = 0  # rows and columns of one matrix instruction
    waves_per_eu: int = 0  # that a SIMD holds at once, which caps the registers of each
    cache_modifier: str = "none"  # of the weights' loads; ".cg" marks them as read once
    NUM_XCDS: int = 1  # see `remap_xcds`

    def options(self) -> dict[str, Any]:
        """Returns what to launch the product with."""
        options = {"CACHE": "" if self.cache_modifier == "none" else self.cache_modifier, "NUM_XCDS": self.NUM_XCDS}
        if launch_options()["BACKEND"] == "hip":  # the other backends refuse these
            options |= {"matrix_instr_nonkdim": self.matrix_instr_nonkdim, "waves_per_eu": self.waves_per_eu}
        return options


def group_hints(parameters: dict[str, Any]) -> dict[str, Any]:
    """Returns a candidate's parameters as the fields of a kernel's configuration, in which the hints are one."""
    hints = {name: value for name, value in parameters.items() if name in Hints._fields}
    return {name: value for name, value in parameters.items() if name not in hints} | {"hints": Hints(**hints)}
