"""`compare`, the baseline, and the answer at the top of the report."""

import json
import random
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from typer.testing import CliRunner

import standins
from standins.scripted import ScriptedRunner
from support import ASM, GEMM_HEADER, GEMM_TABLE, cli, cli_json, gemm_row, recording, run, write
from tuner.cli import app
from tuner.core.statistics import verdict
from tuner.measure.benchmark import run_pairs

STOCK = "64x4096x1024"  # for which the stand-in aiter ships its 64x128 kernel
TIMES = {"": 100.0, ASM("64x128"): 4.0, ASM("32x128"): 2.0}


@pytest.fixture
def scripted(monkeypatch):
    runner = ScriptedRunner(lambda shape, candidate: TIMES.get(candidate.values().get("kernelName", ""), 8.0))
    monkeypatch.setattr("tuner.cli.tune.open_runner", lambda *args, **options: nullcontext(runner))
    return runner


def test_the_baseline_is_aiters_row_where_it_has_one(scripted):
    shipped, missed = cli_json("tune", STOCK, "64x512x1024")["shapes"]
    assert (shipped["speedup"][0], shipped["gain"]["speedup"][0]) == (50, 2)
    assert (shipped["gain"]["source"], missed["gain"]["source"]) == ("aiter's own row", "the default")
    said = cli("tune", STOCK).stdout
    assert "With env.sh: 2.00x in geometric mean, clearly faster on 1 of 1 shape." in said and "50.00x" not in said
    assert "aiter_asm 32x128" in said and "_ZN" not in said


def test_the_baseline_is_the_table_that_the_variable_names_unless_that_is_our_own(scripted, monkeypatch):
    monkeypatch.setenv(
        "AITER_CONFIG_GEMM_A4W4", str(write("t.csv", GEMM_HEADER, gemm_row(64, 4096, 1024, ASM("256x256"))))
    )
    assert "4.00x" in cli("tune", STOCK).stdout
    monkeypatch.setenv("AITER_CONFIG_GEMM_A4W4", f"out/deploy/yours/{GEMM_TABLE}")
    assert "4.00x" in cli("tune", STOCK).stdout
    Path("t.csv").unlink()
    assert cli_json("tune", STOCK)["shapes"][0]["gain"]["source"] == "aiter's own row"


def simulated(seed, gain, drift):
    """A benchmark with 10% noise, on a machine that drifts."""
    rng, level = random.Random(seed), 1.0
    slope = rng.choice((-0.01, 0.01))

    def measure(is_tuned):
        nonlocal level
        level *= 1 + (slope if drift == "steady" else rng.gauss(0, 0.03))
        return level * rng.lognormvariate(0, 0.1) / (gain if is_tuned else 1)

    return verdict(run_pairs(measure, 6, 1, higher_is_better=False).speedup)


@pytest.mark.parametrize("drift", ["steady", "wandering"])
def test_noise_and_drift_are_seldom_called_a_gain_and_a_large_gain_is_found(drift):
    assert [simulated(seed, 1.0, drift) for seed in range(1000)].count("faster") <= 50
    assert [simulated(seed, 1.4, drift) for seed in range(200)].count("faster") >= 180


def benchmark(tuned, plain):
    script = f"""
import os
tuned = 'AITER_CONFIG_GEMM_A4W4' in os.environ
open('order', 'a').write('AB'[tuned])
print('speed: 1', 'speed (tok/s): ' + ({tuned!r} if tuned else {plain!r}), sep='\\n')
"""
    return "--", sys.executable, "-S", "-c", script


@pytest.fixture
def out():
    cli("tune", "--replay", recording("r.csv", [(16, 512)]), "--trials", 4)
    return "out"


@pytest.mark.parametrize(
    ("better", "tuned", "result", "code"),
    [("higher", "120", "faster", 0), ("lower", "120", "slower", 1), ("higher", "100", "cannot tell", 0)],
)
def test_a_command_runs_in_alternating_pairs_even_where_env_sh_is_sourced(
    out, monkeypatch, better, tuned, result, code
):
    monkeypatch.setenv("AITER_CONFIG_GEMM_A4W4", str(Path(f"out/deploy/{GEMM_TABLE}").resolve()))
    flags = ("--figure", r"speed \(tok/s\):", "--better", better, "--pairs", 2, "--json")
    found = json.loads(cli("compare", out, *flags, *benchmark(tuned, "100"), code=code).stdout)
    assert (found["result"], found["before"], found["after"]) == (result, [100, 100], [float(tuned)] * 2)
    assert Path("order").read_text() == "BAABBA"


def test_without_a_figure_the_wall_time_is_compared(out):
    result = CliRunner().invoke(app, ["compare", out, "--pairs", "2", "--", "true"])
    assert "without (s)" in result.stdout and "95% interval" in result.stdout


@pytest.mark.parametrize(
    ("args", "code", "words"),
    [
        (("--", "false"), 1, "false exited with 1"),
        (("--", "no-such-program"), 2, "neither a model's config.json nor a program"),
        (("--figure", "speed", *benchmark("1", "1")), 2, "go together"),
        (("--figure", "(", "--better", "lower", "--", "true"), 2, "not a regular expression"),
        (("--figure", "latency", "--better", "lower", *benchmark("1", "1")), 2, "matches nothing"),
        (("--figure", "tok/s.: (.*)", "--better", "lower", *benchmark("1,234", "1")), 2, "leads to '1,234'"),
        (("config.json",), 2, "no results of a live run"),
    ],
)
def test_a_comparison_that_cannot_be_made_says_why(out, args, code, words):
    assert words in cli("compare", out, *args, code=code).stderr


def test_a_model_goes_from_tuning_to_milliseconds_a_step_and_to_the_report():
    config = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 256, "num_hidden_layers": 3}
    model, toy = write("tiny/config.json", json.dumps(config)).parent, standins.environment("toy")
    flags = ("--engine", "atom", "--quant", "mxfp4", "--max-tokens", 1)
    said = run("tune", model, *flags, "--op", "a4w4", env=toy).stdout
    assert "tiny (ATOM, TP1)" in said and "by the wall timer" in said and " 0.900 " in said

    # The toy's default takes 150 µs, and its best 75.
    found = json.loads(run("compare", "out", model, *flags, "--pairs", 3, "--json", env=toy).stdout)
    (step,) = found["steps"]
    calls = sum(layer["count"] for layer in step["layers"])
    assert calls == 3 * 4 and step["result"] == "faster" and "attention" in found["note"]
    assert (step["before_ms"], step["saved_ms"]) == pytest.approx((0.150 * calls, 0.075 * calls), rel=0.01)
    assert step["interval_ms"][0] <= step["saved_ms"] + 1e-9 <= step["interval_ms"][1] + 2e-9

    cli("report", "out")
    page = Path("out/report.html").read_text()
    assert page.index("0.900 ms") < page.index("by the wall timer") < page.index("shapes are verified")
    write(f"out/{GEMM_TABLE}", GEMM_HEADER)
    cli("report", "out")
    assert "0.900 ms" not in Path("out/report.html").read_text()
