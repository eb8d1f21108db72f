"""Fits the search's settings to recordings, and says how well the model knows its own error on each.

    python benchmarks/fit.py [RECORDING...]

It prints the values for tuner/search/settings.py. The benchmarks use it to leave out the recording that they score.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from optuna.trial import FrozenTrial
from replaying import RECORDINGS, Bench, bench_of
from scipy.optimize import nnls
from threadpoolctl import threadpool_limits

from tuner.core.candidate import Candidate
from tuner.report.text import columns
from tuner.search.loop import search
from tuner.search.settings import SEARCH
from tuner.search.study import ShapeStudy
from tuner.search.surrogate import SurrogateSampler
from tuner.search.surrogate.features import Features
from tuner.search.surrogate.model import expected_gain, softened
from tuner.support.patching import replaced

REACH = 0.7  # a candidate counts less by e for each lag this long, since only the good ones have to be told apart
RIDGE = 0.01
TRIALS, SHAPES, SEEDS = 28, 10, range(3)


@contextmanager
def settings(values: dict[str, object]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in values.items():
            stack.enter_context(replaced(SEARCH, name, value))
        yield


@cache
def normal_equations(recording: Path) -> np.ndarray:
    """Returns the weighted covariance of the signs and the softened lag within a shape, as a mean over shapes."""
    bench, found = bench_of(recording), []
    for shape, times in bench.times.items():
        sound = {candidate: us for candidate, us in times.items() if us}
        features, every = Features(sound, len(shape.work().products), bench.device.cu_num), np.arange(len(sound))
        lags = np.log(np.array(list(sound.values())) / min(sound.values()))
        signs = features.signs(shape, every, features.traffic(shape, every).min())
        found.append(np.cov(np.column_stack([signs, softened(lags)]).T, aweights=np.exp(-lags / REACH), bias=True))
    return np.mean(found, axis=0)


def slopes(recordings: Sequence[Path]) -> tuple[float, ...]:
    """Returns those of a least-squares fit in which none is negative."""
    total = sum(map(normal_equations, recordings))
    lower = np.linalg.cholesky(total[:-1, :-1] + RIDGE * np.eye(len(total) - 1))
    return tuple(round(float(slope), 2) for slope in nnls(lower.T, np.linalg.solve(lower, total[:-1, -1]))[0])


class Watched(SurrogateSampler):
    """Notes for each choice the predicted mean and deviation, the group's `unforeseen`, and the lag that came."""

    def __init__(self, seed: int, bench: Bench) -> None:
        super().__init__(seed, bench.device.cu_num)
        self.times, self.notes = bench.times, []

    def choose(self, study: ShapeStudy, trial: FrozenTrial) -> Candidate:
        group, chosen = study.next_group(), super().choose(study, trial)
        model, us = self.models[study.shape.OP], self.times[study.shape][chosen]
        if us and group.best and group.asked >= SEARCH.guessed_trials:
            (mean,), (deviation,) = model.predict(group, model.features.indices([chosen]))
            self.notes.append((mean, deviation, group.unforeseen, np.log(us / group.best.us)))
        return chosen


@cache
def predictions(recording: Path) -> np.ndarray:
    """Returns the notes of some long searches, which owe nothing to any other recording."""
    bench, notes = bench_of(recording), []
    for seed in SEEDS:
        sampler = Watched(seed, bench)
        shapes = [bench.shapes[index] for index in sorted(sampler.rng.permutation(len(bench.shapes))[:SHAPES])]
        with settings({"slopes": slopes([recording])}):
            search(
                [ShapeStudy(s, list(bench.times[s]), TRIALS, sampler, worthwhile=1e-12) for s in shapes], bench.runner
            )
        notes += sampler.notes
    return np.array(notes)


def errors(notes: np.ndarray) -> np.ndarray:
    """Returns how many deviations each prediction was off."""
    mean, deviation, _, lag = notes.T
    return (softened(np.maximum(lag, -0.9 * SEARCH.softening)) - mean) / deviation


def fitted(recordings: Sequence[Path]) -> dict[str, object]:
    doubt = errors(np.vstack(list(map(predictions, recordings)))).std()
    return {"slopes": slopes(recordings), "doubt": round(float(doubt), 2)}


def without(recording: Path) -> dict[str, object]:
    return fitted([other for other in RECORDINGS if not other.samefile(recording)])


def calibration(recording: Path) -> tuple[str, ...]:
    values, notes = without(recording), predictions(recording)
    mean, deviation, unforeseen, lag = notes.T
    inside = (np.mean(np.abs(errors(notes)) < 1.645 * doubt) for doubt in (1, values["doubt"]))
    forecast = expected_gain(mean, values["doubt"] * deviation) + SEARCH.luck * unforeseen
    gains = (expected_gain(mean, deviation), forecast, np.maximum(-lag, 0))
    return recording.stem, *(f"{share:.0%}" for share in inside), *(f"{gain.mean():.2%}" for gain in gains)


if __name__ == "__main__":
    with threadpool_limits(1):
        print(fitted(RECORDINGS))
        header = ("left out", "in the model's 90%", "in ours", "gain by the model", "by our forecast", "real")
        print(columns(header, [calibration(Path(path)) for path in sys.argv[1:] or RECORDINGS]))
