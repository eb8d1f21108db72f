"""Searches of a recording, and their scores."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from statistics import geometric_mean

from tuner.core.candidate import Candidate
from tuner.core.outcomes import Measured
from tuner.core.shape import Shape
from tuner.core.table import Key, Trial
from tuner.runners.replay import ReplayRunner
from tuner.search.loop import search
from tuner.search.settings import SEARCH
from tuner.search.study import ShapeStudy, StudySampler
from tuner.search.surrogate import SurrogateSampler
from tuner.tuning.history import History
from tuner.tuning.stakes import stakes, worthwhile_gain
from tuner.workload.requests import Request

RECORDINGS = sorted((Path(__file__).parent / "recordings").glob("*.csv"))
BUDGETS = (4, 8, 16)
MOST_ALONE = 16  # shapes that are searched one at a time, each with a seed of its own
EARLIER_TRIALS = 16


class Bench:
    def __init__(self, recording: Path) -> None:
        self.runner = runner = ReplayRunner(recording, 0.05)
        self.device = runner.machine.device
        self.times: dict[Shape, dict[Candidate, float | None]] = {}
        for shape in runner.shapes:
            outcomes = {c: runner.run(shape, c) for f in runner.families.values() for c in f.candidates(shape, {})}
            self.times[shape] = {c: o.us if isinstance(o, Measured) else None for c, o in outcomes.items()}
        self.shapes = [shape for shape, times in self.times.items() if any(times.values())]
        self.alone = self.shapes[:: -(-len(self.shapes) // MOST_ALONE)]

    def search(self, shapes: Sequence[Shape], sampler: StudySampler, trials: int | None) -> list[ShapeStudy]:
        """Without `trials`, the stopping rule decides, as it does for a list of these shapes."""
        budget, studies = trials or SEARCH.base_trials + SEARCH.trials_per_family, []
        for shape, stake in zip(shapes, stakes([Request(shape, "") for shape in shapes], self.device), strict=True):
            worthwhile = None if trials else worthwhile_gain(stake, 1, 1)
            studies.append(ShapeStudy(shape, list(self.times[shape]), budget, sampler, worthwhile=worthwhile))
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

    def together(self, trials: int | None, seed: int) -> list[ShapeStudy]:
        return self.search(self.shapes, self.ours(seed), trials)

    def one_by_one(self, trials: int | None, seed: int) -> list[ShapeStudy]:
        return [self.search([shape], self.ours(own), trials)[0] for own, shape in enumerate(self.alone, 100 * seed)]

    @property
    def has_layers(self) -> bool:
        return len({shape.layer for shape in self.shapes}) > 1

    def warm(self, first_seed: int, budgets: Sequence[int] = BUDGETS) -> list[float]:
        """Each shape alone, after a run over the other layers."""
        found: dict[int, list[ShapeStudy]] = {budget: [] for budget in budgets}
        for layer in dict.fromkeys(shape.layer for shape in self.alone):
            others = self.search([s for s in self.shapes if s.layer != layer], self.ours(first_seed), EARLIER_TRIALS)
            earlier = [
                Trial(Key(self.device.gfx, self.device.cu_num, study.shape), *tried)
                for study in others
                for tried in study.outcomes.items()
            ]
            lessons = History(self.runner.families.values(), earlier=earlier).lessons(self.device)
            for seed, shape in enumerate(self.alone, 100 * first_seed):
                for budget in budgets if shape.layer == layer else ():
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


bench_of = cache(Bench)
