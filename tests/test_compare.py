"""`compare`, the baseline, and the answer at the top of the report."""

import json
import random
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

import standins
from standins.scripted import ScriptedRunner
from support import (
    ASM,
    GEMM_HEADER,
    GEMM_TABLE,
    cli,
    cli_json,
    command,
    gemm_row,
    recording,
    run,
    tree_with,
    wait_for,
    write,
)
from tuner.cli import app
from tuner.core.statistics import verdict
from tuner.measure.end_to_end import WALL_TIME, health_url, run_pairs
from tuner.measure.proof import StepTimes
from tuner.ops.gemm.a4w4.aiter_triton import Afp4wfp4
from tuner.ops.gemm.a4w4.table import A4w4Shape
from tuner.tables.comparison import Benchmark, Comparison, Figure, LayerGain, StepGain, results_digest, write_comparison
from tuner.workload.observation import Observation, SeenCall, SeenStep, write_observation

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
    assert "With the tables: 2.00x in geometric mean, clearly faster on 1 of 1 shape." in said and "50.00x" not in said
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
        return {WALL_TIME: level * rng.lognormvariate(0, 0.1) / (gain if is_tuned else 1)}

    return verdict(run_pairs(measure, 6, 1)[0].speedup)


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
    assert "without (wall time, s)" in result.stdout and "95% interval" in result.stdout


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


def report():
    cli("report", "out")
    return " ".join(Path("out/report.html").read_text().split())


def load_test(*flags, server=(), load=""):
    """The words of a comparison of the small server, on a free port."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    program = (sys.executable, "-S", str(standins.HERE / "loopback.py"))
    client = f"{load} {shlex.join(program)} bench --port {port}"
    return (
        "compare",
        "out",
        "--load",
        client,
        *flags,
        "--",
        *server,
        *program,
        "serve",
        "--port",
        port,
        "--api-key=s3cret",
    )


def living():
    found = [psutil.Process(pid) for pid in map(int, Path("pids").read_text().split()) if psutil.pid_exists(pid)]
    return [process for process in found if process.status() != psutil.STATUS_ZOMBIE]


def test_a_server_is_loaded_with_and_without_the_tables_and_the_report_leads_with_the_result(out):
    shutil.rmtree("out/deploy")
    found = json.loads(cli(*load_test("--pairs", 2, "--warmup", 0, "--json")).stdout)
    assert [(figure["before"], figure["after"], figure["result"]) for figure in found["figures"]] == [
        ([100, 100], [125, 125], "faster"),
        ([30, 30], [30, 30], "cannot tell"),
        ([10, 10], [8, 8], "faster"),
    ]
    assert len(Path("pids").read_text().splitlines()) == 4 and not living()
    assert "s3cret" not in Path("out/benchmark.json").read_text()
    page = report()
    assert page.index("faster with the tables: 1.250x by output tokens/s") < page.index("shapes are verified")
    write(f"out/{GEMM_TABLE}", GEMM_HEADER)
    assert "End to end" not in report()


@pytest.mark.parametrize(
    ("flags", "faults", "words"),
    [
        ((), {"load": "FAULT=loses"}, "some of the load's requests failed"),
        (("--ready-timeout", 0.5), {"server": ["FAULT=never ready"]}, "/health was not ready after 0.5 s"),
        ((), {"server": ["FAULT=crash"]}, "out of memory"),
    ],
)
def test_no_server_is_left_after_an_error(out, flags, faults, words):
    assert words in cli(*load_test(*flags, **faults), code=1).stderr
    assert not living() and not Path("out/benchmark.json").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_no_server_is_left_after_ctrl_c_or_a_hangup(out, number):
    process = subprocess.Popen(
        command(*load_test(load="FAULT=hang")), preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    )
    wait_for(Path("loading").exists)
    assert len(living()) == 2
    process.send_signal(number)
    assert process.wait(60) == 130 and not living()


def test_another_server_on_the_port_is_not_measured(out):
    with socket.create_server(("127.0.0.1", 0)) as other:
        url = f"http://127.0.0.1:{other.getsockname()[1]}/"
        assert "already listens" in cli(*load_test("--ready", url), code=2).stderr and not Path("pids").exists()


@pytest.mark.parametrize(
    ("server", "load", "place"),
    [
        ("vllm serve m", "vllm bench serve", "127.0.0.1:8000"),
        ("python -m sglang.launch_server --host 0.0.0.0", "x", "127.0.0.1:30000"),
        ("vllm serve m --host :: --port=81", "x --port 82", "[::1]:81"),
        ("./serve.sh", "python -m sglang.benchmark.serving --port 82", "127.0.0.1:82"),
    ],
)
def test_where_a_server_says_that_it_is_ready(server, load, place):
    assert health_url(server.split(), load.split()) == f"http://{place}/health"


def test_no_gain_is_stated_that_cannot_be_told_and_the_report_speaks_of_all_batch_sizes(out):
    old, new = (f"triton_gemm/BLOCK_K=256/BLOCK_M=16/BLOCK_N=64/num_warps={warps}" for warps in (4, 8))
    steps = [
        StepGain(
            batch, 10.0, after, [LayerGain("up", 1, "s", 1e4, after * 1e3, (old, new))], {"head": "<why>"}, interval
        )
        for batch, after, interval in ((1, 7.5, (2.4, 2.6)), (4, 6.123, (-1.0, 9.0)), (16, 11.0, (-1.1, -0.9)))
    ]
    digest = results_digest(Path(out))
    write_comparison(Path(out), Comparison("m", "vLLM", "d", "stock", True, digest, steps))
    write_comparison(Path(out), Benchmark("p", "", digest, [Figure("tokens/s", True, [100, 100], [81, 225])]))
    page = report()
    assert "10.0% more time at 1 of 3 batch sizes; they take 25.0% less time at 1; they cannot be told" in page
    assert "2 pairs of runs cannot tell" in page and page.index("<polyline") < page.index("<table")
    assert not any(gain in page for gain in ("3.877", "1.63x", "38.8%", "1.350x"))
    assert "16x64x256 num_warps=4<" in page and "16x64x256 num_warps=8<" in page and "head: &lt;why&gt;" in page


def triton_model(*layers):
    """A vLLM's step of 16 tokens, in which these layers go to a table or to a Triton GEMM, and a space for those."""
    kernels = {"table": "", "triton": "aiter_triton_afp4wfp4"}
    calls = [SeenCall(f"l{n}", 10, path, kernels[path], A4w4Shape(16, n, 256).stored_cells()) for n, path in layers]
    write_observation(
        Path("seen"), Observation("m", "", "vllm", "TP1", {}, "gfx950", 256, [], [SeenStep(16, True, calls)])
    )
    sizes = "BLOCK_SIZE_M = 16\nBLOCK_SIZE_N = 32\nBLOCK_SIZE_K = 256\nnum_warps = 4\nnum_stages = 1\nNUM_KSPLIT = 1"
    rest = 'waves_per_eu = 2\ncache_modifier = "none"\nGROUP_SIZE_M = 1'
    space = write("space.toml", f'family = "{kernels["triton"]}"', "[parameters]", sizes, rest)
    return "tune", "seen/workload.json", "--family", "aiter_asm", "--family", kernels["triton"], "--space", space


def test_the_step_includes_the_layers_that_go_to_aiters_triton_gemms():
    tree = tree_with()
    write(tree / "aiter/ops/triton/utils/core.py")
    env = standins.environment("gfx950", tree)
    tuned = json.loads(run(*triton_model((128, "triton"), (256, "table")), "--json", env=env).stdout)["model"]
    for found in (tuned, json.loads(run("compare", "out", "--pairs", 2, "--json", env=env).stdout)):
        (step,) = found["steps"]
        triton, table = step["layers"]
        # The stand-in's kernel takes 12 µs less with the narrower tile, and 5 with one stage fewer.
        assert triton["before_us"] - triton["after_us"] == pytest.approx(17, abs=0.1) and not step["left_out"]
        assert step["saved_ms"] == pytest.approx(0.170 + (table["before_us"] - table["after_us"]) / 100, rel=0.01)
        assert ["BLOCK_SIZE_N=128" in name for name in triton["kernels"]] == [True, False]
        assert table["kernels"][0] == "aiter" and table["kernels"][1].startswith("aiter_asm/")
    assert "aiter_triton_afp4wfp4 32x128x256</td>" in report()


@pytest.mark.parametrize("culprit", ["triton", "table"])
def test_neither_a_triton_file_nor_a_row_hides_its_loss_in_a_step_behind_the_others_gain(use, culprit):
    def time_step(before, after, query):
        old, new = 1000.0, 1000.0
        for layer in query.layers:
            is_changed = (
                layer.triton[0] != layer.triton[1] if layer.triton else ",256,256," in after["AITER_CONFIG_GEMM_A4W4"]
            )
            loses = bool(layer.triton) == (culprit == "triton")
            new += is_changed * ((50 if layer.triton else 5) if loses else -20)
        return StepTimes([LayerGain("l", 1, "", old, new)], [old] * 3, [new] * 3, {}, "scripted")

    runner = use(lambda shape, c: 5.0 if "32x128" in str(c) or "N=32/" in str(c) else 9.0)
    runner.families["aiter_triton_afp4wfp4"], runner.time_step = Afp4wfp4(runner.machine), time_step
    shapes = cli_json(*triton_model((128, "triton"), (256, "table")))["shapes"]
    assert [shape["status"] == "withdrawn" for shape in shapes] == [culprit == "triton", culprit == "table"]
    assert bool(list(Path("out").glob("triton/**/*N=128*"))) == (culprit == "table")


def test_a_model_goes_from_tuning_to_milliseconds_a_step_and_to_the_report():
    config = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 256, "num_hidden_layers": 3}
    model, toy = write("tiny/config.json", json.dumps(config)).parent, standins.environment("toy")
    flags = ("--engine", "atom", "--quant", "mxfp4", "--max-tokens", 1)
    said = run("tune", model, *flags, "--op", "a4w4", env=toy).stdout
    assert "tiny (ATOM, TP1)" in said and "by the wall timer" in said and " 0.900 " in said

    # The toy's default takes 150 µs, and its best 75.
    found = json.loads(run("compare", "out", model, *flags, "--pairs", 3, "--json", env=toy).stdout)
    shutil.rmtree(model)
    again = json.loads(run("compare", "out", "--pairs", 3, "--json", env=toy).stdout)
    assert (again["model"], again["serving"]) == ("tiny", "ATOM, TP1")
    assert [step["saved_ms"] for step in again["steps"]] == pytest.approx([step["saved_ms"] for step in found["steps"]])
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
