"""What the coordinator may ask of a device's worker process. It needs no torch."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from tuner.core.candidate import Candidate
from tuner.core.machine import Machine
from tuner.core.outcomes import Failed, Measured, Outcome
from tuner.core.shape import Shape
from tuner.ops.family import Space
from tuner.support.errors import SetupError

WAIT_S = 60.0

Result = TypeVar("Result")
log = logging.getLogger(__name__)


class Description(NamedTuple):
    machine: Machine
    gpus: int  # visible ones


class Disturbed(Failed):
    """The measurement does not count, since another process computed on the GPU. It is no fault of the kernel's."""


class TimerCheck(NamedTuple):
    """This is the time of one load by one of our clocks, and by the host's."""

    clock: str
    us: float
    host_us: float


class Uncompiled(NamedTuple):
    """This is a Triton kernel, with what a launch would have it compiled for."""

    module: str
    name: str
    specialisation: str  # as Triton's `preload` takes it


class DeviceCalls(Protocol):
    def describe(self) -> Description: ...

    def probe(self) -> Failed | None:
        """Returns none if the device can still add and multiply."""

    def check_timers(self) -> list[TimerCheck] | Failed: ...

    def prepare(self, shape: Shape, candidate: Candidate) -> Failed | None:
        """Makes the data and references of a trial that is to come."""

    def uncompiled(self, shape: Shape, candidate: Candidate) -> list[Uncompiled] | Failed:
        """Calls the candidate without those of its family's `watched_kernels` that are new to this process."""

    def run(self, shape: Shape, candidate: Candidate, best_us: float | None) -> Outcome: ...

    def listed(self, shape: Shape, name: str, space: Space, seconds: float) -> list[Candidate] | Failed:
        """Returns the candidates of a family that only the device can list, after so long a look at their times."""

    def audit(self, shape: Shape, candidate: Candidate) -> Failed | None: ...

    def race(self, shape: Shape, candidates: Sequence[Candidate]) -> list[Measured] | Failed: ...


def undisturbed(measure: Callable[[], Result], gpu: int, wait_s: float) -> Result:
    """Measures again until no other process computes on the GPU. Raises SetupError if that takes too long."""
    deadline, result = time.monotonic() + wait_s, measure()
    if isinstance(result, Disturbed) and wait_s:
        log.warning("another process computes on GPU %d; waiting up to %.0f s for it to end", gpu, wait_s)
    while isinstance(result, Disturbed):
        if time.monotonic() >= deadline:
            raise SetupError(f"another process computes on GPU {gpu}, which would spoil its timings")
        time.sleep(min(wait_s / 10, 1))
        result = measure()
    return result


class RestartNeeded(Exception):
    """Ends a call with this result, after which the process must not be used again."""

    def __init__(self, result: object) -> None:
        super().__init__(result)
        self.result = result
