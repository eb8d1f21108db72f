"""aiter's builds and their locks, as a worker meets them."""

import logging
import os
import socket
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from threading import Event
from types import SimpleNamespace

import psutil
import pytest

from conftest import SOURCES
from standins.builder import OLDEST_BATON, Builder, RealBuilder
from support import wait_for, write
from tuner.core.candidate import Candidate
from tuner.core.outcomes import Fault, Measured
from tuner.ops.gemm.a4w4.table import A4w4Shape
from tuner.ops.moe.shape import MoeShape
from tuner.runners.worker import Worker
from tuner.search.samplers import RandomSampler
from tuner.search.study import ShapeStudy
from tuner.tuning.searching import build_ahead

LOCK = Path("lock_module_a")


@pytest.fixture(params=[pytest.param(None, id="standin"), *(pytest.param(s, id=s.name) for s in SOURCES)])
def new_worker(request, caplog):
    caplog.set_level(logging.DEBUG, "tuner")
    utilities = request.param / "aiter/jit/utils" if request.param else write("u/file_baton.py", OLDEST_BATON).parent
    made, failed_builds = [], {}

    def new(cancelled=None):
        made.append(Worker(partial(Builder, utilities), os.environ, cancelled or Event(), failed_builds))
        return made[-1]

    yield new
    for worker in made:
        worker.close()


def builds():
    return [line.split() for line in Path("builds").read_text().splitlines()] if Path("builds").exists() else []


def test_one_worker_builds_while_another_waits_and_neither_times_out(new_worker, caplog):
    with ThreadPoolExecutor() as threads:
        calls = [threads.submit(new_worker().call, 1, Builder.use, "module_a") for _ in range(2)]
        wait_for(lambda: "waiting for another process to build aiter's module_a" in caplog.text)
        time.sleep(1.5)
        write("go")
    assert [call.result() for call in calls] == ["module_a"] * 2 and len(builds()) == 1
    assert "building aiter's module_a" in caplog.text and "built module_a in" in caplog.text


def test_a_failed_build_is_its_own_outcome_and_is_tried_once(new_worker, caplog):
    first, second = new_worker(), new_worker()
    with ThreadPoolExecutor() as threads:
        calls = [threads.submit(worker.call, 60, Builder.use, "module_broken") for worker in (first, second)]
        wait_for(lambda: "waiting for another process" in caplog.text)
        write("go")
    later = [worker.call(60, Builder.use, "module_broken") for worker in (first, second)]
    assert {failure.fault for failure in (*(call.result() for call in calls), *later)} == {Fault.BUILD_FAILED}
    assert {failure.detail for failure in later} == {"aiter could not build module_broken: error: no such type"}
    assert len(builds()) == 1 and "1 error generated" in caplog.text and "is in run.log" in caplog.text


@pytest.mark.parametrize("end", ["cancelled", "crashed", "endless"])
def test_a_builder_that_is_killed_leaves_no_lock(new_worker, end, monkeypatch):
    worker = new_worker(cancelled := Event())
    with ThreadPoolExecutor() as threads:
        call = threads.submit(worker.call, 60, Builder.use, "module_a")
        wait_for(builds)
        compiler = psutil.Process(int(builds()[0][1]))
        if end == "cancelled":
            cancelled.set()
        elif end == "crashed":
            (builder,) = [child for child in psutil.Process().children() if child.pid == compiler.ppid()]
            builder.kill()
            compiler.kill()
        else:
            monkeypatch.setattr("tuner.runners.worker._BUILD_LIMIT_S", 0.0)
    if end == "cancelled":
        assert isinstance(call.exception(), CancelledError)
    else:
        assert call.result().fault is (Fault.CRASHED if end == "crashed" else Fault.BUILD_FAILED)
    assert not LOCK.exists()
    wait_for(lambda: not compiler.is_running() or compiler.status() == psutil.STATUS_ZOMBIE, seconds=20)


def test_a_lock_of_the_dead_is_broken_and_a_strangers_is_named_and_kept(new_worker, caplog):
    worker = new_worker()
    write("go")
    for signature in ("", "1\nanother-host"):
        os.utime(write(LOCK, signature), (0, 0))
        failure = worker.call(60, Builder.use, "module_a")
        assert failure.fault is Fault.BUILD_FAILED and f"{LOCK.resolve()}; delete that file" in failure.detail

    with ThreadPoolExecutor() as threads, write(LOCK).open():  # an older aiter's builder, at one source for long
        os.utime(LOCK, (0, 0))
        caplog.clear()
        call = threads.submit(worker.call, 60, Builder.use, "module_a")
        wait_for(lambda: "waiting for another process" in caplog.text)
        time.sleep(0.7)
        write("module_a.so")
        LOCK.unlink()
        assert call.result() == "module_a"

    write("lock_module_b", 2**22 + 1, socket.gethostname())  # above every pid
    assert worker.call(60, Builder.use, "module_b") == "module_b"


def test_a_build_that_fails_in_aiters_own_code_is_announced_named_and_unlocked(real, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "tuner")
    tree, env = real
    monkeypatch.syspath_prepend(tree)
    with closing(Worker(RealBuilder, env, Event())) as worker:
        first, second = (worker.call(600, RealBuilder.build, "module_gemm_a4w4_asm") for _ in range(2))
    assert first == second and first.fault is Fault.BUILD_FAILED
    assert "could not build module_gemm_a4w4_asm" in first.detail
    assert caplog.text.count("building aiter's module_gemm_a4w4_asm") == 1
    assert not list(Path(env["AITER_JIT_DIR"]).rglob("lock*"))


def test_a_worker_dumps_no_core_and_its_flood_and_its_bug_reach_the_log_cut_short(new_worker, caplog):
    worker = new_worker()
    assert worker.call(60, Builder.dumps) == ((0, 0), "1")
    failure = worker.call(60, Builder.flood, "hunter2")
    assert (failure.fault, failure.detail) == (Fault.INTERNAL_ERROR, "KeyError: 'a bug'")
    assert all(words in caplog.text for words in ("first", "bytes left out", "last", "Traceback"))
    assert len(caplog.text) < 2**17 and "\0" not in caplog.text and "hunter2" not in caplog.text


def test_before_the_search_one_trial_runs_for_each_type_and_source_of_aiters_kernels():
    def pair(first, second):
        return Candidate.of("moe", {"kernelName1": first, "kernelName2": second})

    pairs = [
        pair(f"{a}1_{tile}", f"{b}2_{tile}")
        for a, b in (("ck", "ck"), ("fly", "fly"), ("ck", "fly"))
        for tile in (1, 2)
    ]
    gemms = [Candidate.of(family, {"id": number}) for family in ("ours", "ck") for number in range(3)]
    small, large, done = MoeShape(1, 256, 256, 3, 2), MoeShape(64, 256, 256, 3, 2), A4w4Shape(1, 64, 256)
    gemm, default = A4w4Shape(16, 64, 256), Candidate("moe")
    studies = [
        *(ShapeStudy(shape, pairs, 4, RandomSampler(0), first=[default]) for shape in (large, small)),
        *(ShapeStudy(shape, gemms, budget, RandomSampler(0)) for shape, budget in ((done, 0), (gemm, 4))),
    ]
    ran, shown = [], []
    runner = SimpleNamespace(
        mode="live",
        families={name: SimpleNamespace(in_aiter=name != "ours") for name in ("moe", "ours", "ck")},
        run=lambda shape, candidate, best_us: ran.append((shape, candidate)) or Measured((1.0,), 0.0),
    )
    build_ahead(studies, runner, shown.append)
    assert set(ran) == {(small, default), (small, pairs[0]), (small, pairs[2]), (gemm, gemms[3])}
    assert [(step.phase, step.done, step.total) for step in shown] == [("building", step, 4) for step in range(4)]
