"""Remembers the choice for each kind of call, so that only the first pays for making it."""

import os
import warnings
from collections.abc import Callable
from functools import cache, partial
from threading import RLock
from typing import Any

import torch
from torch import Tensor

from tuner.core.candidate import Candidate
from tuner.core.machine import Machine
from tuner.core.shape import Shape
from tuner.kernels.device import describe_machine
from tuner.kernels.tensor_cache import is_capturing
from tuner.ops.registry import families_on, forget_tables, operations
from tuner.runtime import misses
from tuner.runtime.router import Router
from tuner.tables import dispatch

_MOST_CHOICES = 2**16
# os.environ.get takes a microsecond, which is half of what a call may spend on choosing.
variable: Callable[[bytes], bytes | None] = os.environ._data.get  # type: ignore[attr-defined]
choices: dict[object, Callable[..., Tensor]] = {}
left_to_aiter: set[object] = set()  # the keys of calls that it gets as they were made
_routers: dict[object, Router] = {}
_lock = RLock()


class Served:
    """This is a shape's kernel, ready to call. If it raises, the default takes its place from then on."""

    def __init__(self, router: Router, shape: Shape) -> None:
        self._router, self._shape = router, shape
        self.candidate, self.is_tuned = router.tuned(shape)
        try:
            self.launcher = router.bind(shape, self.candidate)
        except Exception as error:
            self._fall_back(self.candidate, error)

    def __call__(self, *args: Any) -> Tensor:
        candidate = self.candidate
        try:
            out: Tensor = self.launcher(*args)
        except torch.OutOfMemoryError:
            raise  # no fault of the kernel's
        except Exception as error:
            self._fall_back(candidate, error)
            return self(*args)
        return out

    def _fall_back(self, failed: Candidate | None, error: Exception) -> None:
        router, shape = self._router, self._shape
        if failed == router.own_default(shape):
            raise error
        if failed != self.candidate:
            return  # another thread has seen to it
        # aiter's public op follows the row that failed, so its failure leaves only our own default.
        default = router.default(shape) if failed else router.own_default(shape)
        self.launcher, self.candidate, self.is_tuned = router.bind(shape, default), default, False
        case = (failed, shape.with_batch(0))  # once for a layer, whatever the batch
        if case not in router.warned:
            router.warned.add(case)
            message = f"aiter-tuner: {failed or 'aiter'} failed on {shape}, so the default runs instead: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)


def forget_choices() -> None:
    with _lock:
        choices.clear()
        left_to_aiter.clear()
        _routers.clear()


def choose(key: object, shape: Shape, device: torch.device) -> Callable[..., Tensor]:
    """Returns the function that serves `shape`, kept under `key`."""
    with _lock, torch.cuda.device(device.index if device.type == "cuda" else -1):
        if key in choices:
            return choices[key]
        machine, policy = router(device).machine, misses.policy
        if device.type != machine.device.kind:
            raise ValueError(f"the tensors are on {device}, and kernels here run on {machine.device}")

        def is_covered() -> bool:
            return router(device).tuned(shape)[1]

        if not is_covered() and policy.would_search(shape, machine):
            policy.search(shape, machine, is_covered)
        if is_miss := not is_covered():
            policy.note(shape)
        served: Callable[..., Tensor] = Served(router(device), shape)
        if torch.cuda.device_count() > 1:
            served = partial(_on_device, device.index, served)
        if len(choices) >= _MOST_CHOICES:
            choices.clear()
        will_search_later = is_miss and is_capturing() and policy.would_search(shape, machine)
        if not will_search_later:
            choices[key] = served
        return served


def router(device: torch.device) -> Router:
    names = (*(op.table.variable for op in operations()), dispatch.VARIABLE)
    variables = {name: os.environ[name] for name in names if name in os.environ}
    key = (device, *variables.items())
    with _lock:
        if key not in _routers:
            machine = _machine(device)
            forget_tables()  # aiter has to follow the same files as we do
            _routers[key] = Router(machine, families_on(machine), variables)
        return _routers[key]


@cache
def _machine(device: torch.device) -> Machine:
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        return describe_machine()


def _on_device(index: int, served: Callable[..., Tensor], *args: Any) -> Tensor:
    """Triton launches on the current GPU, wherever the tensors are."""
    if torch.cuda.current_device() == index:
        return served(*args)
    with torch.cuda.device(index):
        return served(*args)
