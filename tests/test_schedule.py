"""How a time budget is spent over several waves, on a clock that only trials advance."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import recording
from tuner.runners.replay import ReplayRunner
from tuner.search.settings import SEARCH
from tuner.tuning import costs, run, schedule
from tuner.tuning.context import Run
from tuner.tuning.job import Job
from tuner.workload.requests import Request

SIZES = [(m, n) for m in (16, 256) for n in (512, 1024, 2048, 4096, 8192)]


class Clocked(ReplayRunner):
    """Its memory holds one shape at a time, and the least valuable shapes take longer than they seem to."""

    def __init__(self, path):
        super().__init__(path, 0.05)
        self.machine = replace(self.machine, device=replace(self.machine.device, memory=1))
        self.now = 1.0

    def run(self, shape, candidate, best_us=None):
        self.now += costs.REPLAYED_TRIAL_S * (2 if shape.batch == 16 else 1)
        return super().run(shape, candidate, best_us)


@pytest.fixture
def tune(monkeypatch):
    monkeypatch.setattr(SEARCH, "enumerable", 0)

    def tune(out, budget=None, sizes=SIZES):
        runner = Clocked(recording("r.csv", sizes))
        monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=lambda: runner.now))
        job = Job(Path(out), replay=Path("r.csv"), time_budget_s=budget)
        summary = run.tune(Run(job, runner, started=runner.now), [Request(shape, "r.csv") for shape in runner.shapes])
        return summary, runner.now - 1

    return tune


def test_a_budget_a_little_over_the_need_finishes_every_shape_and_is_used(tune):
    _, needed = tune("plain")
    summary, taken = tune("budget", 1.1 * needed)
    assert not summary.unfinished and len(summary.results) == len(SIZES)
    assert 0.9 < taken / (1.1 * needed) < 1.05


def test_a_short_budget_finishes_the_slowest_shapes_and_names_the_others(tune):
    plain, needed = tune("plain")
    summary, _ = tune("budget", needed / 2)
    slowest = max(plain.results, key=lambda result: result.entry.us).key.shape
    assert slowest not in summary.unfinished and 0 < len(summary.unfinished) < len(SIZES)


def test_a_short_budget_goes_to_decode_shapes_before_any_prefill(tune):
    sizes = [(m, n) for m in (8192, 32) for n in (512, 2048, 8192)]
    _, needed = tune("plain", sizes=sizes)
    summary, _ = tune("budget", needed / 3, sizes)
    trials = {m: sum(r.entry.trials for r in summary.results if r.key.shape.batch == m) for m in (32, 8192)}
    assert trials[32] > 5 * trials[8192]
