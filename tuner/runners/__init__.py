"""Where a trial runs."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from tuner.core.candidate import Candidate
from tuner.core.machine import Machine
from tuner.core.outcomes import Failed, Fault, Measured, Outcome
from tuner.core.shape import Shape
from tuner.core.table import Row
from tuner.measure.proof import Claim, Proof, StepQuery, StepTimes
from tuner.ops.family import Family, Space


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

    def listed(self, shape: Shape, family: str, space: Space, seconds: float) -> list[Candidate] | Failed:
        """Returns the candidates of a family that only the device can list, after so long a look at their times."""
        return []

    def build(self, files: Mapping[str, str], module: str, rows: Sequence[Row]) -> bytes | Failed:
        """Returns one of aiter's modules, as it builds it for these rows under variables that name these texts."""
        return Failed(Fault.UNSUPPORTED, "nothing can be built here")

    def load_modules(self, contents: Mapping[str, bytes]) -> None:
        """Until `end_proofs`, the fresh process has these in place of the installed ones."""
        return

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
