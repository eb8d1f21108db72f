"""Where a trial runs."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from tuner.core.candidate import Candidate
from tuner.core.machine import Machine
from tuner.core.outcomes import Failed, Fault, Measured, Outcome
from tuner.core.shape import Shape
from tuner.measure.proof import Claim, Proof, StepQuery, StepTimes
from tuner.ops.family import Family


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
        """Makes the further checks that a winner has to pass."""

    def race(self, shape: Shape, candidates: Sequence[Candidate]) -> list[Measured] | Failed:
        """Time the candidates in turns on one device."""

    def prove(self, files: Mapping[str, str], claims: Sequence[Claim]) -> list[Proof]:
        """Prove the claims in a fresh process, whose variables name these texts. No other call may be in progress."""
        return []

    def time_step(self, before: Mapping[str, str], after: Mapping[str, str], query: StepQuery) -> StepTimes | Failed:
        """Time a step under two such sets of files, in that same process."""
        return Failed(Fault.UNSUPPORTED, "nothing can be launched here")

    def end_proofs(self) -> None:
        """Ends that process."""
        return

    def cancel(self) -> None:
        """Until `resume`, calls in progress and new ones may end in CancelledError."""
        return

    def resume(self) -> None:
        """Takes calls again after `cancel`."""
        return

    def close(self) -> None:
        """Ends its processes, if it has any."""
        return
