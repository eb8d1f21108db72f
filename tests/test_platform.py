"""run.log, signals, odd paths, and machines that are not as they should be."""

import logging
import os
import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import tomli

import standins
from support import ROOT, cli, command, fresh, recording, write
from tuner.aiter.tree import AiterTree
from tuner.core.machine import Device, Machine
from tuner.kernels import device
from tuner.ops.gemm.a4w4.table import A4w4Shape
from tuner.ops.registry import aiter_operations, families_on, operations
from tuner.report.roofline import floor, peaks_of
from tuner.runners.local import LocalRunner
from tuner.support import run_log as logs
from tuner.support.errors import InputError
from tuner.tuning.job import Job
from tuner.tuning.start import open_runner
from tuner.workload.sources import typed_shape

GFX950 = Device("gfx950", 256, "stand-in", "cpu")
log = logging.getLogger("tuner.test")


def replayed(*args, code=0):
    return cli("tune", "--replay", recording("r.csv", [(16, 512)]), "--trials", 2, *args, code=code)


def test_each_run_adds_to_the_log_and_a_failure_points_to_it():
    assert "run.log" not in replayed().stderr
    assert "out/run.log" in replayed("16x512x1024", "32x32x256", code=1).stderr
    assert Path("out/run.log").read_text().count(" tuner: aiter-tuner ") == 2


def test_the_log_is_bounded_and_keeps_the_latest(monkeypatch):
    monkeypatch.setattr(logs, "MOST_BYTES", 1000)
    monkeypatch.setattr(logs.log, "handlers", [])  # pytest cannot report the lone surrogate below
    monkeypatch.setattr(logs.log, "propagate", False)
    with logs.run_log(Path()):
        for number in range(200):
            log.debug("line %d of caf\udce9", number)
    assert {path.name: path.stat().st_size < 1100 for path in Path().iterdir()} == {"run.log": True, "run.log.1": True}
    assert "line 199 of caf" in Path("run.log").read_text()


def test_the_log_has_what_came_before_it_and_the_traceback_of_a_bug_but_not_a_refusal(monkeypatch):
    monkeypatch.setattr(logs.log, "handlers", [logs.Backlog()])
    with pytest.raises(InputError), logs.run_log(Path()):
        raise InputError
    assert not Path("run.log").exists()
    logs.log.addHandler(logs.Backlog())
    log.warning("early")
    with pytest.raises(KeyError), logs.run_log(Path()):
        raise KeyError("a bug")
    assert re.search("early.*Traceback.*a bug", Path("run.log").read_text(), re.DOTALL)


def test_a_users_own_run_log_is_left_alone():
    write("out/run.log", "a server's")
    assert "is not ours" in replayed().stderr
    assert Path("out/run.log").read_text() == "a server's\n" and Path("out/state/run.log").stat().st_size


def pretend(monkeypatch, machine):
    monkeypatch.setattr(LocalRunner, "_open_devices", lambda self: (machine, []))


@pytest.mark.parametrize("statement", ["raise ImportError('libamdhip64.so is gone')", "exit('libamdhip64.so is gone')"])
def test_an_aiter_that_does_not_import_ends_tune_and_doctor_with_its_error(statement, monkeypatch):
    write("tree/aiter/__init__.py", statement.replace("exit", "raise SystemExit"))
    write("tree/aiter/fused_moe.py")
    monkeypatch.syspath_prepend(Path("tree").resolve())
    monkeypatch.setattr(device, "detect_device", lambda: GFX950)
    pretend(monkeypatch, device.describe_machine())
    for args in (["tune", "16x64x256"], ["doctor"]):
        assert re.search(r"error: aiter is installed .* libamdhip64.so is gone", cli(*args, code=1).stderr)
    assert not list(Path("out").glob("*.csv"))


def test_doctor_lists_the_operations_and_what_the_search_lacks(monkeypatch):
    pretend(monkeypatch, Machine(GFX950, aiter=AiterTree(standins.AITER_TREE)))
    monkeypatch.setattr(operations()[0].families[0], "warnings", lambda self: ["its catalogue is torn"])
    said = cli("doctor")
    assert (
        all(op.table.variable in said.stdout for op in aiter_operations()) and "VLLM_TUNED_CONFIG_FOLDER" in said.stdout
    )
    assert "warning: its catalogue is torn" in said.stderr


def test_with_an_old_triton_the_native_families_stay_and_the_others_say_why_not(monkeypatch, caplog):
    new = Machine(GFX950, {"triton": "3.10.0"}, AiterTree(standins.AITER_TREE))
    old = replace(new, versions={"triton": "3.4.0+rocm7.0.0"})
    usable = [name for name, family in families_on(new).items() if not family.unavailable()]
    causes = {name: families_on(old)[name].unavailable() for name in usable}
    assert {name for name in usable if causes[name]} == {name for name in usable if "triton" in name}
    assert set(causes.values()) == {None, "needs Triton 3.6 or later, and this is 3.4.0+rocm7.0.0"}
    pretend(monkeypatch, old)
    with open_runner(Job(Path())):
        assert "Triton families are left out" in caplog.text


def test_peaks_follow_the_architecture_the_cus_and_the_operands():
    def compute_us(text, gfx, cu_num):
        return floor(typed_shape(f"{text}:8192x8192x8192"), peaks_of(gfx, cu_num)).compute_us

    assert peaks_of("gfx950", 256, "AMD Radeon Graphics") == peaks_of("gfx950", 256, "AMD Instinct MI355X")
    times = [compute_us(op, "gfx950", 256) for op in ("a4w4", "a8w8", "bf16")]
    assert times == pytest.approx([109.2, 218.5, 436.9], rel=1e-3)
    assert compute_us("a8w8", "gfx942", 80) == pytest.approx(compute_us("a8w8", "gfx942", 304) * 304 / 80)
    slow, fast = (floor(A4w4Shape(1, 8192, 8192), peaks_of("sm90", 132, name)) for name in ("H100 80GB HBM3", "H200"))
    assert slow.memory_us > fast.memory_us and peaks_of("cpu", 1) is None


def test_no_page_or_message_advises_a_pip_command_that_can_replace_torch():
    texts = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("tuner/**/*.py")]
    advised = {found for path in texts for found in re.findall(r"pip3? install ([^\s`\"]+)", path.read_text())}
    assert advised <= {"optuna-dashboard", "ray", "--no-deps"}


INTERRUPTED_IMPORT = """
import os, runpy, signal, sys
class Finder:
    def find_spec(self, name, *_):
        if name == sys.argv[-1]:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise ImportError("initialization failed") from None
sys.meta_path.insert(0, Finder())
runpy.run_module("tuner", run_name="__main__")
"""


@pytest.mark.parametrize("module", ["typer", "tuner.report.page"])
def test_ctrl_c_during_an_import_leaves_no_traceback(module):
    args = [sys.executable, "-c", INTERRUPTED_IMPORT, "report", module]
    done = subprocess.run(args, env=fresh(), capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (128 + signal.SIGINT, "")


def test_a_directory_whose_name_is_not_utf_8_is_printed_and_sourced_as_it_is():
    name = os.fsdecode(b"caf\xe9")
    args = command("tune", "--replay", recording("r.csv", [(16, 512)]), "--trials", 2, "--out", name)
    env = standins.environment("", PYTHONIOENCODING="utf-8:strict")
    done = subprocess.run(args, env=env, capture_output=True, check=False)
    assert done.returncode == 0 and b"Traceback" not in done.stderr, done.stderr
    advice = re.search(rb"source .*", done.stdout)[0]
    subprocess.run([b"bash", b"-c", advice + b' && test -f "$AITER_CONFIG_GEMM_A4W4"'], check=True)


def test_no_way_of_installing_names_a_triton_or_a_version_of_torch():
    project = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [text for texts in project["optional-dependencies"].values() for text in texts]
    assert not [text for text in project["dependencies"] if re.search("torch|triton", text)]
    assert {text for text in extras if re.search("torch|triton", text)} == {"torch"}


@pytest.mark.parametrize(
    ("missing", "version", "words"),
    [("torch", "", "needs torch"), ("triton", "2.9.0", "needs Triton"), ("", "2.1.0+rocm5.6", "this is 2.1.0")],
)
def test_torch_and_triton_are_checked_when_they_are_used(monkeypatch, missing, version, words):
    monkeypatch.setattr("tuner.core.versions.find_spec", lambda name: name != missing)
    monkeypatch.setattr("tuner.core.versions.installed_versions", lambda tree: {"torch": version})
    assert words in cli("tune", "16x64x256", code=1).stderr
