"""What a run vouches for, what it tries again, and what it keeps from serving."""

import json
import shutil
from pathlib import Path

import pytest

import standins
from standins.scripted import tile_of
from standins.soak import stored
from support import ASM, GEMM_HEADER, GEMM_TABLE, cli, cli_json, gemm_row, recording, rows, run, tree_with, write
from tuner.core.outcomes import Failed, Fault
from tuner.support.errors import SetupError

SHAPE = "24x512x1024"


def killed(key):
    raise SetupError("the verifier was killed")


@pytest.mark.parametrize(
    ("on_verify", "reason"),
    [
        (killed, "its run ended before it was verified"),
        (lambda key: {"fault": "crashed (Killed)"}, "crashed (Killed)"),
        (lambda key: {"doubt": "no profiler"}, "cannot tell: no profiler"),
    ],
)
def test_a_row_is_done_only_once_it_is_verified(use, on_verify, reason):
    job = write("job.toml", f'sources = "{SHAPE}"', 'out = "out"')
    use(lambda shape, candidate: 5.0 if candidate.params else 9.0, on_verify)
    assert " yes " not in cli("regen", job, code=1).stdout
    assert cli_json("regen", job, "--check", code=1)["stale"] == {SHAPE: reason}
    runner = use(lambda shape, candidate: 5.0 if candidate.params else 9.0)
    assert " yes " in cli("regen", job).stdout and not runner.tried
    assert cli_json("regen", job, "--check")["stale"] == {}


@pytest.mark.parametrize("fault", Fault)
def test_only_failures_that_the_machine_can_have_caused_are_tried_again(use, fault):
    use(lambda shape, candidate: Failed(fault, "no answer in 0.1 s") if tile_of(candidate) == "64x128" else 10.0)
    cli("tune", SHAPE)
    runner = use(lambda shape, candidate: 2.0 if tile_of(candidate) == "64x128" else 10.0)
    winner = cli_json("tune", SHAPE, "--timeout", 200)["shapes"][0]["winner"]
    is_remembered = fault in (Fault.WRONG, Fault.CRASHED, Fault.UNSUPPORTED)
    assert set(map(tile_of, runner.tried)) == (set() if is_remembered else {"64x128"})
    assert ("64x128" in winner) != is_remembered


def test_the_kernel_of_a_row_is_tried_again_whatever_became_of_it(use):
    write(f"out/{GEMM_TABLE}", GEMM_HEADER, gemm_row(24, 512, 1024, ASM("64x128")))
    use(lambda shape, candidate: Failed(Fault.CRASHED))
    cli("tune", SHAPE, code=1)
    trials = len(stored(Path("out")))
    cli("tune", SHAPE, code=1)
    assert len(stored(Path("out"))) == trials
    runner = use(lambda shape, candidate: 2.0 if candidate.params else 9.0)
    assert "64x128" in cli_json("tune", SHAPE)["shapes"][0]["winner"]
    assert set(map(tile_of, runner.tried)) == {"64x128", "default"}


def deployed():
    return {row["M"]: row["kernelName"] for row in rows(f"out/deploy/{GEMM_TABLE}") if row["N"] == "512"}


def default_wins(sound):
    def script(shape, candidate):
        return {"default": 1.0, sound: 5.0}.get(tile_of(candidate), Failed(Fault.WRONG, "relative error 1"))

    return script


@pytest.mark.parametrize(
    ("wrong_at", "sound", "expected"),
    [
        ([24], "32x128", {}),
        ([32], "32x128", {"24": ASM("32x128"), "32": ASM("64x128")}),
        ([24, 32], None, {}),
    ],
    ids=["its own row is masked", "a neighbour is shielded", "both are masked where no row is sound"],
)
def test_a_wrong_row_of_aiters_does_not_serve_where_the_default_wins(use, wrong_at, sound, expected):
    tree = tree_with(*(gemm_row(m, 512, 1024, ASM("64x128")) for m in wrong_at))
    use(default_wins(sound), tree=tree)
    assert "the row that served it is not sound here" in cli("tune", SHAPE).stdout
    assert deployed() == expected
    shutil.rmtree("out/deploy")
    cli("deploy", "out", "--aiter", tree)
    assert deployed() == expected


def test_verify_calls_a_shape_that_has_no_row(use):
    tree = tree_with(gemm_row(24, 512, 1024, ASM("256x256"), split=2))  # wrong in the stand-in
    use(default_wins(None), tree=tree)
    cli("tune", SHAPE)
    env = standins.environment("gfx950", tree)
    assert [(proof["source"], proof["ok"]) for proof in json.loads(run("verify", "out", "--json", env=env).stdout)] == [
        ("no row", True)
    ]
    shutil.copyfile(tree / "aiter/configs" / GEMM_TABLE, f"out/deploy/{GEMM_TABLE}")
    assert f"{SHAPE}: wrong" in run("verify", "out", env=env, code=1).stdout


def test_a_space_that_fits_no_candidate_says_so(use):
    use()
    space = write("aiter_asm.toml", "[parameters]", 'kernelName = "no such kernel"')
    assert "no candidate of the search space fits it" in cli("tune", SHAPE, "--space", space, code=2).stderr


@pytest.mark.parametrize("garbage", [b"oops\n", b"\xff\x00\n{}\n", b"[1]\nhalf a li"])
def test_garbage_at_the_end_of_the_journal_is_set_aside(garbage):
    cli("tune", "--replay", recording("r.csv", [(16, 512)]), "--trials", 2)
    before = stored(Path("out"))
    with open("out/state/journal.log", "ab") as journal:
        journal.write(garbage)
    assert "are no records" in cli("tune", "--replay", "r.csv", "--trials", 3).stderr
    assert stored(Path("out"))[:-1] == before
    assert Path("out/state/journal.damaged").read_bytes() == garbage.removesuffix(b"half a li")


@pytest.mark.parametrize("sampler", ["surrogate", "tpe"])
def test_a_huge_seed_works(sampler):
    recording("r.csv", [(16, 512)])
    job = write("job.toml", 'replay = "r.csv"', 'out = "o"', "trials = 2", f"seed = {10**30}", f'sampler = "{sampler}"')
    cli("regen", job)
    assert cli_json("regen", job, "--check")["fresh"] == 1
