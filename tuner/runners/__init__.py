"""Where a trial runs."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from tuner.candidate import Candidate
from tuner.families.base import Family
from tuner.machine import Machine
from tuner.outcomes import Failed, Measured, Outcome
from tuner.shapes import Shape


class Runner(Protocol):
    """Its methods block, and may be called from `slots` threads at once."""

    machine: Machine
    families: Mapping[str, Family]
    slots: int
    mode: str  # "live" or "replayed"

    def run(self, shape: Shape, candidate: Candidate, best_us: float | None = None) -> Outcome:
        """Validate and time. Sampling may stop early for a candidate far slower than `best_us`."""

    def audit(self, shape: Shape, candidate: Candidate) -> Failed | None:
        """The further checks that a winner has to pass."""

    def race(self, shape: Shape, candidates: Sequence[Candidate]) -> list[Measured] | Failed:
        """Time the candidates in turns on one device."""

    def cancel(self) -> None:
        """End the calls in progress, whose results then mean nothing. The runner stays usable."""

    def close(self) -> None: ...
