"""What `verify` asks of its fresh process, and the answers."""

from dataclasses import dataclass
from typing import Protocol

from tuner.candidate import Candidate
from tuner.measure.interface import Description
from tuner.outcomes import Failed
from tuner.tables.table import Key, Row


@dataclass(frozen=True)
class Place:
    """Where rows are proven."""

    environment: tuple[tuple[str, str], ...]  # as env.sh leaves it
    gpu: int


@dataclass(frozen=True)
class Claim:
    """That the public op runs this table row, or that `tuner.runtime` runs this kernel of dispatch.csv."""

    key: Key
    choice: Row | Candidate

    @property
    def source(self) -> str:
        return "table" if isinstance(self.choice, Row) else "dispatch"


@dataclass(frozen=True)
class Proof:
    """What ran for a claim, and how it did."""

    key: Key
    source: str
    ran: str = ""
    fault: str = ""  # empty for a pass
    us: float | None = None
    default_us: float | None = None
    rel_err: float | None = None


class ProverCalls(Protocol):
    def describe(self, place: Place) -> Description: ...

    def prove(self, place: Place, claim: Claim) -> Proof | Failed: ...
