"""Efficiency against trials for each sampler, by replay: the best recorded time over the chosen candidate's.

python benchmarks/search.py [RECORDING [PLOT.svg]]
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import fmean, geometric_mean

from matplotlib.figure import Figure

from tuner.outcomes import Measured
from tuner.report.text import columns
from tuner.runners.replay import ReplayRunner
from tuner.search.loop import search
from tuner.search.study import ShapeStudy
from tuner.tuning.job import Job, Sampler
from tuner.tuning.run import make_sampler
from tuner.tuning.scope import Scope

BUDGETS, SEEDS = (4, 8, 16, 32), range(5)
replay = cache(partial(ReplayRunner, err_ratio=0.05))


def efficiencies(recording: Path, kind: Sampler, budget: int, seed: int) -> list[float]:
    runner = replay(recording)
    scope = Scope(Job(Path(), replay=recording), runner.machine, runner.families)
    sampler = make_sampler(kind, seed, runner.machine)
    spaces = {shape: [c for members in scope.candidates(shape).values() for c in members] for shape in runner.shapes}
    search(studies := [ShapeStudy(shape, space, budget, sampler) for shape, space in spaces.items()], runner)
    found = []
    for study in studies:
        times = [o.us for c in study.candidates if isinstance(o := runner.run(study.shape, c), Measured)]
        found.append(min(times) / (study.best_us or max(times)))  # finding none counts as finding the slowest
    return found


def main(recording: str = str(Path(__file__).parent / "recordings/h200_gemm.csv"), plot: str | None = None) -> None:
    with ProcessPoolExecutor() as pool:
        runs = {
            (kind, budget): [pool.submit(efficiencies, Path(recording), kind, budget, seed) for seed in SEEDS]
            for kind, budget in product(Sampler, BUDGETS)
        }
    means = {key: fmean(geometric_mean(run.result()) for run in seeds) for key, seeds in runs.items()}
    worst = {key: fmean(min(run.result()) for run in seeds) for key, seeds in runs.items()}
    print(f"{Path(recording).name}: geometric mean (worst shape), mean of {len(SEEDS)} seeds")
    cells = {key: f"{means[key]:.3f} ({worst[key]:.2f})" for key in runs}
    print(
        columns(("trials", *map(str, BUDGETS)), [(kind.value, *(cells[kind, b] for b in BUDGETS)) for kind in Sampler])
    )
    if plot:
        figure = Figure(figsize=(6, 3.4), layout="constrained")
        axes = figure.subplots()
        for kind in Sampler:
            axes.plot(BUDGETS, [means[kind, budget] for budget in BUDGETS], marker="o", label=kind.value)
        axes.set(xlabel="trials for each shape", ylabel="efficiency", xticks=BUDGETS, title=Path(recording).name)
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(plot, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
