"""The samplers, the loop and the race, on invented recordings."""

import json
from collections import Counter
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import optuna
import pytest
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from standins import AITER_TREE
from support import (
    ASM,
    FP4,
    GEMM_HEADER,
    GEMM_TABLE,
    MOE_KEY,
    MOE_TABLE,
    cli,
    cli_json,
    contents,
    gemm_row,
    recording,
    rows,
    write,
)
from tuner.core.candidate import Candidate
from tuner.core.outcomes import Measured
from tuner.core.statistics import speedup
from tuner.ops.tiles import tiles
from tuner.runners.replay import ReplayRunner
from tuner.search.loop import search
from tuner.search.samplers import RandomSampler
from tuner.search.study import ShapeStudy
from tuner.search.surrogate import SurrogateSampler
from tuner.search.surrogate.features import fields
from tuner.search.surrogate.gaussian import GaussianProcess, Points

SIZES = [(m, n) for m in (16, 64, 256) for n in (512, 2048, 8192)]


def tried(out):
    return [
        (t["M"], t["N"], t["BLOCK_M"], t["BLOCK_N"], t["SPLIT_K"], t["num_warps"]) for t in rows(f"{out}/trials.csv")
    ]


def studies_of(runner, sampler, trials):
    family = runner.families["made_up"]
    return [ShapeStudy(shape, family.candidates(shape, {}), trials, sampler) for shape in runner.shapes]


def efficiency(sizes, sampler, trials):
    runner = ReplayRunner(recording("r.csv", sizes), 0.05)
    search(studies := studies_of(runner, sampler, trials), runner)
    times = [[runner.run(study.shape, c) for c in study.candidates] for study in studies]
    best = [min(outcome.us for outcome in found if isinstance(outcome, Measured)) for found in times]
    return geometric_mean(us / study.best_us for us, study in zip(best, studies, strict=True))


def test_the_surrogate_learns_across_shapes_and_on_one():
    assert efficiency(SIZES, SurrogateSampler(0, 64), 12) > 0.98 > 0.93 > efficiency(SIZES, RandomSampler(0), 12)
    assert efficiency([(256, 2048)], SurrogateSampler(0, 64), 32) > 0.98


def test_a_batch_holds_no_candidate_twice():
    runner = ReplayRunner(recording("r.csv"), 0.05)
    search(studies := studies_of(runner, SurrogateSampler(0, 64), 5), runner)
    studies[0].budget = 40
    batch = {studies[0].ask()[0] for _ in range(32)}
    assert len(batch) == 32 and not batch & studies[0].outcomes.keys()


@pytest.mark.parametrize("sampler", ["surrogate", "tpe", "random"])
def test_a_seed_fixes_the_distinct_candidates_of_a_replay(sampler):
    for out, seed in (("a", 1), ("b", 1), ("c", 2)):
        cli("tune", "--replay", recording("r.csv"), "--trials", 14, "--sampler", sampler, "--seed", seed, "--out", out)
    assert tried("a") == tried("b") != tried("c")
    assert len(set(tried("a"))) == len(tried("a")) == 3 * 14
    assert json.loads(Path("a/manifest.json").read_text())["mode"] == "replayed"


def test_the_search_sees_only_what_it_asks_for():
    path = recording("r.csv")
    cli("tune", "--replay", path, "--trials", 10, "--out", "a")
    asked, (header, *lines) = set(tried("a")), path.read_text().splitlines()
    cells = [line.split(",") for line in lines]
    write(
        path,
        header,
        *(",".join(c if (*c[2:4], *c[6:10]) in asked else [*c[:10], "ok", "1", "0", "0.1", "0.1"]) for c in cells),
    )
    cli("tune", "--replay", path, "--trials", 10, "--out", "b")
    assert tried("a") == tried("b")


def test_a_larger_budget_goes_on_from_a_smaller_one_and_optuna_opens_the_studies():
    cli("tune", "--replay", recording("r.csv"), "--trials", 5)
    first = tried("out")
    cli("tune", "--replay", "r.csv", "--trials", 9)
    assert set(first) < set(tried("out"))
    storage = JournalStorage(JournalFileBackend("out/state/journal.log"))
    assert [
        len(optuna.load_study(study_name=s.study_name, storage=storage).trials) for s in storage.get_all_studies()
    ] == [9] * 3


def test_an_exhaustive_run_is_a_recording_again():
    cli("tune", "--replay", recording("r.csv", [(16, 512)]), "--exhaustive", "--out", "a")
    assert Counter(trial["status"] for trial in rows("a/trials.csv")) == {"ok": 176, "wrong": 16}
    cli("tune", "--replay", "a/trials.csv", "--exhaustive", "--out", "b")
    assert rows(f"a/{GEMM_TABLE}") == rows(f"b/{GEMM_TABLE}")
    assert "write over it" in cli("tune", "--replay", "a/trials.csv", "--out", "a", code=2).stderr


def test_a_warm_start_orders_candidates_but_its_times_count_for_nothing():
    cli("tune", "--replay", recording("r.csv", [(64, 512)]), "--exhaustive", "--out", "earlier")
    cli("tune", "--replay", recording("r.csv", [(64, 640)]), "--trials", 1, "--warm-start", "earlier")
    (earlier,), (row,) = rows(f"earlier/{GEMM_TABLE}"), rows(f"out/{GEMM_TABLE}")
    assert row["kernelName"] == earlier["kernelName"] and row["us"] != earlier["us"]


def test_aiters_gemm_profile_replays_and_its_shipped_rows_go_first():
    times = {"32x128": 9.0, "64x128": 7.0, "96x128": -1, "128x128": "inf"}
    profile = [gemm_row(64, 4096, 512, ASM(tile), us=us) for tile, us in times.items()]
    wrong = gemm_row(64, 4096, 512, ASM("256x256"), split=3, us=2.0).removesuffix("0.0") + "0.3"
    path = write("profile.csv", GEMM_HEADER, *profile, wrong, gemm_row(64, 4096, 512, "None", us=-1))
    cli("tune", "--replay", path, "--out", "all")
    assert [(row["kernelName"], row["kernelId"], row["us"]) for row in rows(f"all/{GEMM_TABLE}")] == [
        (ASM("64x128"), "4", "7.0")
    ]
    assert Counter(trial["status"] for trial in rows("all/trials.csv")) == {"ok": 2, "unsupported": 3, "wrong": 1}
    cli("tune", "--replay", path, "--trials", 1, "--aiter", AITER_TREE)
    assert [trial["kernelName"] for trial in rows("out/trials.csv")] == [ASM("64x128")]


def test_aiters_moe_profile_pairs_stages_of_one_block_m():
    stages = [(1, 32, 10, "a", 0), (1, 64, 5, "b", 0), (2, 32, 4, "c", 1.5), (2, 32, 1, "d", 99), (2, 64, 20, "e", 0)]
    lines = (f"stage{s},256,4,512,256,8,2,{FP4},{m},0,{us},{name},{err}%" for s, m, us, name, err in stages)
    cli("tune", "--replay", write("p.csv", f"stage,cu_num,{MOE_KEY},block_m,ksplit,us,kernelName,err", *lines))
    (row,) = rows(f"out/{MOE_TABLE}")
    assert (row["gfx"], row["kernelName1"], row["kernelName2"], row["us"]) == ("gfx950", "a", "c", "14.0")
    assert len(rows("out/trials.csv")) == 3


def test_a_row_without_gfx_that_is_as_fast_as_any_stays_byte_for_byte():
    profile = write("p.csv", GEMM_HEADER, gemm_row(us=5.0), gemm_row(name=ASM("64x128"), us=4.9), gemm_row(64))
    old = [GEMM_HEADER.removeprefix("gfx,"), gemm_row(us="0.10").removeprefix("gfx950,")]
    table = write(f"out/{GEMM_TABLE}", *old)
    cli("tune", "32x4096x512", "--replay", profile)
    assert table.read_text().splitlines() == old
    cli("tune", "--replay", profile)
    assert table.read_text().splitlines()[:2] == old


def test_under_a_time_limit_trials_go_where_most_can_be_saved_and_every_shape_gets_a_winner():
    runner = ReplayRunner(recording("r.csv", [(16, 512), (256, 65536)]), 0.05)
    small, large = studies = studies_of(runner, RandomSampler(0), 10**6)
    search(studies, runner, has_time=lambda: small.asked + large.asked < 60)
    assert large.asked > 3 * small.asked >= 12
    search(studies := studies_of(runner, RandomSampler(0), 10**6), runner, has_time=lambda: False)
    assert all(study.best_us and study.asked < 4 for study in studies)


def test_a_time_budget_ends_in_tables():
    cli("tune", "--replay", recording("r.csv"), "--time-budget", "1s")
    assert len(rows(f"out/{GEMM_TABLE}")) == 3


def test_a_dry_run_counts_and_writes_nothing():
    before = contents(recording("r.csv").parent)
    plan = cli_json("tune", "--replay", "r.csv", "--trials", 20, "--dry-run")
    assert [(shape["candidates"], shape["trials"]) for shape in plan["shapes"]] == [(192, 20)] * 3
    assert contents(".") == before


def test_a_gain_counts_only_beyond_three_percent_and_beyond_the_noise():
    def times(*samples):
        return Measured(samples, 0.0)

    assert speedup(times(9.5, 9.5, 9.6), times(10, 10, 10.1)).is_worthwhile()
    assert not speedup(times(9.8, 9.8, 9.8), times(10, 10, 10)).is_worthwhile()
    assert not speedup(times(7, 9, 12), times(8, 10, 13)).is_worthwhile()


def test_kernel_names_are_parsed_into_fields_and_tiles():
    def pair(first):
        return Candidate.of("moe", {"block_m": 32, "kernelName1": first, "kernelName2": "ck_gemm2_256x32x64x128_v1"})

    a, b = pair("fly_moe1_t32x128x256_w3_kb4_go"), pair("fly_moe1_t32x128x256_w2_kb4")
    assert tiles(a) == ((32, 128, 256, 4), (32, 64, 128, 1))
    assert len({name for name, _ in fields(a).items() ^ fields(b).items()}) == 2


@pytest.mark.parametrize("seed", range(3))
def test_the_surrogates_gradient_is_that_of_its_loss(seed):
    rng = np.random.default_rng(seed)
    points, y = Points(rng.normal(size=(30, 5)), rng.integers(3, size=30)), rng.normal(size=30)
    loss, logs = partial(GaussianProcess(5).loss, points=points, y=y), rng.normal(-1, 0.5, size=8)
    by_differences = [(loss(logs + step)[0] - loss(logs - step)[0]) / 2e-5 for step in 1e-5 * np.eye(8)]
    assert loss(logs)[1] == pytest.approx(by_differences, rel=1e-4, abs=1e-5)
