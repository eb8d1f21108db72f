"""Efficiency against trials, by replay: the best recorded time over the chosen candidate's, in geometric mean.

    python benchmarks/search.py [RECORDING [PLOT.svg]] [--ours]

Kernel Tuner takes part if `kernel_tuner` and scikit-learn are installed.
"""

import argparse
import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, geometric_mean

from matplotlib.figure import Figure
from optuna.samplers import GPSampler, TPESampler
from threadpoolctl import threadpool_limits

from tuner.core.candidate import Candidate
from tuner.core.outcomes import Measured
from tuner.core.shape import Shape
from tuner.core.table import Key, Trial
from tuner.report.text import columns
from tuner.runners.replay import ReplayRunner
from tuner.search.loop import search
from tuner.search.samplers import OptunaSampler, RandomSampler
from tuner.search.study import ShapeStudy, StudySampler
from tuner.search.surrogate import SurrogateSampler
from tuner.tuning.history import History
from tuner.tuning.plan import patience_among

BUDGETS, SEEDS = (4, 8, 16), range(10)
MOST_ALONE = 16  # shapes that are searched one at a time, each with a seed of its own
FULL_SEARCH, EARLIER_TRIALS, STARTUP_TRIALS = 64, 16, 4
Row = tuple[str, list[float]]


class Bench:
    def __init__(self, recording: Path) -> None:
        self.runner = runner = ReplayRunner(recording, 0.05)
        self.device, self.shapes = runner.machine.device, runner.shapes
        self.alone = self.shapes[:: -(-len(self.shapes) // MOST_ALONE)]
        self.times: dict[Shape, dict[Candidate, float | None]] = {}
        for shape in self.shapes:
            outcomes = {c: runner.run(shape, c) for f in runner.families.values() for c in f.candidates(shape, {})}
            self.times[shape] = {c: o.us if isinstance(o, Measured) else None for c, o in outcomes.items()}

    def search(
        self, shapes: Sequence[Shape], sampler: StudySampler, budget: int, patience: int | None = None
    ) -> list[ShapeStudy]:
        studies = [ShapeStudy(shape, list(self.times[shape]), budget, sampler, patience=patience) for shape in shapes]
        search(studies, self.runner)
        return studies

    def efficiency(self, shape: Shape, tried: Sequence[float | None]) -> float:
        """Finding nothing sound counts as finding the slowest."""
        times = list(filter(None, self.times[shape].values()))
        return min(times) / min(filter(None, tried), default=max(times))

    def score(self, studies: Sequence[ShapeStudy]) -> float:
        return geometric_mean(self.efficiency(study.shape, [study.best_us]) for study in studies)

    def ours(self, seed: int) -> SurrogateSampler:
        return SurrogateSampler(seed, self.device.cu_num)

    def together(self, budget: int, patience: int | None = None) -> list[ShapeStudy]:
        return [study for seed in SEEDS for study in self.search(self.shapes, self.ours(seed), budget, patience)]

    def one_by_one(self, budget: int, patience: int | None = None) -> list[ShapeStudy]:
        return [self.search([shape], self.ours(seed), budget, patience)[0] for seed, shape in enumerate(self.alone)]

    def warm(self, first_seed: int = 0) -> list[float]:
        """Each shape alone, after a run over the other layers."""
        found: dict[int, list[ShapeStudy]] = {budget: [] for budget in BUDGETS}
        for layer in dict.fromkeys(shape.layer for shape in self.alone):
            others = self.search([s for s in self.shapes if s.layer != layer], self.ours(first_seed), EARLIER_TRIALS)
            earlier = [
                Trial(Key(self.device.gfx, self.device.cu_num, study.shape), *tried)
                for study in others
                for tried in study.outcomes.items()
            ]
            lessons = History(self.runner.families.values(), earlier=earlier).lessons(self.device)
            for seed, shape in enumerate(self.alone, 100 * first_seed):
                for budget in BUDGETS if shape.layer == layer else ():
                    found[budget] += self.search([shape], SurrogateSampler(seed, self.device.cu_num, *lessons), budget)
        return list(map(self.score, found.values()))

    def by_prefix(self, times_tried: Callable[[Shape, int], Sequence[float | None]]) -> list[float]:
        """For a method that takes no account of its budget, so that its longest search holds the shorter ones."""
        runs = {shape: times_tried(shape, seed) for seed, shape in enumerate(self.alone)}
        return [geometric_mean(self.efficiency(s, tried[:budget]) for s, tried in runs.items()) for budget in BUDGETS]

    def with_sampler(self, make: Callable[[int], StudySampler]) -> list[float]:
        def times_tried(shape: Shape, seed: int) -> list[float | None]:
            return [self.times[shape][c] for c in self.search([shape], make(seed), max(BUDGETS))[0].outcomes]

        return self.by_prefix(times_tried)


def our_rows(bench: Bench) -> Iterator[Row]:
    yield "ours, all shapes", [bench.score(bench.together(budget)) for budget in BUDGETS]
    if len({shape.layer for shape in bench.shapes}) > 1:
        yield "ours, one shape, warm", bench.warm()
    yield "ours, one shape", [bench.score(bench.one_by_one(budget)) for budget in BUDGETS]


def other_rows(bench: Bench) -> Iterator[Row]:
    def tpe(seed: int) -> OptunaSampler:
        return OptunaSampler(seed, TPESampler(seed=seed, multivariate=True, n_startup_trials=STARTUP_TRIALS))

    def gp(seed: int) -> OptunaSampler:
        sampler = GPSampler(seed=seed, n_startup_trials=STARTUP_TRIALS)
        return OptunaSampler(seed, sampler)

    for name, make in (("multivariate TPE", tpe), ("GPSampler", gp), ("random", RandomSampler)):
        yield name, bench.with_sampler(make)
    if find_spec("kernel_tuner"):
        from kernel_tuner_replay import STRATEGIES, times_tried

        def scores(strategy: str) -> list[float]:
            return bench.by_prefix(lambda shape, seed: times_tried(bench.times[shape], strategy, max(BUDGETS), seed))

        by_strategy = {strategy: scores(strategy) for strategy in STRATEGIES}
        best = max(by_strategy, key=lambda strategy: by_strategy[strategy][-1])
        yield f"Kernel Tuner, {best}", by_strategy[best]


def plot(rows: Sequence[Row], title: str, path: Path) -> None:
    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, scores in rows:
        axes.plot(BUDGETS, scores, marker="o", label=name)
    axes.set(xlabel="trials for each shape", ylabel="efficiency", xticks=BUDGETS, title=title)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center")
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path, nargs="?", default=Path(__file__).parent / "recordings/h200_gemm.csv")
    parser.add_argument("plot", type=Path, nargs="?")
    parser.add_argument("--ours", action="store_true", help="leave out the other methods")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="optuna")
    bench = Bench(args.recording)
    with threadpool_limits(1):
        rows = [*our_rows(bench), *(() if args.ours else other_rows(bench))]
    print(f"{args.recording.name}: {len(bench.shapes)} shapes, {len(bench.alone)} of them one at a time")
    print(columns(("trials", *map(str, BUDGETS)), [(name, *(f"{s:.3f}" for s in scores)) for name, scores in rows]))
    for name, run, shapes in (("all shapes", bench.together, len(bench.shapes)), ("one shape", bench.one_by_one, 1)):
        studies = run(FULL_SEARCH, patience_among(shapes))
        print(f"stopping rule, {name}: {bench.score(studies):.3f} after {fmean(s.asked for s in studies):.0f} trials")
    if args.plot:
        plot(rows, args.recording.name, args.plot)


if __name__ == "__main__":
    main()
