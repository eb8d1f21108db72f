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


@dataclass(frozen=True)
class Entry:
    """A shape's result."""

    conditions: dict[str, str]  # the row is stale once one of these changes
    complete: bool  # False where the run was interrupted
    trials: int
    winner: str
    us: NonNegativeFloat
    rel_err: float
    timer: str
    default: str | None = None
    default_us: NonNegativeFloat | None = None
    # Over the default: the ratio, and both ends of its 95% interval.
    speedup: Annotated[list[NonNegativeFloat], Field(min_length=3, max_length=3)] | None = None
    triton: dict[str, str] = field(default_factory=dict)  # the best of each family that has configuration files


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

    def render(self) -> str:
        run = asdict(self.run) if self.run else {}
        shapes = [
            {"key": key.stored_cells(), **asdict(self.entries[key])} for key in sorted(self.entries, key=Key.order)
        ]
        return json.dumps({"format": FORMAT_VERSION, **run, "shapes": shapes}, indent=1) + "\n"


@dataclass(frozen=True, kw_only=True)
class _StoredEntry(Entry):
    key: dict[str, str]

    def __post_init__(self) -> None:
        if missing := {"cu_num", "device"} - {*self.key, *self.conditions}:
            raise ValueError(f"it needs {min(missing)}")
        stored_key(self.key)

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
