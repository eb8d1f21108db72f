"""A GPU is an architecture and a CU count, in every command that names one."""

import json

import pytest

import standins
from support import GEMM_HEADER, MOE_HEADER, cli, cli_json, gemm_row, moe_row, write
from tuner.core.machine import named_device

SHAPE = "32x4096x512"


@pytest.mark.parametrize(
    ("text", "gfx", "cu_num"),
    [
        ("MI300X", "gfx942", 304),
        ("AMD Instinct MI300X VF", "gfx942", 304),
        ("mi308x", "gfx942", 80),
        ("gfx942", "gfx942", 304),
        ("gfx942:sramecc+:xnack-", "gfx942", 304),
        ("gfx950:128", "gfx950", 128),
        ("gfx950, 128 CUs", "gfx950", 128),
        ("mi300x:38", "gfx942", 38),
        ("gfx1201:64", "gfx1201", 64),
    ],
)
def test_a_gpu_is_given_by_its_name_or_by_numbers(text, gfx, cu_num):
    assert (named_device(text).gfx, named_device(text).cu_num) == (gfx, cu_num)


@pytest.mark.parametrize("command", ["shapes", "coverage", "tune --dry-run"])
@pytest.mark.parametrize(
    ("text", "words"), [("mi999x", "such as gfx950:128"), ("gfx950:0", "no GPU is called"), ("gfx1201", "its CU count")]
)
def test_what_names_no_gpu_is_refused(command, text, words):
    assert words in cli(*command.split(), SHAPE, "--device", text, "--aiter", standins.AITER_TREE, code=2).stderr


def test_a_row_for_another_cu_count_is_no_hit():
    table = write("t.csv", GEMM_HEADER, gemm_row().replace("gfx950,256", "gfx942,80"))
    for name in ("gfx942", "mi300x"):
        done = cli("coverage", table, SHAPE, "--gfx", name, code=1)
        assert "cu_num is 80, not 304" in done.stdout and "give --device gfx942:80" in done.stderr
    for flags in ((), ("--gfx", "mi308x"), ("--device", "gfx942:80")):
        assert "On gfx942 with 80 CU: 1 exact" in cli("coverage", table, SHAPE, *flags).stdout


def test_a_log_says_which_gpu_its_server_has():
    table = write("t.csv", MOE_HEADER, moe_row())
    types = "'torch.bfloat16', 'torch.float4_e2m1fn_x2', 'torch.float4_e2m1fn_x2', 'QuantType.per_1x32', True, False"
    for device in ("'gfx950', 128", "128"):
        key = f"({device}, 16, 7168, 256, 257, 9, 'ActivationType.Silu', {types})"
        log = write("server.log", f"[fused_moe] using 2stage default for {key}")
        found = cli_json("coverage", table, log, code=1)
        assert found["cu_num"] == 128 and found["shapes"][0]["differs"] == {"cu_num": {"asked": "128", "row": "256"}}
    said = cli("coverage", table, log, "--device", "mi355x").stderr
    assert "server.log:1: this server has a gfx950 with 128 CU" in said


def test_this_machines_gpu_is_the_default(monkeypatch):
    monkeypatch.setattr("tuner.aiter.jit.gpu", lambda: ("gfx942", 304))
    config = {"hidden_size": 4096, "num_attention_heads": 32, "intermediate_size": 8192}
    flags = ("--engine", "atom", "--quant", "fp8-channel", "--max-tokens", 1)
    assert "float8_e4m3fnuz" in cli("shapes", write("config.json", json.dumps(config)), *flags).stdout


def test_a_run_is_planned_for_a_cu_count():
    said = cli("tune", SHAPE, "--dry-run", "--device", "gfx950:128", "--aiter", standins.AITER_TREE).stdout
    assert "(gfx950, 128 CU)" in said


def test_a_job_names_its_gpu_in_the_same_way(use):
    device = use().machine.device
    job = ('out = "out"', 'sources = "16x64x256"', "trials = 2")
    write("job.toml", *job, f'device = "{device.gfx}:{device.cu_num + 1}"')
    assert f"the job is for {device.gfx}" in cli("regen", "job.toml", code=2).stderr
    write("job.toml", *job, 'device = "MI300X"')
    assert list(cli_json("regen", "job.toml", "--check", code=1)["stale"]) == ["16x64x256"]
    write("job.toml", *job, 'device = "mi3000"')
    assert "job.toml: device: no GPU is called mi3000" in cli("regen", "job.toml", code=2).stderr
