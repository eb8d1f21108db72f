"""manifest.json: under what conditions each shape was tuned, and with what result."""

import json
from dataclasses import asdict, dataclass, field, fields, replace
from enum import Enum
from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat

from tuner.core.candidate import Value
from tuner.core.settings import Settings
from tuner.core.table import Key
from tuner.ops.engine_files import read_steps
from tuner.ops.registry import stored_key
from tuner.support.schema import read_json

FILE_NAME = "manifest.json"
FORMAT_VERSION = 1
CUT_OFF = "its run ended before it was verified"
# Added since the format began. They are left out where unset, so that an unchanged result is an unchanged file.
_ONLY_WHERE_SET = (
    *("unverified", "unfinished", "withdrawn", "via_triton", "masks", "shields", "call", "gain", "triton_gains"),
    *("needs", "rocm_build", "asked", "before", "err_ratio_binds", "engine", "architecture", "untuned"),
)

_STORED_AS = {"blocks_neighbour": "shields"}
_Interval = Annotated[list[NonNegativeFloat], Field(min_length=3, max_length=3)]  # a ratio, and its 95% interval


@dataclass(frozen=True)
class Gain:
    """This is one kernel against the one that ran before, from the final race."""

    source: str  # what chose the earlier one
    before: str
    before_us: PositiveFloat
    after: str
    after_us: PositiveFloat
    speedup: _Interval

    @property
    def is_clear(self) -> bool:
        return self.speedup[1] > 1


class Status(str, Enum):
    """Says what has become of a shape. A replay proves nothing, so its shapes are only ever done or unfinished."""

    DONE = "done"  # its search has ended, and its result is proven
    UNFINISHED = "unfinished"  # its result is proven, and its search stopped for want of time
    WITHDRAWN = "withdrawn"  # its result would leave the server no better off, so the server keeps what it had
    UNPROVEN = "unproven"  # its proof failed or was cut off, so the server keeps what it had

    @property
    def ships(self) -> bool:
        return self in (Status.DONE, Status.UNFINISHED)


@dataclass(frozen=True)
class Entry:
    """This is a shape's result."""

    conditions: dict[str, str]  # the row is stale once one of these changes
    trials: int
    winner: str
    us: NonNegativeFloat
    rel_err: float
    timer: str
    default: str | None = None
    default_us: NonNegativeFloat | None = None
    speedup: _Interval | None = None  # of the winner, over the default
    triton: dict[str, str] = field(default_factory=dict)  # the best of each family that has configuration files
    via_triton: bool = False  # its engine sends it to aiter's Triton GEMM, so its row gains the server nothing
    masks: list[dict[str, str]] = field(default_factory=list)  # keys of aiter's rows that must not serve the shape
    blocks_neighbour: bool = False  # its row may be slower than the default: without it, a neighbour's would serve
    gain: Gain | None = None  # what the tables deliver
    triton_gains: dict[str, Gain] = field(default_factory=dict)  # what the Triton files deliver, by family
    call: dict[str, str] = field(default_factory=dict)  # see Shape.call_cells
    raced: list[str] | None = None  # see TableFormat.choice: the rows that it met. Early releases did not say.
    needs: dict[str, str] = field(default_factory=dict)  # variables without which aiter never looks the row up
    rocm_build: str = ""  # see jit.rocm_build: the one that numbered its kernel, where that counts
    asked: str = ""  # the engine and its version, where that was asked and kept the layer on its path
    before: dict[str, str] = field(default_factory=dict)  # see EngineFamily.before
    status: Status = Status.DONE
    cause: str = ""  # why it does not ship

    def described(self) -> dict[str, object]:
        """Returns its fields, with the status spelt as the manifest has it."""
        cells = {
            _STORED_AS.get(name, name): value for name, value in asdict(self).items() if name not in ("status", "cause")
        }
        return {
            "conditions": self.conditions,
            "complete": self.status in (Status.DONE, Status.WITHDRAWN),
            **cells,
            "unverified": self.cause if self.status is Status.UNPROVEN else "",
            "unfinished": self.status is Status.UNFINISHED,
            "withdrawn": self.cause if self.status is Status.WITHDRAWN else "",
        }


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
    """Says how a directory's last run was made."""

    mode: str
    device: RunDevice
    versions: dict[str, str]
    search_spaces: dict[str, dict[str, list[Value]]]
    settings: RunSettings
    engine: str = ""  # that the run was told of
    architecture: str = ""  # of its model
    untuned: list[str] = field(default_factory=list)  # see Workload.untuned


@dataclass(frozen=True)
class Manifest:
    """This is the record of a directory. It holds no time or path, so that an unchanged result is an unchanged file."""

    run: RunRecord | None = None
    entries: dict[Key, Entry] = field(default_factory=dict)

    def as_called(self, key: Key) -> Key:
        """Returns the key, with the call that it was tuned for."""
        return key._replace(shape=key.shape.with_call(self.entries[key].call if key in self.entries else {}))

    def render(self) -> str:
        run = _where_set({**asdict(self.run), "settings": _where_set(asdict(self.run.settings))}) if self.run else {}
        shapes = [
            {"key": key.stored_cells(), **_where_set(self.entries[key].described())}
            for key in sorted(self.entries, key=Key.order)
        ]
        return json.dumps({"format": FORMAT_VERSION, **run, "shapes": shapes}, indent=1) + "\n"


def _where_set(cells: dict[str, object]) -> dict[str, object]:
    if cells.get("raced", ()) is None:
        del cells["raced"]
    return {name: value for name, value in cells.items() if value or name not in _ONLY_WHERE_SET}


@dataclass(frozen=True, kw_only=True)
class _StoredEntry(Entry):
    key: dict[str, str]
    complete: bool
    shields: bool = False
    unverified: str = ""
    unfinished: bool = False
    withdrawn: str = ""

    def __post_init__(self) -> None:
        if missing := {"cu_num", "device"} - {*self.key, *self.conditions}:
            raise ValueError(f"it needs {min(missing)}")
        if not all("cu_num" in cells for cells in self.masks):
            raise ValueError("a mask needs cu_num")
        for cells in (self.key, *self.masks):
            stored_key(cells).shape.with_call(self.call)
        if not all(1 in read_steps(steps) for steps in self.before.values()):
            raise ValueError("what the engine chose before has to begin at batch size 1")

    def entry(self, mode: str) -> Entry:
        status, cause = Status.DONE, ""
        if self.unverified or not (self.complete or self.unfinished or mode != "live"):
            status, cause = Status.UNPROVEN, self.unverified or CUT_OFF
        elif self.withdrawn:
            status, cause = Status.WITHDRAWN, self.withdrawn
        elif not self.complete:
            status = Status.UNFINISHED
        return replace(
            Entry(*(getattr(self, _STORED_AS.get(member.name, member.name)) for member in fields(Entry))),
            status=status,
            cause=cause,
        )


@dataclass(frozen=True)
class _StoredManifest:
    """A directory in which nothing has run yet has only `shapes`."""

    shapes: list[_StoredEntry]
    mode: str = "live"
    device: RunDevice | None = None
    versions: dict[str, str] = field(default_factory=dict)
    search_spaces: dict[str, dict[str, list[Value]]] = field(default_factory=dict)
    settings: RunSettings = field(default_factory=RunSettings)
    engine: str = ""
    architecture: str = ""
    untuned: list[str] = field(default_factory=list)


def read_manifest(path: Path) -> Manifest:
    file = read_json(path, _StoredManifest, FORMAT_VERSION, "restore it, or move it away")
    described = (file.versions, file.search_spaces, file.settings, file.engine, file.architecture, file.untuned)
    run = RunRecord(file.mode, file.device, *described) if file.device else None
    return Manifest(run, {stored_key(shape.key): shape.entry(file.mode) for shape in file.shapes})
