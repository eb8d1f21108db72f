"""A server with our tables loses no row, gets no unproven one, and has no slower step."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pandas
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import standins
from standins.scripted import tile_of, times
from support import (
    ASM,
    GEMM_HEADER,
    GEMM_TABLE,
    ROOT,
    cli,
    cli_json,
    gemm_row,
    recording,
    rows,
    run,
    source,
    tree_with,
    write,
)
from test_native_gemm import overlaid
from tuner.core.outcomes import Failed, Fault
from tuner.ops.registry import families_on, family_types
from tuner.support import files
from tuner.support.errors import SetupError

SHAPE, VARIABLE = "16x512x1024", "AITER_CONFIG_GEMM_A4W4"
BEST = times(t32x128=5.0)


def row(m, tile, n=512):
    return gemm_row(m, n, 1024, ASM(tile))


def tiles(path=f"out/deploy/{GEMM_TABLE}", n=512):
    """By M, the tile of each row of one layer."""
    found = rows(path) if Path(path).exists() else []
    return {int(r["M"]): r["kernelName"].rpartition("_")[2].rstrip("E") for r in found if r["N"] == str(n)}


def killed(key):
    raise SetupError("the verifier was killed")


def interrupted(key):
    raise KeyboardInterrupt


FAILING = {"wrong": lambda key: {"fault": "wrong"}, "doubted": lambda key: {"doubt": "blind"}, "killed": killed}


@pytest.mark.parametrize("on_verify", [*FAILING.values(), interrupted], ids=[*FAILING, "interrupted"])
@pytest.mark.parametrize("out", ["out", "out.csv"])
def test_a_row_whose_proof_fails_or_is_cut_off_reaches_nothing_and_is_resumed(use, on_verify, out):
    tree, directory = tree_with(row(16, "64x128")), Path(out.replace(".csv", ".tuning"))
    table = out if out.endswith(".csv") else f"out/{GEMM_TABLE}"
    use(BEST, on_verify, tree)
    assert "source" not in cli("tune", SHAPE, "-o", out, code=130 if on_verify is interrupted else 1).stdout
    assert tiles(table) == {} and tiles(directory / "deploy" / GEMM_TABLE) == {16: "64x128"}
    assert rows(directory / "trials.csv")

    runner = use(BEST, tree=tree)
    assert cli_json("tune", SHAPE, "-o", out)["shapes"][0]["status"] == "done" and not runner.tried
    assert tiles(table) == tiles(directory / "deploy" / GEMM_TABLE) == {16: "32x128"}


def test_an_earlier_proven_row_outlasts_a_rival_that_fails_and_goes_when_it_fails_itself(use):
    use(BEST)
    cli("tune", SHAPE)
    use(times(t64x128=2.0, t32x128=5.0), FAILING["wrong"])
    cli("tune", SHAPE, "--seed", 1, code=1)
    assert tiles() == {16: "32x128"}
    use(BEST, killed)
    cli("tune", SHAPE, code=1)
    assert tiles() == {16: "32x128"}
    use(BEST, FAILING["wrong"])
    cli("tune", SHAPE, code=1)
    assert tiles() == tiles(f"out/{GEMM_TABLE}") == {}


def test_a_users_row_stays_in_their_table_when_its_rival_fails(use):
    table = write("t.csv", GEMM_HEADER, row(16, "64x128"))
    before = table.read_text()
    use(BEST, FAILING["wrong"])
    cli("tune", SHAPE, "-o", table, "--all", code=1)
    assert table.read_text() == before and tiles(f"t.tuning/deploy/{GEMM_TABLE}") == {16: "64x128"}


def test_a_row_that_an_earlier_release_left_unproven_is_not_deployed(use):
    use(BEST)
    cli("tune", SHAPE)
    manifest = json.loads(Path("out/manifest.json").read_text())
    manifest["shapes"][0] |= {"complete": False, "unverified": "wrong: relative error 1"}
    write("out/manifest.json", json.dumps(manifest))
    for command in ("check", "deploy"):
        assert "left out of deploy/: wrong" in cli(command, "out", "--aiter", standins.AITER_TREE, code=1).output
    assert tiles() == {} and tiles(f"out/{GEMM_TABLE}") == {16: "32x128"}


def test_verify_takes_back_a_row_that_fails(use):
    use(lambda shape, c: 5.0 if c.values().get("splitK") == 2 else 9.0)  # which the stand-in's kernels get wrong
    cli("tune", "16x512x4096")
    assert tiles()
    assert (
        "no longer deployed"
        in run("verify", "out", env=standins.environment("gfx950", standins.AITER_TREE), code=1).stderr
    )
    assert tiles() == {} and tiles(f"out/{GEMM_TABLE}")
    cli("check", "out", "--aiter", standins.AITER_TREE, code=1)


def test_the_users_rows_stay_and_are_the_baseline(use, monkeypatch):
    tree = tree_with(row(128, "64x128"))
    mine = str(write("mine.csv", GEMM_HEADER, row(16, "256x256"), row(64, "256x256")))
    monkeypatch.setenv(VARIABLE, mine)
    use(times(t32x128=5.0, t256x256=10.0), tree=tree)
    gain = cli_json("tune", SHAPE)["shapes"][0]["gain"]
    assert (gain["source"], gain["speedup"][0]) == (f"a row of {VARIABLE}", 2)

    status, found, _ = source("out/env.sh", tree)  # their variable hides aiter's rows, and so does ours
    assert status == 0 and tiles(found[VARIABLE]) == {16: "32x128", 64: "256x256"}
    assert source("out/env.sh", tree, **found)[:2] == (0, found)
    monkeypatch.delenv(VARIABLE)
    assert tiles(source("out/env.sh", tree)[1][VARIABLE]) == {16: "32x128", 64: "256x256", 128: "64x128"}
    cli("deploy", "out", "--aiter", tree)
    assert 64 in tiles()
    write(mine, GEMM_HEADER, row(256, "256x256"))
    assert source("out/env.sh", tree, **{VARIABLE: mine})[:2] == (1, {VARIABLE: mine})


def test_env_sh_changes_nothing_where_a_variable_names_other_tables(use, monkeypatch):
    use(BEST)
    cli("tune", SHAPE, "32x512x1024")
    mine = str(write("mine.csv", GEMM_HEADER, row(32, "256x256"), row(64, "256x256")))
    status, found, said = source("out/env.sh", standins.AITER_TREE, **{VARIABLE: mine})
    assert (status, found) == (1, {VARIABLE: mine}) and "run: aiter-tuner deploy" in said

    monkeypatch.setenv(VARIABLE, mine)
    assert "never raced against a row of" in cli("deploy", "out", "--aiter", standins.AITER_TREE, code=1).stderr
    assert tiles(source("out/env.sh", standins.AITER_TREE)[1][VARIABLE]) == {16: "32x128", 32: "256x256", 64: "256x256"}


def test_activate_keeps_the_users_rows(use, monkeypatch):
    from tuner import runtime

    use(BEST)
    cli("tune", SHAPE)
    monkeypatch.syspath_prepend(standins.AITER_TREE)
    monkeypatch.setenv(VARIABLE, str(write("mine.csv", GEMM_HEADER, row(64, "256x256"))))
    for _ in range(2):
        runtime.activate("out")
        assert tiles(os.environ[VARIABLE]) == {16: "32x128", 64: "256x256"}


def test_without_an_aiter_amd_tables_get_no_overlay():
    said = cli("tune", "--replay", write("p.csv", GEMM_HEADER, row(16, "32x128"))).stdout
    assert "there is no env.sh" in said and tiles(f"out/{GEMM_TABLE}")
    assert "would hide them all" in cli("deploy", "out", code=1).stderr
    assert not Path("out/env.sh").exists() and not Path("out/deploy").exists()
    cli("deploy", "out", "--aiter", standins.AITER_TREE)
    assert tiles() == {16: "32x128"}


def test_after_an_upgrade_no_newer_row_is_hidden(use):
    tree = tree_with(row(32, "64x128"))
    use(BEST, tree=tree)
    cli("tune", SHAPE, "32x512x1024", "48x512x1024")
    assert source("out/env.sh", tree)[0] == 0
    tree_with(row(16, "256x256"), row(32, "64x128"), row(64, "256x256"))
    status, found, said = source("out/env.sh", tree)
    assert (status, found) == (1, {}) and "aiter is not the one" in said
    assert source("out/env.sh", standins.AITER_TREE)[0] == 1

    assert cli("deploy", "out", "--aiter", tree, code=1).stderr.count("never raced against aiter's own row") == 2
    assert tiles() == {16: "256x256", 32: "32x128", 64: "256x256"}
    job = write("job.toml", f'sources = "{SHAPE}"', 'out = "out"')
    assert "never raced" in cli_json("regen", job, "--check", code=1)["stale"][SHAPE]
    cli("regen", job)
    assert tiles()[16] == "32x128"


@pytest.mark.parametrize("shell", ["bash", "sh"])
def test_a_copied_directory_exports_its_own_tables(use, shell):
    use(BEST)
    cli("tune", SHAPE)
    moved = shutil.copytree("out", Path("moved").resolve())
    found = source(moved / "env.sh", standins.AITER_TREE, shell=shell)
    assert found[:2] == (0, {VARIABLE: str(moved / "deploy" / GEMM_TABLE)})


@pytest.mark.parametrize("fault", [Fault.TIMED_OUT, Fault.OUT_OF_RESOURCES, Fault.UNSUPPORTED])
def test_a_row_that_cannot_be_timed_stays(use, fault):
    use(times(t32x128=5.0, t64x128=Failed(fault)), tree=tree_with(row(16, "64x128")))
    assert "could not be timed, so it stays" in cli("tune", SHAPE, code=1).stdout
    assert tiles() == {16: "64x128"}


@pytest.mark.parametrize(("us", "expected"), [(2.0, "new_7x7"), (9.0, "32x128")])
def test_a_row_that_we_do_not_understand_is_timed_through_the_public_op(use, us, expected):
    use(times(t32x128=5.0, t7x7=us), tree=tree_with(gemm_row(16, 512, 1024, "opus_a4w4_new_7x7")))
    assert cli_json("tune", SHAPE)["shapes"][0]["gain"]["before_us"] == us
    assert expected.endswith(tiles()[16])
    cli("regen", write("job.toml", f'sources = "{SHAPE}"', 'out = "out"'), "--check")


def test_no_row_is_written_that_is_slower_than_the_default(use):
    use(times(default=10.0, others=10.2))
    cli("tune", SHAPE)
    assert tiles() == {}


def test_times_are_not_reused_on_a_gpu_with_the_same_name_and_other_cus(use):
    use(BEST)
    cli("tune", SHAPE)
    runner = use(times(t64x128=5.0), cu_num=32)
    assert "64x128" in cli_json("tune", SHAPE)["shapes"][0]["winner"] and runner.tried
    runner = use(BEST)
    assert "32x128" in cli_json("tune", SHAPE)["shapes"][0]["winner"] and not runner.tried


def test_a_study_without_its_device_goes_by_the_directorys_results(use):
    use(BEST)
    cli("tune", SHAPE)
    journal = Path("out/state/journal.log")
    write(journal, *(line for line in journal.read_text().splitlines() if '"device"' not in line))
    stored = shutil.copytree("out", "stored")
    for out, cu_num in (("out", 256), (stored, 32)):
        runner = use(BEST, cu_num=cu_num)
        cli("tune", SHAPE, "-o", out)
        assert bool(runner.tried) == (cu_num == 32)


def model():
    config = {"hidden_size": 1024, "num_attention_heads": 8, "intermediate_size": 2048, "num_hidden_layers": 4}
    return write("m/config.json", json.dumps(config)), "--engine=atom", "--quant=mxfp4", "--max-tokens=64", "--op=a4w4"


def test_a_row_that_slows_its_step_is_withdrawn_and_the_others_stay(use):
    def on_step(served):
        return 1e4 * any(shape.sizes == (64, 4096, 1024) and tile_of(c) == "32x128" for shape, c in served.items())

    use(BEST, on_step=on_step, tree=tree_with())
    found = cli_json("tune", *model())
    assert [shape["shape"] for shape in found["shapes"] if shape["status"] != "done"] == ["64x4096x1024"]
    assert 64 not in tiles(f"out/{GEMM_TABLE}", 4096) and tiles(n=4096)[32] == tiles(n=3072)[64] == "32x128"
    assert {step["result"] for step in found["model"]["steps"]} == {"faster"} and found["model"]["is_measured"]
    assert {1, 4, 16, 32, 64} <= {step["batch"] for step in found["model"]["steps"]}
    assert "64x4096x1024: withdrawn: with it, the step at batch size 64 took" in cli("tune", *model()).stdout


def test_regen_withdraws_an_earlier_runs_row_too(use):
    use(BEST, tree=tree_with())
    cli("tune", "16x4096x1024")
    use(
        BEST,
        on_step=lambda served: 1e4 * any(s.n == 4096 and c.params != () for s, c in served.items()),
        tree=Path("tree").resolve(),
    )
    keys = 'engine = "atom"', 'quant = "mxfp4"', "max_tokens = 16", 'op = "a4w4"'
    job = write("job.toml", f'sources = "{model()[0]}"', 'out = "out"', *keys)
    cli("regen", job)
    assert tiles(n=4096) == {} and tiles(n=3072)
    cli("regen", job, "--check")


def test_rows_whose_step_cannot_be_timed_do_not_ship(use, monkeypatch):
    runner = use(BEST, tree=tree_with())
    monkeypatch.setattr(runner, "time_step", lambda *_: Failed(Fault.CRASHED), raising=False)
    assert "could not be timed" in cli("tune", *model(), code=1).stdout
    assert rows(f"out/{GEMM_TABLE}") == []


def full_disk_at(monkeypatch, name):
    drafted = files._drafted

    def failing(path, *args):
        if path.name == name:
            raise OSError(28, "No space left on device")
        return drafted(path, *args)

    monkeypatch.setattr(files, "_drafted", failing)


@pytest.mark.parametrize("name", ["dispatch.csv", "manifest.json", "env.sh"])
def test_a_run_that_is_cut_off_between_its_files_is_completed_by_the_next(use, name):
    use(BEST)
    with pytest.MonkeyPatch.context() as patch:
        full_disk_at(patch, name)
        cli("tune", SHAPE, "-o", "t.csv", code=2)
    cli("deploy", "t.tuning", "--aiter", standins.AITER_TREE, code=int(name != "env.sh"))
    Path("t.tuning/env.sh").unlink()
    cli("tune", SHAPE, "-o", "t.csv")
    assert Path("t.tuning/env.sh").exists() and tiles(f"t.tuning/deploy/{GEMM_TABLE}") == {16: "32x128"}
    assert "have a row" in cli("tune", SHAPE, "-o", "t.csv").stderr


@pytest.mark.parametrize("name", ["dispatch.csv", "manifest.json"])
def test_so_is_a_replay(name):
    job = write("job.toml", f'replay = "{recording("r.csv", [(16, 512)])}"', 'out = "out"', "trials = 4")
    with pytest.MonkeyPatch.context() as patch:
        full_disk_at(patch, name)
        cli("regen", job, code=2)
    cli("regen", job, "--check", code=1)
    cli("regen", job)
    assert cli_json("regen", job, "--check")["fresh"] == 1 and Path("out/env.sh").exists()


def test_a_replay_of_a_recording_that_varies_only_some_parameters_deploys():
    cli("tune", "16x2880x512", "--replay", ROOT / "benchmarks/recordings/h200_gemm.csv", "--trials", 4)
    cli("deploy", "out")
    cli("deploy", shutil.copytree(ROOT / "tests/samples/format1/out", "old"))


def test_a_recording_that_pandas_has_saved_gives_the_same_table():
    frame = pandas.read_csv(recording("r.csv", [(16, 512)]))
    frame.astype({"BLOCK_M": float, "SPLIT_K": float}).to_csv("saved.csv", index=False)
    for name in ("r", "saved"):
        cli("tune", "--replay", f"{name}.csv", "--exhaustive", "-o", name)
    assert rows(f"r/{GEMM_TABLE}") == rows(f"saved/{GEMM_TABLE}")


TILES, BATCHES = ("32x128", "64x128", "256x256"), (16, 32, 48, 64)
TABLES = st.dictionaries(st.sampled_from(BATCHES), st.sampled_from(TILES), max_size=3)
ENDS = st.sampled_from(["proven", "proven", *FAILING, "dispatch.csv", "manifest.json"])
EVENTS = st.one_of(
    st.tuples(st.just("tune"), st.sampled_from(BATCHES), st.sampled_from(TILES), ENDS),
    st.tuples(st.sampled_from(["upgrade", "users"]), TABLES),
)


@settings(max_examples=12, phases=[Phase.generate], suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(EVENTS, min_size=3, max_size=7))
def test_whatever_happens_the_overlay_loses_no_row_and_gains_no_unproven_one(use, tmp_path_factory, events):
    os.chdir(tmp_path_factory.mktemp("history"))
    os.environ.pop(VARIABLE, None)
    tree, stock, users = tree_with(), {}, None
    proven = set()  # the batch, the tile, and the tile that the server had for it then

    def had(m):
        table = stock if users is None else users
        return table.get(m) or (table.get(64) if m == 48 else None)

    for seed, (kind, *details) in enumerate(events):
        if kind == "upgrade":
            stock = details[0]
            tree_with(*(row(*pair) for pair in stock.items()))
        elif kind == "users":
            users = details[0]
            os.environ[VARIABLE] = str(write("mine.csv", GEMM_HEADER, *(row(*pair) for pair in users.items())))
        else:
            m, fastest, end = details
            use(times(**{f"t{fastest}": 5.0}), FAILING.get(end, lambda key: {}), tree)
            with pytest.MonkeyPatch.context() as patch:
                full_disk_at(patch, end)
                with suppress(AssertionError):  # its exit status is for the tests above
                    cli("tune", f"{m}x512x1024", "--seed", seed)
            if end not in FAILING:
                proven |= {(m, fastest, had(m)), (m, fastest, stock.get(m) or stock.get(64 if m == 48 else 0))}
        if not Path("out", GEMM_TABLE).exists():
            continue
        with suppress(AssertionError):
            cli("deploy", "out", "--aiter", tree)
        status, found, said = source("out/env.sh", tree)
        assert status == 0, said
        overlay = tiles(found[VARIABLE])
        assert overlay.keys() >= (stock if users is None else users).keys()
        for m, tile in overlay.items():
            raced = {rival for batch, winner, rival in proven if (batch, winner) == (m, tile)}
            assert tile == had(m) or (raced and had(m) in {*raced, None}), (m, tile, had(m))


@pytest.mark.parametrize(("held", "code"), [("a8w8_blockscale_other", 1), ("a8w8_blockscale_ours", 0)])
def test_without_our_module_a_row_is_deployed_only_while_the_installed_one_holds_its_kernel(use, held, code):
    tree = overlaid(Path.cwd())
    runner = use(lambda shape, c: 5.0 if "32x64" in str(c) else 9.0, tree=tree)
    runner.families = families_on(runner.machine, [f for f in family_types() if f.name == "aiter_a8w8_blockscale_ck"])
    cli("tune", "a8w8_blockscale:16x128x256")
    shutil.rmtree("out/modules")
    (ours,) = rows("out/a8w8_blockscale_tuned_gemm.csv")
    module = tree / "aiter/jit/module_gemm_a8w8_blockscale.so"
    module.write_bytes(b"\0%s\0" % held.replace("a8w8_blockscale_ours", ours["kernelName"]).encode())
    said = cli("deploy", "out", "--aiter", tree, code=code).stderr
    is_deployed = any(row["N"] == "128" for row in rows("out/deploy/a8w8_blockscale_tuned_gemm.csv"))
    assert ("lacks its kernel" in said, is_deployed) == (bool(code), not code)
