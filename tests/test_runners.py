"""One suite for every runner, and then what the local and Ray runners do when GPUs and nodes fail."""

import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace

import psutil
import pytest

import standins
from standins.paper import PaperGpus
from standins.toy import Toy, toy
from support import GEMM_HEADER, GEMM_TABLE, gemm_row, rows, run, wait_for, write
from tuner.core.outcomes import Measured, status
from tuner.core.settings import Settings
from tuner.core.table import Key
from tuner.deploy.overlay import make_overlay
from tuner.deploy.server import Server
from tuner.measure import interface
from tuner.measure.proof import claims_of
from tuner.ops.gemm.a4w4.table import A4w4Shape
from tuner.runners.gpus import objection_to
from tuner.runners.local import LocalRunner, RunnerConfig
from tuner.runners.replay import ReplayRunner
from tuner.support.errors import SetupError
from tuner.tables.directory import Tuned

SHAPE = A4w4Shape(32, 64, 256)
CONFIG = RunnerConfig(Settings(timeout_s=3), family_types=(Toy,))
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "PYTHONPATH": standins.environment("")["PYTHONPATH"]}
STATUSES = {
    "good": "ok",
    "partial": "wrong",
    "raises": "unsupported",
    "trips_our_code": "internal_error",
    "segfault": "crashed",
    "hang": "timed_out",
}
LOGGED = {"raises": "RuntimeError: This GEMM is not", "trips_our_code": "in round_trip", "segfault": "in string_at"}
RUNNERS = [
    pytest.param("local", marks=pytest.mark.xdist_group("local")),
    pytest.param("ray", marks=[pytest.mark.xdist_group("ray"), pytest.mark.cluster]),
    pytest.param("replay", marks=pytest.mark.xdist_group("replay")),
]


def paper_config(tmp_path, **options):
    return replace(CONFIG, device_worker=PaperGpus(tmp_path, **options))


def run_all(runner, count):
    with ThreadPoolExecutor(runner.slots) as threads:
        return list(threads.map(lambda number: runner.run(SHAPE, toy("good", number)), range(count)))


class TestConformance:
    @pytest.fixture(scope="class", params=RUNNERS)
    @classmethod
    def runner(cls, request, tmp_path_factory):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in NO_GPU.items():
                patch.setenv(name, value)
            if request.param == "replay":
                lines = [f"cpu,1,32,64,256,toy,{kind},1,{word},100" for kind, word in STATUSES.items()]
                header = "gfx,cu_num,M,N,K,family,kind,number,status,us"
                path = write(
                    tmp_path_factory.mktemp("replay") / "r.csv", header, *lines, "cpu,1,32,64,256,toy,slow,1,ok,1000"
                )
                runner = ReplayRunner(path, 0.05)
            elif request.param == "ray":
                from tuner.runners.ray import RayRunner

                runner = RayRunner("local", CONFIG)
            else:
                runner = LocalRunner(CONFIG)
            with closing(runner):
                yield runner

    def test_it_describes_its_machine(self, runner):
        assert (runner.machine.device.gfx, runner.devices, list(runner.families)) == ("cpu", 1, ["toy"])

    @pytest.mark.parametrize("kind", STATUSES)
    def test_a_failure_is_typed_and_costs_one_trial(self, runner, kind, caplog):
        caplog.set_level(logging.DEBUG, "tuner")
        assert status(runner.run(SHAPE, toy(kind, 1))) == STATUSES[kind]
        if runner.mode == "live":
            assert LOGGED.get(kind, "") in caplog.text
            assert ("an error in aiter-tuner itself" in caplog.text) == (kind == "trips_our_code")
        assert runner.run(SHAPE, toy("good", 1)).us == pytest.approx(100, rel=0.01)

    def test_an_audit_passes_only_a_sound_kernel(self, runner):
        assert runner.audit(SHAPE, toy("good", 1)) is None
        assert status(runner.audit(SHAPE, toy("partial", 1))) == "wrong"

    def test_a_race_answers_in_order_or_fails_whole(self, runner):
        assert [round(time.us) for time in runner.race(SHAPE, [toy("slow", 1), toy("good", 1)])] == [1000, 100]
        assert status(runner.race(SHAPE, [toy("good", 1), toy("partial", 1)])) == "wrong"

    def test_it_works_again_after_a_cancel(self, runner):
        with ThreadPoolExecutor() as threads:
            threads.submit(runner.run, SHAPE, toy("hang", 1))
            runner.cancel()
        runner.resume()
        assert isinstance(runner.run(SHAPE, toy("good", 1)), Measured)

    def test_it_verifies_what_it_can_run(self, runner, tmp_path):
        write(tmp_path / GEMM_TABLE, GEMM_HEADER, gemm_row(32, 64, 256, toy("slow", 1)).replace("gfx950,256", "cpu,1"))
        tuned = Tuned.read(tmp_path)
        files, claims = make_overlay(tuned, Server(None)).files(), claims_of(tuned, [Key("cpu", 1, SHAPE)])
        faults = [proof.fault for proof in runner.prove(files, claims)]
        runner.end_proofs()
        assert faults == ["slower than the default"] * (runner.mode == "live")


def test_every_gpu_works_and_none_takes_two_trials_at_once(tmp_path):
    config = paper_config(tmp_path, count=4, seconds=0.02)
    with closing(LocalRunner(config)) as runner:
        assert {outcome.us for outcome in run_all(runner, 40)} == {1, 2, 3, 4}
        assert len({time.us for time in runner.race(SHAPE, [toy("good", n) for n in range(5)])}) == 1
    for calls in map(config.device_worker.calls, range(4)):
        assert [call.replace("begin", "end") for call in calls[::2]] == calls[1::2]
    with closing(LocalRunner(replace(config, gpus=2))) as runner:
        assert runner.devices == 2


def test_a_sick_gpu_is_retired_and_no_kernel_is_blamed(tmp_path, caplog):
    with closing(LocalRunner(paper_config(tmp_path, count=2, seconds=0.02, sick=(1,)))) as runner:
        assert {status(outcome) for outcome in run_all(runner, 20)} == {"ok"}
        assert status(runner.run(SHAPE, toy("segfault"))) == "crashed"
    assert "GPU 1 is retired" in caplog.text and "GPU 0 is retired" not in caplog.text


def test_a_worker_that_outlives_sigkill_costs_its_gpu_and_does_not_hang_the_run(tmp_path, monkeypatch, caplog):
    seconds = {(SHAPE, toy("hang")): 3600.0, (SHAPE, toy()): 0.0}
    config = replace(paper_config(tmp_path, count=2, seconds=seconds), settings=Settings(timeout_s=1))
    with closing(LocalRunner(config)) as runner:
        spared = []
        with monkeypatch.context() as patch:
            patch.setattr("tuner.runners.worker._DYING_LIMIT_S", 0.1)
            patch.setattr("os.killpg", lambda pid, signal: spared.append(psutil.Process(pid)))
            outcome = runner.run(SHAPE, toy("hang"))
        (survivor,) = spared
        survivor.kill()
        assert status(outcome) == "timed_out" and runner.run(SHAPE, toy()).us == 2
    assert f"process {survivor.pid} outlives SIGKILL" in caplog.text and "GPU 0 is retired" in caplog.text


def test_with_no_gpu_left_the_run_stops(tmp_path):
    with (
        closing(LocalRunner(paper_config(tmp_path, sick=(0,)))) as runner,
        pytest.raises(SetupError, match="no working device"),
    ):
        run_all(runner, 3)


def test_gpus_that_differ_or_do_not_open_are_left_out(tmp_path, caplog):
    with closing(LocalRunner(paper_config(tmp_path, count=4, names={1: "other"}, dead=(2,)))) as runner:
        assert runner.devices == 2
    assert "GPU 1 is left out" in caplog.text and "GPU 2 is left out" in caplog.text


def test_a_gpu_that_another_process_computes_on_is_left_out(tmp_path, caplog):
    with closing(LocalRunner(paper_config(tmp_path, count=2, shared={0: 10**6}))) as runner:
        assert [runner.run(SHAPE, toy("good", 1)).us for _ in range(2)] == [2.0, 2.0]  # the time of GPU 1
    assert "GPU 0 is retired" in caplog.text and "another process computes on GPU 0" in caplog.text


def test_the_last_gpu_is_waited_for_and_then_the_run_stops(tmp_path, caplog, monkeypatch):
    with closing(LocalRunner(paper_config(tmp_path, shared={0: 1}))) as runner:
        assert isinstance(runner.run(SHAPE, toy("good", 1)), Measured) and "waiting up to" in caplog.text
    monkeypatch.setattr(interface, "WAIT_S", 0.05)
    with closing(LocalRunner(paper_config(tmp_path, shared={0: 10**6}))) as runner, pytest.raises(SetupError):
        runner.run(SHAPE, toy("good", 1))


@pytest.mark.cluster
@pytest.mark.xdist_group("ray nodes")
def test_a_lost_nodes_trials_are_requeued_and_another_kind_of_node_is_left_out(tmp_path, monkeypatch, caplog):
    import ray
    from ray.cluster_utils import Cluster

    from tuner.runners.ray import RayRunner
    from tuner.runners.ray_cluster import kept_private

    monkeypatch.setenv("PYTHONPATH", NO_GPU["PYTHONPATH"])
    with kept_private():
        cluster = Cluster()
        try:
            nodes = []
            for name in ("paper", "paper", "other", "forbidden"):
                monkeypatch.setenv("PAPER_NAME", name)
                if name == "forbidden":  # Ray heeds one vendor's variable, and assigns GPU 0 in spite of the other's
                    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "5")
                nodes.append(
                    cluster.add_node(num_cpus=1, num_gpus=1, node_ip_address="127.0.0.1", include_dashboard=False)
                )
            monkeypatch.delenv("HIP_VISIBLE_DEVICES")
            config = paper_config(tmp_path, seconds=0.2)
            with closing(RayRunner(cluster.address, config)) as runner, ThreadPoolExecutor() as threads:
                assert runner.devices == 2
                outcomes = threads.submit(run_all, runner, 16)
                wait_for(lambda: len(config.device_worker.calls(0)) > 4)
                cluster.remove_node(nodes[1])
                assert [status(outcome) for outcome in outcomes.result()] == ["ok"] * 16
        finally:
            ray.shutdown()
            cluster.shutdown()
    assert "a GPU was lost" in caplog.text and "differs from the rest: other" in caplog.text
    assert "GPU 0, which HIP_VISIBLE_DEVICES=5 does not allow" in caplog.text


@pytest.mark.parametrize(
    ("node", "user", "words"),
    [
        ({"HIP_VISIBLE_DEVICES": "1"}, {}, None),
        ({"HIP_VISIBLE_DEVICES": "1"}, {"CUDA_VISIBLE_DEVICES": ""}, None),
        ({"HIP_VISIBLE_DEVICES": "1", "ROCR_VISIBLE_DEVICES": "6,7"}, {"ROCR_VISIBLE_DEVICES": "6,7"}, None),
        ({"HIP_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "4,11"}, {}, "CUDA_VISIBLE_DEVICES=4,11"),
        ({"HIP_VISIBLE_DEVICES": "1"}, {"HIP_VISIBLE_DEVICES": "0"}, "HIP_VISIBLE_DEVICES=0"),
        ({"HIP_VISIBLE_DEVICES": "1"}, {"ROCR_VISIBLE_DEVICES": "1"}, "without ROCR_VISIBLE_DEVICES=1"),
    ],
)
def test_a_gpu_that_ray_assigns_has_to_be_allowed_by_every_variable(node, user, words):
    objection = objection_to("1", node, user)
    assert words in objection if words else objection is None


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.cluster
def test_a_private_ray_keeps_to_loopback_and_the_users_gpus_and_dies_with_its_owner(tmp_path):
    script = """
import logging, time
from pathlib import Path
from standins.paper import PaperGpus
from standins.toy import Toy
from tuner.runners import gpus, local
from tuner.tuning import start
from tuner.tuning.job import Job
from tuner.core import machine
machine.may_have_gpu, gpus.count_gpus = lambda: True, lambda: 2
start.RunnerConfig = lambda *_: local.RunnerConfig(family_types=[Toy], device_worker=PaperGpus(Path.cwd(), 2))
logging.getLogger("tuner").addHandler(logging.FileHandler("log"))
logging.getLogger("tuner").setLevel("DEBUG")
with start.open_runner(Job(Path(), ray="local")):
    Path("ready").touch()
    time.sleep(3600)
"""
    env = {name: value for name, value in standins.environment("").items() if "VISIBLE_DEVICES" not in name}
    with subprocess.Popen(
        [sys.executable, "-c", script], env={**env, "FRESH_PYTHON": "1", "ROCR_VISIBLE_DEVICES": "4,6"}
    ) as owner:
        try:
            wait_for(lambda: (tmp_path / "ready").exists() or owner.poll() is not None)
            children = psutil.Process(owner.pid).children(recursive=True)
            commands, listening = [], set()
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    commands += child.cmdline()
                    listening |= {c.laddr.ip for c in child.net_connections() if c.status == psutil.CONN_LISTEN}
        finally:
            owner.kill()
    wait_for(lambda: all(map(is_gone, children)), seconds=30)
    assert listening and listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not any("dashboard.py" in word for word in commands)
    opened = sorted(line for line in (tmp_path / "log").read_text().splitlines() if line.startswith("paper GPU"))
    assert opened == [f"paper GPU {gpu} is open, with {{'ROCR_VISIBLE_DEVICES': '4,6'}}" for gpu in (0, 1)]


@pytest.mark.cluster
def test_tune_on_ray_writes_verified_tables():
    done = run("tune", SHAPE, "--ray", "local", env=standins.environment("toy"))
    assert "yes" in done.stdout and len(rows(f"out/{GEMM_TABLE}")) == 1


def test_no_worker_outlives_its_parent(tmp_path):
    script = f"""
from pathlib import Path
from standins.paper import PaperGpus
from standins.toy import Toy, toy
from tuner.runners.local import LocalRunner, RunnerConfig
gpus = PaperGpus(Path({str(tmp_path)!r}), 3, 3600.0)
LocalRunner(RunnerConfig(family_types=[Toy], device_worker=gpus)).run(None, toy())
"""
    with subprocess.Popen([sys.executable, "-c", script], env=standins.environment("")) as parent:
        wait_for((tmp_path / "gpu0").exists)
        workers = psutil.Process(parent.pid).children()
        parent.kill()
    assert len(workers) == 3
    wait_for(lambda: all(map(is_gone, workers)))
