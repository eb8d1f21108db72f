"""What `verify` asks of its fresh process, and the answers."""

from dataclasses import dataclass
from typing import Protocol

from tuner.candidate import Candidate
from tuner.measure.interface import Description
from tuner.outcomes import Failed
from tuner.tables.table import Key, Row

SLOWER = "slower than the default"  # the fault of a kernel that is launched and right


@dataclass(frozen=True)
class Place:
    """Where rows are proven."""

    environment: tuple[tuple[str, str], ...]  # as env.sh leaves it
    gpu: int


@dataclass(frozen=True)
class Claim:
    """That the public op runs this table row, or that `tuner.runtime` runs this kernel of dispatch.csv.

    Without a choice: that whatever the public op runs for a shape to which we gave no row is right.
    """

    key: Key
    choice: Row | Candidate | None
    may_be_slower: bool = False  # than the default

    @property
    def source(self) -> str:
        if self.choice is None:
            return "no row"
        return "table" if isinstance(self.choice, Row) else "dispatch"


@dataclass(frozen=True)
class Proof:
    """What ran for a claim, and how it did."""

    key: Key
    source: str
    ran: str = ""
    fault: str = ""
    us: float | None = None
    default_us: float | None = None
    rel_err: float | None = None
    doubt: str = ""  # why it cannot be told whether this is the row's kernel

    @property
    def objection(self) -> str:
        """Why the claim does not count as proven. Empty where it does."""
        return self.fault or (f"cannot tell: {self.doubt}" if self.doubt else "")


class ProverCalls(Protocol):
    def describe(self, place: Place) -> Description: ...

    def prove(self, place: Place, claim: Claim) -> Proof | Failed: ...
