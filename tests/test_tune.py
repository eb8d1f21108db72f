"""The tune command on live workers."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

import standins
from standins.toy import toy
from support import GEMM_HEADER, GEMM_TABLE, MOE_TABLE, cli, contents, fresh, gemm_row, python, rows, run, write

TOY = standins.environment("toy")


def space(*kinds, numbers=(1,)):
    return "--space", write("toy.toml", "[parameters]", f"kind = {json.dumps(kinds)}", f"number = {list(numbers)}")


def toy_row(m, candidate):
    return gemm_row(m, 64, 256, candidate).replace("gfx950,256", "cpu,1")


def test_our_kernels_are_tuned_verified_and_then_served(tmp_path):
    out = tmp_path / "my $(tables) 'here'"
    done = run("tune", "4x64x256", "3x256x64x2x1", "--trials", 2, "--out", out, "--json")
    summary = json.loads(done.stdout)
    assert [proof["ok"] for proof in summary["verified"]] == [True, True]
    (gemm,), (moe,) = rows(out / GEMM_TABLE), rows(out / MOE_TABLE)
    assert (gemm["gfx"], moe["token"]) == ("cpu", "4")
    assert sum(trial["winner"] == "1" for trial in rows(out / "trials.csv")) == 2

    moved = shutil.copytree(out, tmp_path / "moved")
    for shell, directory in (("sh", out), ("bash", moved)):
        script = '. "$0/env.sh"; printf %s "$AITER_CONFIG_GEMM_A4W4"'
        assert subprocess.check_output([shell, "-c", script, directory], text=True) == str(
            directory / "deploy" / GEMM_TABLE
        )
    served = python(
        f"""
        import sys, torch
        from tuner import runtime
        from tuner.runtime.choices import choices
        runtime.activate({str(out)!r})
        runtime.gemm(torch.ones(3, 256).bfloat16(), torch.zeros(64, 128).byte(), torch.zeros(256, 8).byte())
        ran = [str(served.candidate) for served in choices.values()]
        print(json.dumps([ran, "optuna" in sys.modules, "typer" in sys.modules, "pandas" in sys.modules]))
        """,
        fresh(),
    )
    assert served == [[gemm["kernelName"]], False, False, False]


def test_fast_but_faulty_kernels_never_win_and_only_a_time_out_is_tried_again():
    faults = {
        **dict.fromkeys(("split_k", "partial", "needs_zeros", "out_of_bounds", "only_its_own_m"), "wrong"),
        "segfault": "crashed",
        "hang": "timed_out",
        "raises": "unsupported",
        "good": "ok",
    }
    args = ("tune", "32x64x2048", *space(*faults), "--timeout", 4)
    run(*args, env=TOY)
    assert {trial["kind"]: trial["status"] for trial in rows("out/trials.csv")} == faults
    assert [row["kernelName"] for row in rows(f"out/{GEMM_TABLE}")] == [str(toy("good", 1))]
    before = contents("out")
    run(*args, env={**TOY, "TOY_LOG": "again.log"})
    assert {line.split("/")[1] for line in Path("again.log").read_text().splitlines()} == {"kind=good", "kind=hang"}
    assert contents("out") == before


def test_when_every_candidate_is_wrong_the_set_up_is_suspect_and_nothing_is_emitted():
    done = run("tune", "32x64x256", *space("other_rounding"), env={**TOY, "TOY_DEFAULT": "other_rounding"}, code=1)
    assert "the reference or the set-up is suspect" in done.stdout
    assert not Path("out", GEMM_TABLE).exists()


def test_unusable_shapes_are_named_and_the_others_tuned():
    shapes = write("a4w4/s.csv", "M,N,K", "4,64,100", "0,64,256", "65536,65536,65536", "4,64,256")
    done = run("tune", shapes, env=TOY, code=1)
    assert all(
        words in done.stderr for words in ("s.csv:2: 4x64x100: K = 100", "s.csv:3: M must", "s.csv:4", "too large")
    )
    assert [row["M"] for row in rows(f"out/{GEMM_TABLE}")] == ["4"]


def test_aiters_flags_update_a_table_in_place():
    close, slow = toy_row(8, toy("good", 100)), toy_row(16, toy("slow", 1))
    table = write("tuned.csv", GEMM_HEADER, close, slow, gemm_row())
    untuned = write("untuned.csv", "M,N,K", "8,64,256", "16,64,256", "32,64,256")
    flags = ("-i", untuned, "-o", table, "-o2", "profile.csv", "--mp", 1, "-k", "--errRatio", 0.1, "--warmup", 2)
    flags += ("--iters", 5, "--timeout", 30, *space("good", numbers=[200]))
    run("tune", *flags, env=TOY)
    assert {trial["M"] for trial in rows("profile.csv")} == {"32"}
    assert {close, slow, gemm_row()} < set(table.read_text().splitlines())
    run("tune", *flags, "--all", env=TOY)
    lines = table.read_text().splitlines()
    # The first row is 1% slower than the best, which is too little to replace it.
    assert close in lines and slow not in lines and gemm_row() in lines and len(lines) == 5


def test_verify_fails_rows_that_are_ignored_wrong_or_slow():
    kernels = {8: toy("good", 1), 16: "gone/x=1", 32: toy("partial", 1), 64: toy("slow", 1), 128: toy("raises", 1)}
    write(f"out/{GEMM_TABLE}", GEMM_HEADER, *(toy_row(m, kernel) for m, kernel in kernels.items()), gemm_row())
    faults = [
        proof["fault"].split(":")[0] for proof in json.loads(run("verify", "out", "--json", env=TOY, code=1).stdout)
    ]
    assert faults == ["", "ignored", "wrong", "slower than the default", "ignored"]


def test_doctor_says_why_a_family_cannot_run():
    said = run("doctor").stdout
    assert "triton_gemm" in said and "no: needs a gfx950 GPU" in said


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["gone.csv"], "gone.csv: no such file"),
        (["4x64"], "a shape is MxNxK"),
        (["--time-budget", "soon"], "not a length of time"),
        (["--exhaustive", "--trials", 3], "takes no --trials"),
        (["--out", "a:b"], "colon"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(args, words):
    assert words in cli("tune", *args, code=2).stderr
    assert not list(Path().iterdir())
