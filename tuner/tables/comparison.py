"""What `compare` has found: model.json for each step of a model, and benchmark.json for the user's own benchmark."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from tuner.core.statistics import Estimate, speedup_of
from tuner.support.files import write_text
from tuner.support.schema import read_json
from tuner.tables.directory import portable_files

FILE_NAME, BENCHMARK_FILE = "model.json", "benchmark.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class LayerGain:
    """This is one call of a layer, which a step makes `count` times."""

    name: str
    count: PositiveInt
    shape: str
    before_us: NonNegativeFloat
    after_us: NonNegativeFloat
    kernels: tuple[str, str] | None = None  # before and after. Early releases did not say.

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


@dataclass(frozen=True)
class Figure:
    """This is one number that a benchmark gives, in each pair of runs."""

    name: str
    higher_is_better: bool
    before: list[PositiveFloat]
    after: list[PositiveFloat]

    def __post_init__(self) -> None:
        if not len(self.before) == len(self.after) > 1:
            raise ValueError("a figure needs at least two pairs of runs")

    @property
    def speedup(self) -> Estimate:
        ratios = [old / new for old, new in zip(self.before, self.after, strict=True)]
        return speedup_of([1 / ratio for ratio in ratios] if self.higher_is_better else ratios)


@dataclass(frozen=True)
class Benchmark:
    """It holds no argument of the commands, which may have secrets."""

    programs: str
    applied: str  # the line of `run`
    tables: str  # a digest of the results that it is about
    figures: Annotated[list[Figure], Field(min_length=1)]  # the first gives the verdict


Stored = TypeVar("Stored", Comparison, Benchmark)
_FILES = {Comparison: FILE_NAME, Benchmark: BENCHMARK_FILE}


def results_digest(directory: Path) -> str:
    paths = (directory / name for name in portable_files())
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.is_file())).hexdigest()[:16]


def read_comparison(directory: Path, kind: type[Stored]) -> Stored | None:
    """Returns the stored one, unless the results have changed since."""
    path = directory / _FILES[kind]
    stored = read_json(path, kind, FORMAT_VERSION, "delete it, and run compare") if path.exists() else None
    return stored if stored and stored.tables == results_digest(directory) else None


def write_comparison(directory: Path, found: Comparison | Benchmark) -> None:
    text = json.dumps({"format": FORMAT_VERSION, **asdict(found)}, indent=1)
    write_text(directory / _FILES[type(found)], text + "\n")
