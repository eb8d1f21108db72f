"""manifest.json: under what conditions each shape was tuned, and with what result."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tuner.errors import InputError
from tuner.files import read_text
from tuner.tables.table import Key, parse_key

FILE_NAME = "manifest.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Entry:
    conditions: dict[str, str]  # the row is stale once one of these changes
    complete: bool  # False where the run was interrupted
    trials: int
    winner: str
    us: float
    rel_err: float
    timer: str
    default: str | None = None
    default_us: float | None = None
    speedup: list[float] | None = None  # over the default: the ratio, and both ends of its 95% interval
    triton: dict[str, str] = field(default_factory=dict)  # the best of each of aiter's Triton families


@dataclass(frozen=True)
class Manifest:
    """It holds no time or path, so that an unchanged result is an unchanged file."""

    run: dict[str, Any] = field(default_factory=dict)  # of the last: mode, device, versions, spaces, settings
    entries: dict[Key, Entry] = field(default_factory=dict)

    def render(self) -> str:
        shapes = [{"key": key.cells(), **asdict(self.entries[key])} for key in sorted(self.entries, key=Key.order)]
        return json.dumps({"format": FORMAT_VERSION, **self.run, "shapes": shapes}, indent=1) + "\n"


def read_manifest(path: Path) -> Manifest:
    text = read_text(path)
    try:
        run = json.loads(text)
        if (found := run.pop("format")) == FORMAT_VERSION:
            return Manifest(run, {parse_key(shape.pop("key")): Entry(**shape) for shape in run.pop("shapes")})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: not a manifest of aiter-tuner ({error}); restore it, or move it away") from None
    raise InputError(f"{path}: format {found} is from a newer aiter-tuner; upgrade")
