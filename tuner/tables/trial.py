from dataclasses import dataclass

from tuner.candidate import Candidate
from tuner.outcomes import Outcome
from tuner.tables.table import Key


@dataclass(frozen=True, slots=True)
class Trial:
    """What became of one candidate on one shape."""

    key: Key
    candidate: Candidate
    outcome: Outcome
    winner: bool = False
    kernel_id: str = ""
