"""How long a shape is searched, and which of its kernels are audited."""

from dataclasses import replace

import numpy as np
import pytest

from support import cli, recording, rows
from tuner.core.candidate import Candidate
from tuner.core.machine import Device
from tuner.core.outcomes import Failed, Fault
from tuner.ops.gemm.a4w4.table import A4w4Shape
from tuner.runners.replay import ReplayRunner
from tuner.search.loop import search
from tuner.search.race import Incumbents, final_race
from tuner.search.settings import SEARCH
from tuner.search.study import ShapeStudy
from tuner.search.surrogate import SurrogateSampler
from tuner.search.surrogate.features import Features
from tuner.search.surrogate.model import CompileCosts
from tuner.tuning.stakes import stakes
from tuner.workload.requests import Request

GPU = Device("sm90", 132, kind="cuda")


def request(m, n, **facts):
    return Request(A4w4Shape(m, n, 8192), "", **facts)


def test_a_stake_is_a_share_of_the_step_and_a_prefill_counts_less():
    often, seldom = (request(16, n, per_step=count, is_decode=True) for n, count in ((4096, 60), (4112, 20)))
    assert stakes([often, seldom], GPU) == pytest.approx([0.75, 0.25], abs=0.01)
    prefill = request(4096, 4096, per_step=60)
    assert stakes([often, prefill], GPU) == pytest.approx([1 / 1.2, 0.2 / 1.2])
    assert stakes([replace(often, traced_us=10.0), replace(seldom, traced_us=90.0)], GPU) == pytest.approx([0.1, 0.9])


def test_a_long_list_is_not_taken_for_one_step():
    assert min(stakes([request(16, 1024 + 16 * step) for step in range(500)], GPU)) == 0.05


def studies_of(runner, *worthwhile):
    sampler, family = SurrogateSampler(0, 64), runner.families["made_up"]
    pairs = zip(runner.shapes, worthwhile, strict=True)
    return [ShapeStudy(shape, family.candidates(shape, {}), 150, sampler, worthwhile=own) for shape, own in pairs]


def test_more_at_stake_buys_more_trials_and_the_best_kernel():
    runner = ReplayRunner(recording("r.csv", [(64, 2048), (64, 2064)]), 0.05)
    much, little = studies = studies_of(runner, 1e-5, 0.05)
    search(studies, runner)
    best = min(getattr(runner.run(much.shape, c), "us", 1e9) for c in much.candidates)
    assert much.best_us == best and 150 > much.asked > 3 * little.asked


def test_a_search_that_has_stopped_stays_so_in_a_later_run(monkeypatch):
    monkeypatch.setattr(SEARCH, "enumerable", 0)
    cli("tune", "--replay", recording("r.csv"))
    before = rows("out/trials.csv")
    cli("tune", "--replay", "r.csv")
    assert rows("out/trials.csv") == before and 3 * 8 < len(before) < 3 * 64


@pytest.mark.parametrize(("compilers", "must_wait"), [(1, [False, True, True]), (2, [False, True, False])])
def test_a_new_kernel_costs_more_while_it_or_every_compiler_is_under_way(compilers, must_wait):
    kernels = [Candidate.of("made_up", {"BLOCK_M": size}) for size in (16, 32, 64)]
    costs = CompileCosts(Features(kernels, 1, 64), compilers)
    costs.note_compiled(np.array([0]))
    new, waiting = costs.of(np.arange(3), flying=np.array([0, 1]), counts_trials=False)
    assert list(new > 0) == [False, True, True] and list(waiting > 0) == must_wait


class Auditing(ReplayRunner):
    """The first kernels that it audits fail."""

    def __init__(self, failures):
        super().__init__(recording("r.csv", [(256, 2048)]), 0.05)
        self.audited, self._failures = [], failures

    def audit(self, shape, candidate):
        self.audited.append(candidate)
        return Failed(Fault.WRONG, "on another seed") if len(self.audited) <= self._failures else None


@pytest.mark.parametrize("failures", [0, 1, 4])
def test_the_winner_is_the_fastest_that_passes_its_audit(failures):
    (study,) = studies_of(runner := Auditing(failures), None)
    study.budget = 20
    search([study], runner)
    verdict = final_race(study, runner, Incumbents(), lambda candidate: True)
    assert runner.audited == [candidate for candidate, _ in study.ranking()[: failures + 1]]
    assert verdict.winner == runner.audited[-1] and verdict.results.keys() == set(runner.audited)


def test_a_stored_trial_of_a_barred_kernel_cannot_win():
    (study,) = studies_of(runner := Auditing(0), None)
    study.budget = 8
    search([study], runner)
    (barred, _), (second, _) = study.ranking()[:2]
    assert final_race(study, runner, Incumbents(), bool, may_win=lambda candidate: candidate != barred).winner == second
