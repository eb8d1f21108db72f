"""What a run is asked to do."""

import re
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from tuner.core.settings import Settings
from tuner.ops.operation import Operation
from tuner.workload.asking import Question
from tuner.workload.models.config import Serving

_DURATION = re.compile(r"(?:([\d.]+)h)?(?:([\d.]+)m(?:in)?)?(?:([\d.]+)s?)?")


class Sampler(str, Enum):
    SURROGATE = "surrogate"
    TPE = "tpe"
    RANDOM = "random"


@dataclass(frozen=True)
class Job:
    out: Path  # a directory, or a table to update in place
    sources: tuple[str, ...] = ()
    serving: Serving = field(default_factory=Serving)
    ops: tuple[Operation, ...] = ()  # none means all that the sources hold
    likely_ops: tuple[Operation, ...] = ()  # those in `out`, for a list that does not say which table it is for
    families: tuple[str, ...] = ()  # shell patterns; none means all that can run
    aiter_triton: bool = False
    spaces: tuple[Path, ...] = ()
    trials: int | None = None
    time_budget_s: float | None = None
    exhaustive: bool = False
    sampler: Sampler = Sampler.SURROGATE
    warm_starts: tuple[Path, ...] = ()
    settings: Settings = field(default_factory=Settings)
    gpus: int | None = None
    ray: str | None = None
    replay: Path | None = None
    profile_file: Path | None = None
    question: Question | None = None  # a launch command, as a further source

    @property
    def has_sources(self) -> bool:
        return bool(self.sources or self.question)


def parse_duration(text: str) -> float:
    """Returns seconds in "90", "90s", "10m" or "1h30m". Raises ValueError."""
    match = _DURATION.fullmatch(text.lower().replace(" ", ""))
    parts = match.groups("0") if match and text.count(".") < 2 else ("0",) * 3
    seconds = sum(unit * float("0" + part) for unit, part in zip((3600, 60, 1), parts, strict=True))
    if not seconds:
        raise ValueError(f"{text!r} is not a length of time such as 90s, 10m or 1h30m")
    return seconds
