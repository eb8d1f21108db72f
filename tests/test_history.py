"""What earlier trials and tables' rows teach a search."""

import shutil
from itertools import product
from statistics import geometric_mean

import numpy as np
import pytest

from support import GEMM_TABLE, cli, recording, rows
from tuner.core.candidate import Candidate
from tuner.core.machine import Device
from tuner.core.table import Key
from tuner.ops.moe.shape import MoeShape
from tuner.ops.registry import op_named
from tuner.runners.replay import ReplayRunner
from tuner.search.study import ShapeStudy
from tuner.search.surrogate import SurrogateSampler
from tuner.search.surrogate.prior import Prior
from tuner.tables.trials import read_recording
from tuner.tuning.history import History

A4W4 = op_named("a4w4").table.shape_type


def with_a_quirk(path, sizes):
    """A recording in which one kind of kernel is faster than anything about it suggests."""
    header, *lines = recording(path, sizes).read_text().splitlines()
    cells = [line.split(",") for line in lines]
    for row in (row for row in cells if row[7:10] == ["256", "8", "2"]):
        row[13:] = [str(float(row[13]) / 10), ""]
    path.write_text("\n".join([header, *map(",".join, cells)]))
    return path


def winning_us(out, n):
    return geometric_mean(float(row["us"]) for row in rows(f"{out}/{GEMM_TABLE}") if row["N"] == str(n))


def test_trials_of_a_warm_start_and_of_the_directory_both_teach_a_new_shape(tmp_path):
    cli("tune", "--replay", with_a_quirk(tmp_path / "old.csv", [(64, 512), (64, 2048)]), "--exhaustive", "--out", "old")
    new = with_a_quirk(tmp_path / "new.csv", [(64, 1024)])
    best = min(float(row["us"]) for row in rows(new) if row["us"])
    shutil.copytree("old", "same")
    (tmp_path / "same" / GEMM_TABLE).unlink()  # so that only its trials can teach
    for out, more in (("cold", ()), ("warm", ("--warm-start", "old")), ("same", ())):
        cli("tune", "--replay", new, "--trials", 4, "--out", out, *more)
    assert winning_us("cold", 1024) > 2 * best
    assert winning_us("warm", 1024) == winning_us("same", 1024) == pytest.approx(best)


def test_a_resumed_shapes_trials_are_not_counted_twice():
    path = recording("r.csv")
    trials, families = read_recording(path, 0.05), ReplayRunner(path, 0.05).families.values()
    groups, _ = History(families, own=trials).lessons(Device("sm90", 64), resumed={trials[0].key})
    assert {group.shape for group in groups} == {trial.key.shape for trial in trials} - {trials[0].key.shape}
    assert History(own=trials).lessons(Device("sm90", 64)) == ([], {})


def kernel(tile_m, variant="a"):
    return Candidate.of("asm", {"kernelName": f"gemm_{tile_m}x128_{variant}"})


def test_the_prior_goes_by_nearby_shapes_and_by_fields_and_can_leave_a_layer_out():
    won = {(16, 512): kernel(16), (4096, 512): kernel(256), (16, 1024): kernel(32, "b")}
    prior = Prior([(Key("gfx950", 256, A4W4(m, n, 512)), c) for (m, n), c in won.items()], "gfx950", 256)

    def favourite(m, n, offered, **options):
        shape = A4W4(m, n, 512)
        voters = prior.voters(shape, ["asm"], **options)
        return offered[np.argmax(prior.log_odds(shape, 0, prior.describe(offered, 0), voters))]

    winners = list(won.values())
    assert favourite(8, 512, winners) == kernel(16) and favourite(2048, 640, winners) == kernel(256)
    assert favourite(2048, 640, [kernel(128, "c"), kernel(256, "c"), kernel(16, "c")]) == kernel(256, "c")
    assert favourite(16, 512, winners, leave_out=True) == kernel(32, "b")
    assert not len(prior.voters(A4W4(16, 512, 512), ["ck"]))


def test_the_first_trial_pairs_each_stages_favourite_though_that_pair_has_never_won():
    def pair(first, second):
        return Candidate.of("moe", {"block_m": 32, "kernelName1": f"one_v{first}", "kernelName2": f"two_v{second}"})

    won = [pair(7, 1), pair(7, 2), pair(7, 3), pair(1, 9), pair(2, 9), pair(3, 9)]
    prior = Prior([(Key("gfx950", 256, MoeShape(16, 4096, 512, 64, 8)), c) for c in won], "gfx950", 256)
    shape, pairs = MoeShape(16, 7168, 256, 64, 8), [pair(*both) for both in product(range(50), repeat=2)]
    study = ShapeStudy(shape, pairs, 8, SurrogateSampler(0, 256, priors={shape.OP: prior}))
    assert study.ask()[0] == pair(7, 9)


def test_a_shape_that_may_stop_early_begins_with_three_favourites_of_different_tiles():
    won = [kernel(16)] * 8 + [kernel(16, "b")] * 7 + [kernel(32)] * 3 + [kernel(64)]
    prior = Prior([(Key("gfx950", 256, A4W4(64, 512, 512)), each) for each in won], "gfx950", 256)
    offered = [kernel(tile, name) for tile in (16, 32, 64, 128, 256) for name in "ab"]
    study = ShapeStudy(
        A4W4(64, 512, 512), offered, 9, SurrogateSampler(0, 256, priors={"a4w4": prior}), worthwhile=1e-4
    )
    assert [study.ask()[0] for _ in range(3)] == [kernel(16), kernel(32), kernel(64)]
