"""manifest.json: under what conditions each shape was tuned, and with what result."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat

from tuner.candidate import Value
from tuner.ops.registry import stored_key
from tuner.schema import read_json
from tuner.settings import Settings
from tuner.tables.table import Key

FILE_NAME = "manifest.json"
FORMAT_VERSION = 1
# Added since the format began. They are left out where unset, so that an unchanged result is an unchanged file.
_ONLY_WHERE_SET = (
    "unverified",
    "unfinished",
    "via_triton",
    "masks",
    "shields",
    "call",
    "gain",
    "triton_gains",
    "err_ratio_binds",
)


_Interval = Annotated[list[NonNegativeFloat], Field(min_length=3, max_length=3)]  # a ratio, and its 95% interval


@dataclass(frozen=True)
class Gain:
    """One kernel against the one that ran before, from the final race."""

    source: str  # what chose the earlier one
    before: str
    before_us: PositiveFloat
    after: str
    after_us: PositiveFloat
    speedup: _Interval

    @property
    def is_clear(self) -> bool:
        return self.speedup[1] > 1


@dataclass(frozen=True)
class Entry:
    """A shape's result."""

    conditions: dict[str, str]  # the row is stale once one of these changes
    complete: bool  # False where the run was interrupted, or the result is not verified
    trials: int
    winner: str
    us: NonNegativeFloat
    rel_err: float
    timer: str
    default: str | None = None
    default_us: NonNegativeFloat | None = None
    speedup: _Interval | None = None  # of the winner, over the default
    triton: dict[str, str] = field(default_factory=dict)  # the best of each family that has configuration files
    unverified: str = ""  # why
    unfinished: bool = False  # its search stopped for want of time
    via_triton: bool = False  # its engine sends it to aiter's Triton GEMM, so its row gains the server nothing
    masks: list[dict[str, str]] = field(default_factory=list)  # keys of aiter's rows that must not serve the shape
    shields: bool = False  # its row may be slower than the default: without it, a neighbour's would serve
    gain: Gain | None = None  # what env.sh delivers
    triton_gains: dict[str, Gain] = field(default_factory=dict)  # what install-triton delivers, by family
    call: dict[str, str] = field(default_factory=dict)  # see Shape.call_cells

    @property
    def is_verified(self) -> bool:
        """Where it is of a live run."""
        return (self.complete or self.unfinished) and not self.unverified


@dataclass(frozen=True)
class RunDevice:
    gfx: str
    cu_num: int
    name: str


@dataclass(frozen=True)
class RunSettings(Settings):
    sampler: str = ""
    trials: int | None = None
    time_budget_s: PositiveFloat | None = None
    exhaustive: bool = False


@dataclass(frozen=True)
class RunRecord:
    """How a directory's last run was made."""

    mode: str
    device: RunDevice
    versions: dict[str, str]
    search_spaces: dict[str, dict[str, list[Value]]]
    settings: RunSettings


@dataclass(frozen=True)
class Manifest:
    """The record of a directory. It holds no time or path, so that an unchanged result is an unchanged file."""

    run: RunRecord | None = None
    entries: dict[Key, Entry] = field(default_factory=dict)

    def masked_keys(self) -> set[Key]:
        """The keys under which aiter's own rows are left out of what we deploy."""
        return {stored_key(cells) for entry in self.entries.values() for cells in entry.masks}

    def as_called(self, key: Key) -> Key:
        """The key, with the call that it was tuned for."""
        return key._replace(shape=key.shape.with_call(self.entries[key].call if key in self.entries else {}))

    def render(self) -> str:
        run = {**asdict(self.run), "settings": _stored(self.run.settings)} if self.run else {}
        shapes = [
            {"key": key.stored_cells(), **_stored(self.entries[key])} for key in sorted(self.entries, key=Key.order)
        ]
        return json.dumps({"format": FORMAT_VERSION, **run, "shapes": shapes}, indent=1) + "\n"


def _stored(record: Entry | RunSettings) -> dict[str, object]:
    return {name: value for name, value in asdict(record).items() if value or name not in _ONLY_WHERE_SET}


@dataclass(frozen=True, kw_only=True)
class _StoredEntry(Entry):
    key: dict[str, str]

    def __post_init__(self) -> None:
        if missing := {"cu_num", "device"} - {*self.key, *self.conditions}:
            raise ValueError(f"it needs {min(missing)}")
        if not all("cu_num" in cells for cells in self.masks):
            raise ValueError("a mask needs cu_num")
        for cells in (self.key, *self.masks):
            stored_key(cells).shape.with_call(self.call)

    def entry(self) -> Entry:
        return Entry(*(getattr(self, member.name) for member in fields(Entry)))


@dataclass(frozen=True)
class _StoredManifest:
    """A directory in which nothing has run yet has only `shapes`."""

    shapes: list[_StoredEntry]
    mode: str = "live"
    device: RunDevice | None = None
    versions: dict[str, str] = field(default_factory=dict)
    search_spaces: dict[str, dict[str, list[Value]]] = field(default_factory=dict)
    settings: RunSettings = field(default_factory=RunSettings)


def read_manifest(path: Path) -> Manifest:
    file = read_json(path, _StoredManifest, FORMAT_VERSION, "restore it, or move it away")
    run = RunRecord(file.mode, file.device, file.versions, file.search_spaces, file.settings) if file.device else None
    return Manifest(run, {stored_key(shape.key): shape.entry() for shape in file.shapes})
