"""What `verify` asks of its fresh process, and the answers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from tuner.core.candidate import Candidate
from tuner.core.outcomes import Failed
from tuner.core.shape import Shape
from tuner.core.table import Key, Row
from tuner.measure.interface import Description
from tuner.tables.comparison import LayerGain
from tuner.tables.directory import Tuned

SLOWER = "slower than the default"  # the fault of a kernel that is launched and right


@dataclass(frozen=True)
class Place:
    """Says where rows are proven."""

    variables: Mapping[str, str]  # those that name the tables, and the directory of our modules
    gpu: int


@dataclass(frozen=True)
class Claim:
    """Says that the public op runs this table row, or that `tuner.runtime` runs this kernel.

    Without a choice: that whatever the public op runs for a shape to which we gave no row is right.
    """

    key: Key
    choice: Row | Candidate | None
    may_be_slower: bool = False  # than the default
    is_configuration: bool = False  # the choice goes into a file of aiter's Triton GEMMs, and not into dispatch.csv

    @property
    def source(self) -> str:
        if self.choice is None:
            return "no row"
        return "table" if isinstance(self.choice, Row) else "triton" if self.is_configuration else "dispatch"


@dataclass(frozen=True)
class Proof:
    """Says what ran for a claim, and how it did."""

    key: Key
    source: str
    ran: str = ""
    fault: str = ""
    us: float | None = None
    default_us: float | None = None
    rel_err: float | None = None
    doubt: str = ""  # why it cannot be told whether this is the row's kernel
    before: dict[str, str] = field(default_factory=dict)  # see EngineFamily.before

    @property
    def objection(self) -> str:
        """Says why the claim does not count as proven. Empty where it does."""
        return self.fault or (f"cannot tell: {self.doubt}" if self.doubt else "")


# Where the engine calls one of aiter's Triton GEMMs: its configuration without our files, and with them.
Configurations = tuple[Candidate, Candidate] | None


class Calls(NamedTuple):
    """This is one kind of layer in a step."""

    name: str
    times: int  # that the step calls it
    shape: Shape
    triton: Configurations = None


class StepQuery(NamedTuple):
    """This is a step, and how closely it is to be timed."""

    layers: Sequence[Calls]
    rounds: int  # at the most
    is_check: bool = False  # the layers are proven already, and timing may stop once the answer is clear
    is_whole: bool = True  # else its layers are timed one by one, and added up


class StepTimes(NamedTuple):
    layers: list[LayerGain]
    before_us: Sequence[float]  # of the whole step, one for each round
    after_us: Sequence[float]
    unsound: dict[str, tuple[bool, str]]  # layers that are wrong or raise: whether with our tables, and how
    timer: str = ""


class ProverCalls(Protocol):
    def describe(self, place: Place) -> Description: ...

    def prove(self, place: Place, claim: Claim) -> Proof | Failed: ...

    def build(self, place: Place, module: str, rows: Sequence[Row]) -> bytes | Failed: ...

    def time_step(self, place: Place, before: Mapping[str, str], query: StepQuery) -> StepTimes | Failed: ...


def claims_of(tuned: Tuned, keys: Collection[Key]) -> list[Claim]:
    """Returns what there is to prove of these keys.

    Types that we do not tune are passed over, for want of a reference.
    """
    entries = {key: entry for key, entry in tuned.manifest.entries.items() if entry.status.ships}
    rows = {key: row for table in tuned.tables.values() for key, row in table.by_key.items()}
    claims = [Claim(key, row, key in entries and entries[key].blocks_neighbour) for key, row in rows.items()]
    claims += [Claim(key, route.runtime_kernel) for key, route in tuned.routes.items() if route.runtime_kernel]
    # Where aiter has no sound kernel at all, the run has said so, and only the runtime's kernel is claimed.
    hopeless = {key for key, route in tuned.routes.items() if not route.table_kernel}
    claims += [Claim(key, None, may_be_slower=True) for key in entries.keys() - rows.keys() - hopeless]
    for key, entry in entries.items():
        kept = {family for family, gain in entry.triton_gains.items() if gain.before == gain.after}
        chosen = (name for family, name in entry.triton.items() if family not in kept and key.gfx.startswith("gfx"))
        claims += [Claim(key, Candidate.parse(name), may_be_slower=True, is_configuration=True) for name in chosen]
    return [
        replace(claim, key=tuned.manifest.as_called(claim.key))
        for claim in sorted(claims, key=lambda claim: claim.key.order())
        if claim.key in keys and not claim.key.fallback and not claim.key.shape.unsupported()
    ]
