"""The Optuna study as the search's one record, and the groups within a shape."""

import math
import shutil
from collections import Counter

import optuna
import pytest
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState, create_trial

from support import GEMM_TABLE, cli, recording, rows, write
from tuner.core.candidate import Candidate
from tuner.core.machine import Device, Machine
from tuner.core.outcomes import Measured
from tuner.ops.registry import families_on
from tuner.runners.replay import ReplayRunner
from tuner.search.groups import group_name
from tuner.search.loop import NeighbourWinners, search
from tuner.search.settings import SEARCH
from tuner.search.study import ShapeStudy
from tuner.search.surrogate import SurrogateSampler

ONE_SHAPE = [(256, 2048)]
WRONG = {"BLOCK_M": 128, "BLOCK_N": 32, "SPLIT_K": 8, "num_warps": 8}
SLOW = {"BLOCK_M": 16, "BLOCK_N": 256, "SPLIT_K": 8, "num_warps": 2}


def stored_study(out):
    storage = JournalStorage(JournalFileBackend(f"{out}/state/journal.log"))
    (only,) = storage.get_all_studies()
    return optuna.load_study(study_name=only.study_name, storage=storage)


def add_trial(out, params, us):
    study = stored_study(out)
    known = study.trials[0].distributions
    study.add_trial(create_trial(params=params, distributions={name: known[name] for name in params}, value=us))


def measured(out):
    return [trial.user_attrs["candidate"] for trial in stored_study(out).trials if "outcome" in trial.user_attrs]


def name(params):
    return str(Candidate.of("made_up", params))


def test_a_trial_added_by_optunas_api_steers_the_next_proposal():
    cli("tune", "--replay", recording("r.csv", ONE_SHAPE), "--trials", 8, "--out", "plain")
    shutil.copytree("plain", "told")
    cli("tune", "--replay", "r.csv", "--trials", 9, "--out", "plain")
    proposal = Candidate.parse(measured("plain")[8])
    add_trial("told", proposal.values(), 1000.0)
    cli("tune", "--replay", "r.csv", "--trials", 9, "--out", "told")
    assert measured("told")[:8] == measured("plain")[:8]
    assert len(measured("told")) == 9 and str(proposal) not in measured("told")


def test_an_added_trial_moves_the_model_and_not_only_the_list_of_what_was_tried():
    runner, proposals = ReplayRunner(recording("r.csv", ONE_SHAPE), 0.05), []
    for times_the_best in (1.001, 50):
        (study,) = studies_of(runner, 6)
        search([study], runner)
        study.budget = 64
        for warps in (2, 4):
            params = study.encoding.encode(Candidate.of("made_up", SLOW | {"num_warps": warps}))
            us = times_the_best * study.best_us
            study.study.add_trial(create_trial(params=params, distributions=study.encoding.distributions, value=us))
        proposals.append([study.ask()[0] for _ in range(3)])
    assert proposals[0] != proposals[1]


@pytest.mark.parametrize("params", [WRONG, SLOW])
def test_a_claimed_time_is_measured_before_it_can_win(params):
    cli("tune", "--replay", recording("r.csv", ONE_SHAPE), "--trials", 8)
    before = rows(f"out/{GEMM_TABLE}")
    assert name(params) not in measured("out")
    add_trial("out", params, 0.001)
    for _ in range(2):
        cli("tune", "--replay", "r.csv", "--trials", 8)
        assert measured("out")[8:] == [name(params)]
        assert rows(f"out/{GEMM_TABLE}") == before


def test_an_enqueued_trial_goes_next_and_one_that_names_no_candidate_is_passed_over():
    cli("tune", "--replay", recording("r.csv", ONE_SHAPE), "--trials", 4)
    stored_study("out").enqueue_trial(SLOW | {"BLOCK_M": 17})
    stored_study("out").enqueue_trial(SLOW)
    cli("tune", "--replay", "r.csv", "--trials", 5)
    assert measured("out")[4:] == [name(SLOW)]


def test_failures_break_a_constraint_and_early_stops_are_pruned():
    cli("tune", "--replay", recording("r.csv", ONE_SHAPE), "--trials", 60, "--sampler", "random")
    study, best, kinds = stored_study("out"), math.inf, Counter()
    for trial in study.trials:
        outcome = trial.user_attrs["outcome"]
        us = outcome["samples_us"][0] if outcome["status"] == "ok" else None
        assert trial.constraints == {"sound": float(us is None)}
        assert (trial.state is TrialState.PRUNED) == bool(us and us > 1.2 * best)
        kinds[outcome["status"], trial.state] += 1
        best = min(best, us or best)
    assert len(kinds) == 3 and study.best_value == best


def test_an_exhaustive_run_prunes_nothing():
    cli("tune", "--replay", recording("r.csv", ONE_SHAPE), "--exhaustive")
    assert {trial.state for trial in stored_study("out").trials} == {TrialState.COMPLETE}


def studies_of(runner, budget, **options):
    sampler = SurrogateSampler(0, 64)
    spaces = {s: [c for family in runner.families.values() for c in family.candidates(s, {})] for s in runner.shapes}
    return [ShapeStudy(shape, space, budget, sampler, **options) for shape, space in spaces.items()]


def with_second_family(sizes, result):
    """A runner whose family `second` has the result that this makes of `made_up`'s time."""
    header, *lines = recording("r.csv", sizes).read_text().splitlines()
    sound = [line.replace("made_up", "second").split(",") for line in lines if ",ok," in line]
    return ReplayRunner(
        write("r.csv", header, *lines, *(",".join([*c[:10], result(float(c[13]))]) for c in sound)), 0.05
    )


def test_a_family_that_decides_a_file_reaches_its_own_best_however_far_it_trails():
    runner = with_second_family(ONE_SHAPE, lambda us: f"ok,1,0,{10 * us},")
    (study,) = studies = studies_of(runner, 200, worthwhile=5e-5, group_of=str)
    search(studies, runner)
    times = {c: o.us for c in study.candidates if isinstance(o := runner.run(study.shape, c), Measured)}
    for family in runner.families:
        own = {candidate: us for candidate, us in times.items() if candidate.family == family}
        assert min(us for candidate, us in own.items() if candidate in study.outcomes) == min(own.values())
    assert study.asked < 100
    finished = [t for t in study.study.trials if t.params["family"] == "second" and t.state is TrialState.COMPLETE]
    assert len(finished) > 1  # they are not cut short for trailing the other family


def test_families_share_a_group_where_they_compete_for_one_place():
    names = ("aiter_asm", "aiter_ck", "aiter_triton_afp4wfp4", "aiter_triton_afp4wfp4_preshuffle", "triton_gemm")
    asm, ck, *others = (group_name(families_on(Machine(Device("gfx950", 256)))[name]) for name in names)
    assert asm == ck and len({ck, *others}) == 4


def test_a_family_that_is_always_wrong_is_given_up_and_stays_so():
    runner = with_second_family([(16, 512), (64, 512)], lambda us: "wrong,1,0.5,,")
    search(studies := studies_of(runner, 40, group_of=str), runner)
    assert Counter(c.family for study in studies for c in study.outcomes) == {"second": 16, "made_up": 64}
    for _ in range(2):
        cli("tune", "--replay", "r.csv", "--family", "second", "--trials", 40, code=1)
        assert len(rows("out/trials.csv")) == 16


def test_a_retried_failure_keeps_its_place_among_the_trials():
    path = recording("r.csv", ONE_SHAPE)
    path.write_text(path.read_text().replace(",wrong,", ",timed_out,"))
    cli("tune", "--replay", path, "--exhaustive")
    before = rows("out/trials.csv")
    cli("tune", "--replay", path, "--exhaustive")
    assert rows("out/trials.csv") == before and any(trial["status"] == "timed_out" for trial in before[:100])


def test_a_shape_that_stops_early_tries_its_neighbours_last_winners_and_only_once():
    runner = ReplayRunner(recording("r.csv", [(m, n) for m in (16, 64, 256) for n in (512, 8192)]), 0.05)
    *studies, finished = studies_of(runner, 64, worthwhile=0.1)
    search([finished], runner)
    asked = finished.asked
    search(studies, runner, finished=[finished])

    def unsplit(candidates):
        return {str(candidate.values() | {"SPLIT_K": 0}) for candidate in candidates}

    winners = unsplit(study.ranking()[0][0] for study in (*studies, finished))
    assert len(winners) > 2 and all(winners <= unsplit(study.outcomes) for study in studies)
    search([*studies, finished], runner)
    assert finished.asked == asked and not winners <= unsplit(finished.outcomes)


@pytest.mark.parametrize("m, splits", [(16, 8), (32, 4), (64, 2), (256, 1), (4096, 1)])
def test_a_lent_kernel_is_split_to_fill_the_device_as_it_did(m, splits):
    runner = ReplayRunner(recording("r.csv", [(128, 512), (m, 512)]), 0.05)
    lender, study = studies_of(runner, 64, worthwhile=0.1)
    params = {"BLOCK_M": 16, "BLOCK_N": 64, "SPLIT_K": 1, "num_warps": 4}  # 64 blocks at home
    lender.offer(Candidate.of("made_up", params))
    lender.tell(lender.ask()[0], Measured((1.0,), 0.0))
    NeighbourWinners([study], [study, lender], 64).offer_winners()
    assert study.ask()[0].values() == params | {"SPLIT_K": splits}


def test_an_offer_is_declined_past_the_budget_and_outside_the_space():
    runner = ReplayRunner(recording("r.csv", ONE_SHAPE), 0.05)
    (study,) = studies = studies_of(runner, 2, worthwhile=0.1)
    for candidate in (Candidate.of("made_up", SLOW | {"BLOCK_M": 48}), *study.candidates[:3]):
        study.offer(candidate)
    search(studies, runner)
    assert list(study.outcomes) == study.candidates[:2]


def test_shapes_do_not_compile_one_kernel_side_by_side(monkeypatch):
    monkeypatch.setattr(SEARCH, "compile_cost", 1.0)  # so that several do compile
    runner = ReplayRunner(recording("r.csv", [(256, 2048 + 16 * step) for step in range(8)]), 0.05)
    studies = studies_of(runner, 64, worthwhile=1e-4)
    for study in studies:
        candidate, _ = study.ask()
        study.tell(candidate, runner.run(study.shape, candidate))

    def program(candidate):
        return str(candidate.values() | {"SPLIT_K": candidate.values()["SPLIT_K"] > 1})

    compiled = {program(candidate) for study in studies for candidate in study.outcomes}
    new = [kernel for study in 4 * studies if (kernel := program(study.ask()[0])) not in compiled]
    assert len(new) == len(set(new)) > 1
