"""The engines' own Triton MoE, on a stand-in for vLLM. tests/engines has the real kernels and loaders."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import standins
from support import cli, python, rows, run, write
from tuner.core.machine import MI355X, Device, Machine
from tuner.ops.engine_files import VLLM, file_with, steps_of
from tuner.ops.engine_moe.family import SglangMoe, VllmMoe
from tuner.ops.engine_moe.shape import SglangShape, VllmShape
from tuner.search.spaces import load_spaces
from tuner.workload.answers import read_answer
from tuner.workload.observation import Observation, SeenCall, SeenStep, write_observation

TREE = standins.HERE / "vllm_tree"
SERVE = (sys.executable, "-m", "vllm.entrypoints.cli.main", "serve")
NAME = "E=4,N=64,device_name=standin.json"
SPACE = ["[parameters]", "BLOCK_SIZE_M = 64", "BLOCK_SIZE_N = [64, 256]", "BLOCK_SIZE_K = 64", "GROUP_SIZE_M = 1"]
ONLY_4_AND_21 = {"64:4": [8, 64], "64:21": [8, 64]}


def shell(tree=TREE, **variables):
    """Without the stand-in for rocminfo, since the rows are the CPU's."""
    return {
        **standins.environment("", tree, PATH=os.environ["PATH"]),
        "AITER_TUNER_PYTHON": sys.executable,
        **variables,
    }


def tune(out, *sizes, env=None, code=0):
    space = write(Path(out).with_name("vllm_triton_moe.toml"), *SPACE, "num_stages = 2")
    return run(
        "tune", *(f"vllm_moe:{each}" for each in sizes), "--space", space, "--out", out, env=env or shell(), code=code
    )


@pytest.fixture(scope="module")
def _tuned(tmp_path_factory):
    out = tmp_path_factory.mktemp("engine") / "out"
    return out, tune(out, "4x256x64x4x2", "8x256x64x4x2", "21x256x64x4x2").stdout


@pytest.fixture
def said(_tuned):
    shutil.copytree(_tuned[0], "out")
    return _tuned[1]


def changes(*words, env=None):
    """What the server chooses otherwise under `run`, and the line that says so."""
    done = run("run", "out", "--", *SERVE, *words, env=env or shell())
    return changed(done.stdout, env), done.stderr


def changed(printed, env):
    before = json.loads(subprocess.run(SERVE, env=env or shell(), capture_output=True, check=True).stdout)
    return {call: chosen for call, chosen in json.loads(printed).items() if chosen != before[call]}


def sourced(env, *words):
    command = ["sh", "-c", '. out/env.sh && . out/env.sh && "$@"', "sh", *SERVE, *words]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_only_the_sizes_that_were_measured_faster_change(said):
    assert "With the engine's files: 1.59x in geometric mean, clearly faster on 2 of 3 shapes" in said
    assert {(t["BLOCK_SIZE_N"], t["status"]) for t in rows("out/trials.csv")} == {
        ("", "ok"),
        ("64", "ok"),
        ("256", "wrong"),
    }
    found, line = changes()
    assert found == ONLY_4_AND_21 and "2 rows apply" in line
    assert "2 rows: 0 errors, 0 warnings" in run("check", "out", env=shell()).stdout
    assert "warning: the row is left out of deploy/: its engine is not installed" in cli("check", "out").stdout
    cli("report", "out")


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--enable-lora", "with LoRA"),
        ("--hidden=512", "not tuned for a layer of hidden size 512"),
        ("--top=3", "that chooses 3 experts"),
        ("--own-kernel", "batched_moe would read them"),
    ],
)
def test_a_server_that_is_not_the_tuned_one_gets_no_file_however_it_is_started(said, flag, cause):
    script = write("serve.sh", "#!/bin/sh", shlex.join([*SERVE, flag]))
    script.chmod(0o700)
    for done in (run("run", "out", "--", "./serve.sh", env=shell()), sourced(shell(), flag)):
        assert not changed(done.stdout, None) and done.stderr.count(cause) == 1


def test_an_engine_in_which_lora_cannot_be_seen_gets_no_file():
    other = shutil.copytree(TREE, Path("other").absolute())
    write(other / VLLM.lora[0], "from builtins import object as Renamed")
    write(
        other / "vllm/entrypoints/cli/main.py",
        (TREE / "vllm/entrypoints/cli/main.py").read_text().replace("import Worker", "import Renamed as Worker"),
    )
    tune("out", "4x256x64x4x2", env=shell(other))
    found, line = changes(env=shell(other))
    assert not found and "unknown what this engine reads them for" in line
    (other / VLLM.lora[0]).unlink()
    assert "could not be told from others" in run("run", "out", "--", "true", env=shell(other)).stderr


def test_a_gain_of_two_percent_counts_and_one_of_a_half_does_not():
    tune("out", "9x256x64x4x2", "10x256x64x4x2")
    assert [row["tokens"] for row in rows("out/vllm_moe_tuned.csv")] == ["9"]


def test_env_sh_gives_the_files_while_the_engine_is_the_same(said):
    done = sourced(shell())
    assert changed(done.stdout, None) == ONLY_4_AND_21 and not done.stderr
    twice = ["sh", "-c", '. out/env.sh && . out/env.sh && printf %s "$PYTHONPATH"']
    assert (
        subprocess.check_output(twice, env=shell(), text=True)
        == f"{Path('out/deploy/site').resolve()}:{shell()['PYTHONPATH']}"
    )

    newer = shutil.copytree(TREE, Path("newer").absolute())
    write(newer / VLLM.home / NAME, '{"1": {"BLOCK_SIZE_M": 16, "num_warps": 2}}')
    assert "vllm is not the one" in sourced(shell(newer)).stderr
    assert "names other files" in sourced(shell(VLLM_TUNED_CONFIG_FOLDER=str(newer / VLLM.home))).stderr
    found, line = changes(env=shell(newer))
    assert not found and "stale" in line


def test_the_users_folder_is_the_incumbent_and_none_of_it_is_hidden():
    fast, slow = ({"BLOCK_SIZE_M": 128, "BLOCK_SIZE_N": 64, "num_warps": warps} for warps in (8, 2))
    write(NAME, json.dumps({1: fast, 10: slow, 100: {**slow, "BLOCK_SIZE_M": 256}}))
    write(NAME.replace("64", "96"), json.dumps({1: slow}))
    env = shell(VLLM_TUNED_CONFIG_FOLDER=".")  # which holds our directory too
    tune("out", "4x256x64x4x2", "21x256x64x4x2", env=env)
    assert changes(env=env)[0] == {"64:21": [8, 64]}
    assert changed(sourced(env).stdout, env) == {"64:21": [8, 64]}
    assert "stale" in changes()[1]

    deploy = Path("out/deploy").absolute()  # as after sourcing env.sh
    inside = {**env, VLLM.variable: f"{deploy}/vllm", "PYTHONPATH": f"{deploy}/site:{env['PYTHONPATH']}"}
    tune("out", "21x256x64x4x2", env=inside)
    assert [row["tokens"] for row in rows("out/vllm_moe_tuned.csv")] == ["21"]
    assert changed(run("run", "out", "--", *SERVE, "--enable-lora", env=inside).stdout, env) == {}
    assert changed(sourced(env, "--hidden=512").stdout, env) == {}


def test_a_file_that_two_layers_would_read_is_withheld(said):
    assert "would read the same file for vllm_moe:256x64x4x2" in tune("out", "4x512x64x4x2", code=1).stdout
    assert not changes()[0]


def test_a_row_that_the_user_has_changed_is_left_out(said):
    table = Path("out/vllm_moe_tuned.csv")
    table.write_text(table.read_text().replace("num_warps=8", "num_warps=2", 1))
    found, line = changes()
    assert found == {"64:21": [8, 64]} and "no run has timed it" in line


def test_export_writes_into_the_engines_source_unless_that_has_a_file_which_was_not_raced(said):
    source = shutil.copytree(TREE, Path("source").absolute())
    for _ in range(2):
        assert NAME in run("export", "out", "--upstream", source, env=shell()).stdout
    assert changed(subprocess.run(SERVE, env=shell(source), capture_output=True).stdout, None) == ONLY_4_AND_21
    write(source / VLLM.home / NAME, "{}")
    assert "was not raced" in run("export", "out", "--upstream", source, env=shell(), code=2).stderr


def test_on_amd_beside_aiter_its_rows_go_through_the_step_check_and_aiter_gets_none():
    env = standins.environment("gfx950", f"{standins.AITER_TREE}{os.pathsep}{TREE}")
    calls = {m: [SeenCall("experts", 3, "table", key=VllmShape(m, 256, 64, 4, 2).stored_cells())] for m in (4, 8)}
    steps = [SeenStep(m, True, [*own, SeenCall("head", 1, "other", "torch.mm")]) for m, own in calls.items()]
    write_observation(Path(), Observation("model", "", "vllm", "TP1", {}, "gfx950", 256, [], steps))
    space = write(
        "vllm_triton_moe.toml", "[gfx950]", *SPACE[1:], "num_warps = [4, 8]", "num_stages = 2", "waves_per_eu = 2"
    )
    found = json.loads(run("tune", "workload.json", "--space", space, "--json", env=env).stdout)
    assert [(step["batch"], round(step["saved_ms"], 2)) for step in found["model"]["steps"]] == [(4, 0.15), (8, 0)]
    assert "waves_per_eu=2" in rows("out/vllm_moe_tuned.csv")[0]["configuration"]
    assert changes(env=env)[0] == {"64:4": [8, 64]} and "AITER_CONFIG" not in Path("out/env.sh").read_text()
    run("verify", "out", env=env)
    cli("report", "out")
    assert "<li>for head, in steps of 4 to 8 tokens, it runs torch.mm" in Path("out/report.html").read_text()


def test_a_launch_that_raises_leaves_the_loaders_choice_as_it_was():
    source = """
        from contextlib import suppress
        from tuner.ops.engine_moe.engines import engine
        from tuner.ops.engine_moe.shape import VllmShape
        shape, vllm = VllmShape(4, 256, 64, 4, 2), engine("vllm")
        with suppress(AttributeError):
            vllm.run(shape, ({"num_warps": 16},), "", *[None] * 5)
        print(json.dumps(vllm.chosen(shape)))
    """
    assert python(source, shell())[0]["num_warps"] == 4


def test_without_the_engine_its_shapes_are_refused():
    done = run("tune", "vllm_moe:4x256x64x4x2", env=os.environ, code=2)
    assert "needs vLLM in the Python" in done.stdout + done.stderr


@given(st.sets(st.integers(2, 128) | st.sampled_from([5000, 131_073])), st.sets(st.integers(1, 140)))
def test_the_nearest_entry_of_a_file_is_ours_at_the_tuned_sizes_and_what_it_was_at_all_others(edges, tuned):
    def before(batch):
        return {"step": sum(edge <= batch for edge in edges)}

    file = json.loads(file_with(steps_of(before), {batch: {"ours": batch} for batch in tuned}))
    for batch in (*range(1, 150), 2600, 4999, 5000, 131_072, 131_073, 10**7):
        nearest = file[min(file, key=lambda key: abs(int(key) - batch))]
        assert nearest == ({"ours": batch} if batch in tuned else before(batch))


def test_shipped_files_are_history(monkeypatch):
    monkeypatch.syspath_prepend(TREE)
    ((key, winner),) = VllmMoe(Machine(MI355X)).history()
    assert (key.gfx, key.cu_num, key.shape.quant, key.shape.group, key.shape.experts) == (
        "gfx942",
        304,
        "fp8_block",
        64,
        8,
    )
    assert winner.values()["BLOCK_SIZE_N"] == 32


@pytest.mark.parametrize(("kind", "shape"), [(VllmMoe, VllmShape), (SglangMoe, SglangShape)])
@pytest.mark.parametrize("device", [MI355X, Device("sm90", 132)], ids=str)
def test_only_amd_has_its_options_and_no_tile_spans_two_scales(kind, shape, device):
    family = kind(Machine(device))
    listed = family.candidates(
        shape(16, 4096, 192, 128, 8, "fp8_block", 32), load_spaces({kind.name: family})[kind.name]
    )
    configs = [config for candidate in listed for config in family.configs(candidate)]
    assert {config["BLOCK_SIZE_K"] for config in configs} == {32}
    assert {"waves_per_eu" in config for config in configs} == {device.is_amd}


def seen(layer, hidden=4096, **more):
    def launch(n, k):
        weights = {"size": [128, n, k], "dtype": "torch.bfloat16"}
        return {
            "N": n,
            "K": k,
            "stride_bn": k + 128,
            "top_k": 8,
            **dict.fromkeys(("a_ptr", "b_ptr", "c_ptr"), weights),
            **more,
        }

    call = {"layer": layer, "count": 2, "experts": "vllm", "file": "one", "tokens": 4, "ep": 2, "objection": ""}
    return {**call, "launches": [launch(384, hidden), launch(hidden, 192)]}


@pytest.mark.parametrize(
    ("calls", "facts", "path"),
    [
        ([seen("a"), seen("b")], {}, "the table of vllm_moe:4096x192x128x8:ep=2:pad1=128:pad2=128"),
        ([seen("a"), seen("draft", hidden=2048)], {}, "another layer reads its file"),
        ([seen("a")], {"other_reader": "one"}, "another layer reads its file"),
        ([seen("a")], {"has_lora": True}, "LoRA's kernels too"),
        ([seen("a", b_bias_ptr={"size": [1]})], {}, "it has a bias"),
        ([seen("a", use_int8_w8a8=True, use_fp8_w8a8=False, use_int4_w4a16=True)], {}, "its number format"),
    ],
)
def test_an_observed_layer_is_tuned_only_where_its_file_configures_nothing_else(calls, facts, path):
    known = {"engine": "vllm", "version": "1", "engine_root": "", "aiter_root": str(standins.AITER_TREE), **facts}
    (step,) = read_answer([known, {"tokens": 4, "is_decode": True, "calls": calls}]).observation.steps
    assert [call.described().endswith(path) for call in step.calls] == [True] * len(calls)
