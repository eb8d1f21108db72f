"""Warm starts: candidates that did well on shapes nearby. They only go first; each is measured like any other."""

import math
from collections.abc import Collection, Iterable
from heapq import nsmallest
from pathlib import Path

from tuner.candidate import Candidate
from tuner.ops.family import Family, chosen_by
from tuner.outcomes import Measured
from tuner.shape import Shape
from tuner.store import trials
from tuner.store.recordings import read_recording
from tuner.tables.table import Table
from tuner.tables.trial import Trial

MOST_HINTS = 8
_NEAREST = 200
_BEST_OF_A_RUN = 2
_BATCH_WEIGHT = 2  # the batch size says more about the best tile than the other sizes do


class Hints:
    def __init__(self, families: Collection[Family], tables: Iterable[Table], earlier: Iterable[Trial]) -> None:
        self._known: list[tuple[Shape, Candidate]] = []
        passed: dict[Shape, list[tuple[bool, float, Candidate]]] = {}
        for trial in earlier:
            if isinstance(trial.outcome, Measured):
                passed.setdefault(trial.key.shape, []).append((not trial.winner, trial.outcome.us, trial.candidate))
        for shape, ranked in passed.items():
            self._known += [(shape, best[2]) for best in nsmallest(_BEST_OF_A_RUN, ranked, key=lambda entry: entry[:2])]
        for row in (row for table in tables for row in table.rows):
            if not row.key.shape.unsupported() and (candidate := chosen_by(families, row)):
                self._known.append((row.key.shape, candidate))

    def for_shape(self, shape: Shape, candidates: Collection[Candidate], count: int) -> list[Candidate]:
        usable = [pair for pair in self._known if pair[0].OP == shape.OP and pair[1] in candidates]
        nearest = nsmallest(_NEAREST, usable, key=lambda pair: _distance(pair[0], shape))
        return list(dict.fromkeys(candidate for _, candidate in nearest))[:count]


def _distance(a: Shape, b: Shape) -> float:
    apart = [abs(math.log2(ours / theirs)) for ours, theirs in zip(a.sizes, b.sizes, strict=True)]
    return _BATCH_WEIGHT * apart[0] + sum(apart[1:])


def read_earlier(paths: Iterable[Path], err_ratio: float) -> list[Trial]:
    """Recordings, or directories that hold one."""
    files = (path / trials.FILE_NAME if path.is_dir() else path for path in paths)
    return [trial for path in files for trial in read_recording(path, err_ratio)]
