"""`export --upstream`."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

import standins
from standins.scripted import ScriptedRunner
from support import ASM, GEMM_TABLE, cli, contents, python, recording, rows
from tuner.aiter.tree import AiterTree
from tuner.core.merge import shipped_table
from tuner.ops.gemm.a4w4.table import A4W4_TABLE


def tune(monkeypatch, tree, *shapes, fastest, **options):
    """The kernel `fastest` wins by far, except at N = 1024, where the default is as fast."""

    def script(shape, candidate):
        is_fast = candidate.values().get("kernelName") == fastest or (shape.n == 1024 and not candidate.params)
        return 1.0 if is_fast else 9.0

    runner = ScriptedRunner(script, tree=tree, **options)
    monkeypatch.setattr("tuner.cli.tune.open_runner", lambda *args, **options: nullcontext(runner))
    monkeypatch.setattr("tuner.tuning.scope.too_large", lambda shape, device: None)
    cli("tune", *shapes, code=int(bool(options)))


@pytest.fixture
def tree():
    return shutil.copytree(standins.AITER_TREE, Path("tree").resolve())


def test_only_rows_that_beat_aiters_go_in_each_where_its_key_lives(monkeypatch, tree):
    stock = tree / "aiter/configs" / GEMM_TABLE
    before = stock.read_text().splitlines()
    tune(monkeypatch, tree, "64x4096x1024", "16x512x1024", "16x1024x1024", fastest=ASM("32x128"))
    said = cli("export", "out", "--upstream", tree, "--name", "mine").stderr
    changed = [(old, new) for old, new in zip(before, stock.read_text().splitlines(), strict=True) if old != new]
    assert [("64x128" in old, "32x128" in new) for old, new in changed] == [(True, True)]
    assert [row["N"] for row in rows(tree / f"aiter/configs/model_configs/mine_{GEMM_TABLE}")] == ["512"]
    assert "16x1024x1024" in said and "not clearly faster" in said

    after = contents(tree)
    assert "runs this kernel already" in cli("export", "out", "--upstream", tree, "--name", "again").stderr
    assert contents(tree) == after


def test_a_row_that_is_not_verified_or_met_another_rival_stays_out(monkeypatch, tree):
    doubt = {"on_verify": lambda key: {"doubt": "no profiler"} if key.shape.n == 512 else {}}
    tune(monkeypatch, tree, "64x4096x1024", "16x512x1024", fastest=ASM("32x128"), **doubt)
    stock = tree / "aiter/configs" / GEMM_TABLE
    stock.write_text(stock.read_text().replace(ASM("64x128"), ASM("256x256")))
    before = contents(tree)
    said = cli("export", "out", "--upstream", tree, "--name", "mine").stderr
    assert "16x512x1024" not in said and "timed against another kernel" in said and contents(tree) == before


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--name", "../x"], "cannot begin a file's name"), ([], "needs --name"), (["--name", "x"], "live run")],
)
def test_a_bad_export_is_refused(tree, flags, words):
    cli("tune", "--replay", recording("r.csv", [(16, 512)]), "--trials", 4)
    assert words in cli("export", "out", "--upstream", tree, *flags, code=2).stderr


def test_aiters_own_merge_loads_the_result_without_a_collision(monkeypatch, real):
    source, env = real
    tree = Path("tree").resolve()
    shutil.copytree(source, tree, symlinks=True)
    fastest = ASM("32x128")
    shipped = shipped_table(A4W4_TABLE, AiterTree(tree)).rows
    owned = next(
        row.key.shape
        for row in shipped
        if "_ZN" in row.cells["kernelName"] and row.cells["kernelName"] != fastest and row.key.shape.n != 1024
    )
    tune(monkeypatch, tree, owned, "16x528x1024", fastest=fastest)
    cli("export", "out", "--upstream", tree, "--name", "mine")
    before = contents(tree / "aiter/configs")
    script = f"""
        from aiter.ops.gemm_op_a4w4 import get_GEMM_config
        print(json.dumps([get_GEMM_config(*sizes)["kernelName"] for sizes in ({owned.sizes}, (16, 528, 1024))]))
    """
    assert python(script, {**env, "PYTHONPATH": env["PYTHONPATH"].replace(str(source), str(tree))}) == [fastest] * 2
    assert {
        path: text for path, text in contents(tree / "aiter/configs").items() if path.suffix == ".csv"
    }.items() <= before.items()
