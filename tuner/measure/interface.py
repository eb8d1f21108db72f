"""What the coordinator may ask of a device's worker process. It needs no torch."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tuner.candidate import Candidate
from tuner.machine import Machine
from tuner.outcomes import Failed, Measured, Outcome
from tuner.shape import Shape


class Description(NamedTuple):
    machine: Machine
    gpus: int  # visible ones
    used_bytes: int = 0  # of this GPU's memory, by all processes


class TimerCheck(NamedTuple):
    """The time of one load by one of our clocks, and by the host's."""

    clock: str
    us: float
    host_us: float


class DeviceCalls(Protocol):
    def describe(self) -> Description: ...

    def probe(self) -> Failed | None:
        """None if the device can still add and multiply."""

    def check_timers(self) -> list[TimerCheck] | Failed: ...

    def run(self, shape: Shape, candidate: Candidate, best_us: float | None) -> Outcome: ...

    def audit(self, shape: Shape, candidate: Candidate) -> Failed | None: ...

    def race(self, shape: Shape, candidates: Sequence[Candidate]) -> list[Measured] | Failed: ...
