"""model.json: what a directory's tables save in each step of a model."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import NonNegativeFloat, PositiveInt

from tuner.support.files import write_text
from tuner.support.schema import read_json
from tuner.tables.directory import portable_files

FILE_NAME = "model.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class LayerGain:
    """This is one call of a layer, which a step makes `count` times."""

    name: str
    count: PositiveInt
    shape: str
    before_us: NonNegativeFloat
    after_us: NonNegativeFloat

    @property
    def saved_ms(self) -> float:
        return self.count * (self.before_us - self.after_us) / 1e3


@dataclass(frozen=True)
class StepGain:
    """These are the tuned layers of one forward step."""

    batch: PositiveInt
    before_ms: NonNegativeFloat
    after_ms: NonNegativeFloat
    layers: list[LayerGain]
    left_out: dict[str, str]  # the other layers, with the reason
    interval_ms: tuple[float, float] | None = None  # of the saving, at 95%, where the step was measured as a whole
    timer: str = ""  # of that measurement

    @property
    def saved_ms(self) -> float:
        return self.before_ms - self.after_ms


@dataclass(frozen=True)
class Comparison:
    model: str
    serving: str  # the engine and the ranks, in words
    device: str
    baseline: str
    is_measured: bool  # by `compare`; else the steps are sums over the final races
    tables: str  # a digest of the results that it is about
    steps: list[StepGain]
    faults: list[str] = field(default_factory=list)  # layers that are wrong with our tables


def results_digest(directory: Path) -> str:
    paths = (directory / name for name in portable_files())
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.is_file())).hexdigest()[:16]


def read_comparison(directory: Path) -> Comparison | None:
    """Returns the stored one, unless the results have changed since."""
    path = directory / FILE_NAME
    stored = read_json(path, Comparison, FORMAT_VERSION, "delete it, and run compare") if path.exists() else None
    return stored if stored and stored.tables == results_digest(directory) else None


def write_comparison(directory: Path, comparison: Comparison) -> None:
    write_text(directory / FILE_NAME, json.dumps({"format": FORMAT_VERSION, **asdict(comparison)}, indent=1) + "\n")
