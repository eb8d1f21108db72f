"""Efficiency against trials, by replay: the best recorded time over the chosen candidate's, in geometric mean.

    python benchmarks/search.py [RECORDING [PLOT.svg]] [--ours] [--seeds N]

Our settings are fitted again without the recording that is scored. Kernel Tuner takes part if `kernel_tuner` and
scikit-learn are installed.
"""

import argparse
import warnings
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, geometric_mean

import fit
from matplotlib.figure import Figure
from optuna.samplers import GPSampler, TPESampler
from replaying import BUDGETS, Bench, bench_of
from threadpoolctl import threadpool_limits

from tuner.report.text import columns
from tuner.search.samplers import OptunaSampler, RandomSampler

STARTUP_TRIALS = 4
Row = tuple[str, list[float]]


def our_rows(bench: Bench, seeds: range) -> Iterator[Row]:
    yield "ours, all shapes", [geometric_mean(bench.score(bench.together(n, s)) for s in seeds) for n in BUDGETS]
    if bench.has_layers:
        yield "ours, one shape, warm", list(map(geometric_mean, zip(*map(bench.warm, seeds), strict=True)))
    yield "ours, one shape", [geometric_mean(bench.score(bench.one_by_one(n, s)) for s in seeds) for n in BUDGETS]


def stopping_rule(bench: Bench, seeds: range) -> str:
    runs = [bench.together(None, seed) for seed in seeds]
    scores, trials = list(map(bench.score, runs)), fmean(study.asked for run in runs for study in run)
    return (
        f"until it stops: {geometric_mean(scores):.3f} after {trials:.0f} trials, {min(scores):.3f} for the worst seed"
    )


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
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="optuna")
    bench, seeds = bench_of(args.recording), range(args.seeds)
    with threadpool_limits(1), fit.settings(fit.without(args.recording)):
        rows, stopping = (
            [*our_rows(bench, seeds), *(() if args.ours else other_rows(bench))],
            stopping_rule(bench, seeds),
        )
    print(f"{args.recording.name}: {len(bench.shapes)} shapes, {len(bench.alone)} of them one at a time")
    print(columns(("trials", *map(str, BUDGETS)), [(name, *(f"{s:.3f}" for s in scores)) for name, scores in rows]))
    print(stopping)
    if args.plot:
        plot(rows, args.recording.name, args.plot)


if __name__ == "__main__":
    main()
