"""Where a trial runs."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Protocol

from tuner.candidate import Candidate
from tuner.machine import Machine
from tuner.ops.family import Family
from tuner.outcomes import Failed, Measured, Outcome
from tuner.shape import Shape
from tuner.tables.table import Key
from tuner.verify.proof import Proof


class Runner(Protocol):
    """Runs trials somewhere. Its methods block, and may be called from `slots` threads at once."""

    machine: Machine
    families: dict[str, Family]
    devices: int
    slots: int
    mode: str  # "live" or "replayed"

    def run(self, shape: Shape, candidate: Candidate, best_us: float | None = None) -> Outcome:
        """Validate and time. Sampling may stop early for a candidate far slower than `best_us`."""

    def audit(self, shape: Shape, candidate: Candidate) -> Failed | None:
        """The further checks that a winner has to pass."""

    def race(self, shape: Shape, candidates: Sequence[Candidate]) -> list[Measured] | Failed:
        """Time the candidates in turns on one device."""

    def verify(self, directory: Path, keys: Collection[Key]) -> list[Proof]:
        """Prove these rows of a directory in a fresh process. No other call may be in progress."""

    def cancel(self) -> None:
        """Until `resume`, calls in progress and new ones may end in CancelledError."""
        return

    def resume(self) -> None:
        """Takes calls again after `cancel`."""
        return

    def close(self) -> None:
        """Ends its processes, if it has any."""
        return
