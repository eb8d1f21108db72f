"""What only a real GPU can show."""

import json
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from conftest import SOURCES
from support import python, run
from tuner import runtime
from tuner.core.candidate import Candidate
from tuner.core.outcomes import status
from tuner.core.settings import Settings
from tuner.measure.device_worker import DeviceWorker
from tuner.measure.interface import Disturbed
from tuner.ops.gemm.a4w4.case import A4w4Case
from tuner.ops.gemm.a4w4.table import A4w4Shape
from tuner.ops.gemm.a4w4.triton_family import TritonGemm
from tuner.ops.moe.case import MoeCase
from tuner.ops.moe.shape import MoeShape
from tuner.quant.draw import Draw
from tuner.runners.local import LocalRunner, RunnerConfig
from tuner.runtime import choices, misses

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SHAPE = A4w4Shape(32, 512, 1024)


class Troubled(TritonGemm):
    """Our default GEMM, and then some trouble."""

    compiles = False

    def bind(self, shape, candidate):
        sound, kind = super().bind(shape, self.default(shape)), candidate.values()["kind"]

        def run(a, b, b_scale):
            from tuner.kernels.quantise import _plan

            out, is_captured = sound(a, b, b_scale), torch.cuda.is_current_stream_capturing()
            if kind == "illegal access":
                _plan(2**22, 2**20, scaled=True, shuffled=True, pad=0, rounds=True)(a, b, b_scale)
            elif kind == "hangs on replay" and is_captured:
                torch.cuda._sleep(10**12)
            elif kind == "wrong on replay" and is_captured:
                out.mul_(2)
            elif kind == "not capturable":
                out.sum().item()
            return out

        return replace(sound, run=run, quantise=None)


def test_trouble_on_the_gpu_costs_one_trial():
    def kernel(kind):
        return Candidate.of("triton_gemm", {"kind": kind})

    def sound_timer():
        outcome = runner.run(SHAPE, kernel("sound"))
        assert status(outcome) == "ok", outcome
        return outcome.timer

    settings = Settings(timeout_s=18)  # the worker compiles these kernels inside their trials
    with closing(LocalRunner(RunnerConfig(settings, 1, (Troubled,)), cores=1)) as runner:
        assert sound_timer() == "graph"
        for kind, expected in (("illegal access", "crashed"), ("hangs on replay", "timed_out")):
            outcome = runner.run(SHAPE, kernel(kind))
            assert status(outcome) == expected, outcome
            assert sound_timer() == "graph"
        assert "after graph replay" in runner.audit(SHAPE, kernel("wrong on replay")).detail
        outcome = runner.run(SHAPE, kernel("not capturable"))
        assert status(outcome) == "ok" and outcome.timer == "profiler", outcome
        assert sound_timer() == "graph"


def test_after_a_failed_capture_the_call_goes_on_with_another_stream_and_the_worker_asks_to_be_replaced():
    source = """
        import torch
        from tuner.measure import timing
        from tuner.measure.device_worker import DeviceWorker
        from tuner.core.settings import Settings
        from tuner.measure.interface import RestartNeeded
        worker, x = DeviceWorker([], Settings(), 0), torch.ones(2**20, device="cuda")
        def task():
            clocks = [timing.clocks_for([[call]], worker.machine.device)[0] for call in (lambda: x.sum().item(), x.sum)]
            is_new = timing._capture_stream() not in timing.spoilt_streams
            return [[clock.name for clock in clocks], all(us > 0 for (us,) in timing.interleave(clocks, 1)), is_new]
        try:
            worker.contained(task)
        except RestartNeeded as restart:
            print(json.dumps(restart.result, default=str))
    """
    assert python(source) == [["profiler", "graph"], True, True]


def test_a_race_of_long_calls_takes_fewer_rounds():
    worker = DeviceWorker([TritonGemm], Settings(iters=7), 0)
    default = worker.families["triton_gemm"].default
    races = [worker.race(shape, [default(shape)]) for shape in (SHAPE, A4w4Shape(8192, 8192, 8192))]
    assert [len(timed.samples_us) for (timed,) in races] == [15, 5]


def test_selftest_passes():
    report = json.loads(run("selftest", "--json").stdout)
    passed = {check["name"] for check in report["checks"] if check["verdict"] == "pass"}
    assert passed >= {"graph timer", "profiler timer", "triton_gemm", "triton_moe"}


def test_first_calls_can_be_captured_and_never_tune_online(monkeypatch, tmp_path):
    monkeypatch.setattr(misses, "policy", misses.Policy())
    runtime.activate(tmp_path / "learnt", online=time.time())
    draw = Draw(0, False, "cuda")
    gemm, moe = (
        A4w4Case(A4w4Shape(7, 256, 4096), draw, Settings()),
        MoeCase(MoeShape(7, 512, 128, 9, 3), draw, Settings()),
    )
    hidden, w1, w2, w1_scale, w2_scale, weights, ids = moe.args
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        product = runtime.gemm(*gemm.args)
        mixed = runtime.fused_moe(hidden, w1, w2, weights, ids, w1_scale=w1_scale, w2_scale=w2_scale)
    gemm.args[0].neg_(), ids.copy_(ids.roll(1, 0))
    graph.replay()
    assert not gemm.judge(product, [("triton",)]).fault and not moe.judge(mixed, [("triton", "triton")]).fault
    assert not (tmp_path / "learnt").exists() and not choices.choices


@pytest.mark.skipif(not SOURCES or bool(torch.version.hip), reason="needs AITER_SRC and an NVIDIA GPU")
def test_of_aiters_triton_gemms_the_fused_one_is_rejected_on_nvidia():
    sys.path.insert(0, str(SOURCES[-1]))
    with closing(LocalRunner(RunnerConfig(gpus=1), cores=1)) as runner:
        from tuner.search.spaces import load_spaces

        spaces = load_spaces(runner.families)
        found = {
            name: status(runner.run(SHAPE, family.candidates(SHAPE, spaces[name])[0]))
            for name, family in runner.families.items()
            if family.is_opt_in and family.does(SHAPE)
        }
    assert list(found.values()) == ["wrong", "ok", "ok"]


def test_nothing_is_timed_while_another_process_computes():
    work = "(x @ x).sum().item()"  # its first call only loads a library
    busy = f"import torch\nx = torch.ones(8192, 8192, device='cuda')\n{work}\nprint(flush=True)\nwhile True: {work}"
    worker = DeviceWorker([TritonGemm], Settings(), 0)
    default = worker.families["triton_gemm"].default(SHAPE)
    assert status(worker.run(SHAPE, default, None)) == "ok"
    with subprocess.Popen([sys.executable, "-c", busy], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            assert isinstance(worker.run(SHAPE, default, None), Disturbed)
            assert isinstance(DeviceWorker([TritonGemm], Settings(), 0).run(SHAPE, default, None), Disturbed)
        finally:
            other.kill()
