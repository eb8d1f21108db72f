"""Launch commands as a source, with a scripted engine. The real ones are in tests/engines."""

import json
import sys
from pathlib import Path

import psutil
import pytest

import standins
from standins import AITER_TREE
from standins.scripted_engine import VARIABLE, command, times_asked
from support import GEMM_HEADER, GEMM_TABLE, ROOT, cli, gemm_row, rows, run, write
from tuner.aiter.tree import AiterTree
from tuner.ops.moe.observed import from_lookup
from tuner.support.errors import InputError
from tuner.workload.launch import EngineCall, Launch
from tuner.workload.observation import read_observation, write_observation

SHAPES = ["16x512x1024", "64x512x1024", "16x768x1024", "64x768x1024"]
WORKLOAD = ROOT / "tests/samples/format1/workload.json"


def shapes(*words, flags=(), code=0):
    return cli("shapes", "--aiter", AITER_TREE, *flags, "--", *words, code=code)


def tune(*words, code=0):
    env = standins.environment("gfx950", AITER_TREE)
    flags = ("--aiter", AITER_TREE, "--family", "aiter_asm", "--trials", 2, "--json")
    return json.loads(run("tune", *flags, "--", *words, env=env, code=code).stdout)


def program(name, *lines):
    path = write(name, *lines).absolute()
    path.chmod(0o700)
    return path


@pytest.mark.parametrize(
    "words",
    [
        ["A=1", "B=x y", "bin/vllm", "serve", "m", "-tp", "8"],
        ["env", "A=1", "B=x y", "bin/python3.12", "-u", "-m", "vllm.entrypoints.cli.main", "serve", "m", "-tp", "8"],
        ["A=1 B='x y' bin/vllm serve m \\\n  -tp 8"],
    ],
)
def test_each_form_of_a_command_gives_its_variables_python_and_arguments(words):
    python = program("bin/python3.12", "#!/bin/sh")
    program("bin/vllm", f"#!{python}", "import sys")
    launch = Launch.of(words)
    assert launch.variables == {"A": "1", "B": "x y"}
    assert launch.engine_call() == EngineCall(str(python), "vllm", ("m", "-tp", "8"))


def test_a_script_names_its_python_in_any_of_pips_ways():
    python = program("a b/python", "#!/bin/sh")
    for lines in (["#!/usr/bin/env python"], ["#!/bin/sh", f'\'\'\'exec\' "{python}" "$0" "$@"']):
        program("a b/sglang", *lines)
        assert Launch.of([f"PATH={python.parent}", "sglang", "serve", "m"]).engine_call().python == str(python)
    program("a b/sglang", "#!/bin/sh", "echo")
    with pytest.raises(InputError, match="does not name its Python"):
        Launch.of(["a b/sglang", "serve"]).engine_call()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sudo", "docker", "run", "rocm/vllm", "vllm", "serve", "m"], "Install aiter-tuner in that image"),
        (["bash", "serve.sh"], "With --live"),
        (["vllm", "bench", "serve"], "not a launch command"),
        (["nowhere/vllm", "serve", "m"], "no such program"),
        (["A=1"], "there is no launch command"),
        (["vllm serve 'm"], "no closing quotation"),
    ],
)
def test_a_bad_command_is_refused_before_anything_starts(words, message):
    assert message in shapes(*words, code=2).stderr


def test_flags_that_the_command_overrules_are_refused():
    assert "leave out --tp" in shapes(*command("ok"), flags=("--tp", 8), code=2).stderr
    assert "--live has nothing to start" in cli("shapes", "16x64x256", "--live", code=2).stderr


def test_an_engine_that_does_not_import_is_named_with_both_versions():
    said = shapes(*command("does not import"), code=2).stderr
    assert f"vllm 9.9, with aiter {AiterTree(AITER_TREE).version()}, does not import" in said and "no such name" in said


def test_the_real_probe_says_that_this_python_has_no_engine():
    said = shapes(sys.executable, "-m", "atom.entrypoints.openai_server", code=2).stderr
    assert "atom (not installed)" in said and "No module named 'atom'" in said


@pytest.mark.parametrize(("behaviour", "words"), [("hangs", "hangs at this point: building"), ("dies", "Segmentation")])
def test_a_child_that_hangs_or_dies_is_an_error_and_leaves_no_process(behaviour, words, monkeypatch):
    monkeypatch.setattr("tuner.workload.asking.IDLE_LIMIT_S", 1.5)
    said = shapes(*command(behaviour), code=1).stderr
    assert words in said and "its last words" in said
    helper = int(Path("helper").read_text())
    assert not psutil.pid_exists(helper) or psutil.Process(helper).status() == psutil.STATUS_ZOMBIE


def test_an_answer_is_kept_until_the_command_a_variable_the_config_or_the_device_changes(monkeypatch):
    write("config.json", "{}")
    done = shapes(*command("ok"))
    assert done.stdout.split() == SHAPES and "for mixer, in steps of 16 to 64 tokens, unknown" in done.stderr
    monkeypatch.setenv("EDITOR", "ed")
    assert shapes(*command("ok")).stdout == done.stdout and times_asked() == 1
    shapes("VLLM_X=1", *command("ok"))
    monkeypatch.setenv("SGLANG_X", "1")
    shapes(*command("ok"))
    write("config.json", "{ }")
    shapes(*command("ok"))
    shapes(*command("ok"), flags=("--device", "mi308x"))
    assert times_asked() == 5 and Path("asked").read_text().endswith("gfx942 80\n")


def test_tune_ends_by_asking_again_and_compare_takes_the_stored_workload():
    found = tune("HF_TOKEN=s3cret", *command("ok"))
    assert sorted(found["asked_again"]["rows_read"]) == sorted(SHAPES) and not found["asked_again"]["problems"]
    assert [step["batch"] for step in found["model"]["steps"]] == [16, 64] and times_asked() == 2
    assert not any(b"s3cret" in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    env = standins.environment("gfx950", AITER_TREE)
    (step,) = json.loads(run("compare", "out", "--batch", 64, "--pairs", 2, "--json", env=env).stdout)["steps"]
    assert [(layer["name"], layer["count"]) for layer in step["layers"]] == [("up", 4), ("down", 4)]
    assert "could not follow" in step["left_out"]["mixer"]
    assert "it has 16, 64" in run("compare", "out", "--batch", 5, env=env, code=2).stderr


def test_rows_that_move_a_layer_are_withdrawn_and_the_others_stay():
    found = tune(*command("moves"))
    causes = {shape["withdrawn"].partition(", and")[0] for shape in found["shapes"] if "x768x" in shape["shape"]}
    assert causes == {"model.layers.*.down moves from the table of 768x1024 to torch.mm"}
    assert [row["N"] for row in rows(f"out/{GEMM_TABLE}")] == ["512", "512"] and not found["asked_again"]["problems"]


@pytest.mark.parametrize(
    ("behaviour", "status", "code"),
    [("passes over", "withdrawn", 0), ("fails with tables", "unproven", 1), ("moves for any table", "withdrawn", 1)],
)
def test_no_row_ships_that_the_engine_does_not_get(behaviour, status, code):
    assert {shape["status"] for shape in tune(*command(behaviour), code=code)["shapes"]} == {status}
    assert rows(f"out/{GEMM_TABLE}") == []


def test_coverage_says_when_the_commands_own_variable_hides_our_table():
    write(f"ours/{GEMM_TABLE}", GEMM_HEADER, *(gemm_row(m, n, 1024) for m in (16, 64) for n in (512, 768)))
    assert "reads 4 rows of ours" in cli("coverage", "ours", "--aiter", AITER_TREE, "--", *command("ok")).stdout
    theirs = f"{VARIABLE}={write('theirs.csv', GEMM_HEADER).absolute()}"
    said = cli("coverage", "ours", "--aiter", AITER_TREE, "--", theirs, *command("ok"), code=1).stdout
    assert f"sets {VARIABLE} itself" in said and "reads 0 rows" in said


def test_a_job_file_takes_the_command_as_text():
    write("job.toml", 'out = "t"', 'device = "gfx950"', f"command = '{' '.join(command('ok'))}'")
    said = cli("regen", "job.toml", "--check", "--aiter", AITER_TREE, code=1).stdout
    assert all(f"{shape}: not tuned yet" in said for shape in SHAPES)


def test_a_stored_workload_opens_whole_and_only_for_its_own_gpu():
    write_observation(Path(), read_observation(WORKLOAD))
    assert Path("workload.json").read_text() == WORKLOAD.read_text()
    assert "8x7168x256x256x8" in cli("shapes", WORKLOAD).stdout
    assert "is for a gfx950 with 256 CU" in cli("shapes", WORKLOAD, "--device", "gfx942", code=2).stderr
    damaged = write("workload.json", WORKLOAD.read_text().replace('"N": "2112"', '"N": "wide"'))
    assert "workload.json: steps.0.calls.0: N must be" in cli("shapes", damaged, code=2).stderr


@pytest.mark.parametrize(
    ("local", "mask", "choices", "call"),
    [
        (32, 256, 8, {"global_experts": "256", "choices": "8"}),
        (32, 257, 8, {"global_experts": "256", "choices": "8"}),
        (33, 257, 9, {"global_experts": "257", "shared_experts": "1", "choices": "9"}),
        (33, 258, 10, {"global_experts": "257", "shared_experts": "1", "choices": "10", "spare_slot": "1"}),
    ],
)
def test_an_expert_mask_gives_the_call_by_its_length(local, mask, choices, call):
    types = {"dtype": "torch.bfloat16", "q_dtype_a": "torch.bfloat16", "q_dtype_w": "torch.bfloat16", "q_type": "No"}
    key = {"token": 8, "model_dim": 512, "inter_dim": 256, "expert": local, "topk": choices, **types}
    args = {**key, "activation": "ActivationType.Silu", "use_g1u1": True, "doweight_stage1": False}
    shape = from_lookup(args, {"topk_ids": {"size": [5, choices]}, "expert_mask": {"size": [mask]}}, None)
    assert (shape.token, shape.call_cells()) == (5, call)
