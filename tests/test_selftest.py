"""`selftest`, on sound machines and on ones with planted faults."""

import json
import os
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

import standins
from standins import planted
from support import cli, cli_json, run
from tuner.aiter.tree import AiterTree
from tuner.core.machine import Device, Machine, cpu_device
from tuner.core.outcomes import Failed, Fault
from tuner.measure import timing
from tuner.measure.proof import SLOWER
from tuner.ops.registry import aiter_operations, families_on, family_types
from tuner.runners.local import LocalRunner, RunnerConfig
from tuner.search.spaces import load_spaces
from tuner.selftest import checks, report
from tuner.selftest.checks import Check, Verdict, check_machine, check_timers, sample
from tuner.support.errors import SetupError

PLANTED = {
    "planted_unlucky": ("pass", "1 of 2 candidates were rejected"),
    "planted_slower": ("pass", "verified by table"),
    "planted_wrong": ("fail", "all 2 candidates are wrong"),
    "planted_buggy": ("fail", "internal_error"),
    "planted_unbuilt": ("fail", "build_failed (aiter could not build module_gemm)"),
    "planted_ignored": ("fail", "verify: ignored"),
    "planted_wrong_once_deployed": ("fail", "verify: wrong"),
    "planted_doubted": ("cannot tell", "verify: it shows no name"),
    "planted_empty": ("cannot tell", "no candidate for any small shape"),
}


def archived(path="selftest.zip"):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


def test_on_the_cpu_our_families_pass_each_planted_fault_is_found_and_no_secret_is_archived(monkeypatch):
    def prove(runner, files, claims, real=LocalRunner.prove):
        changes = {"planted_doubted": {"doubt": "it shows no name"}, "planted_slower": {"fault": SLOWER}}
        return [replace(p, **changes.get(p.ran.partition("/")[0], {})) for p in real(runner, files, claims)]

    types = [family for family in family_types() if family.name != "triton_moe"]  # it alone takes as long as the rest
    monkeypatch.setattr(LocalRunner, "prove", prove)
    monkeypatch.setattr(report, "RunnerConfig", partial(RunnerConfig, family_types=(*types, *planted.FAMILIES)))
    os.environ.update(
        CUDA_VISIBLE_DEVICES="",
        HF_TOKEN="hf_hunter2hunter2",
        AITER_API_KEY="key-hunter2",
        HSA_MIRROR="https://me:hunter2@mirror.example",
        UNRELATED="nobody's business",
    )
    found = cli_json("selftest", code=1)

    by_name = {check["name"]: check for check in found["checks"]}
    for name, (verdict, words) in PLANTED.items():
        assert (by_name[name]["verdict"], words in by_name.pop(name)["detail"]) == (verdict, True), found["checks"]
    ours = {name for name, family in families_on(Machine(cpu_device()), types).items() if not family.unavailable()}
    assert {name for name, check in by_name.items() if check["verdict"] != "skipped"} == {"device", "wall timer", *ours}
    assert {check["verdict"] for check in by_name.values()} == {"pass", "skipped"}, by_name

    files = archived()
    assert list(Path().iterdir()) == [Path("selftest.zip")]
    assert files.keys() >= {
        "report.txt",
        "report.json",
        "run.log",
        "trials.csv",
        *(op.table.file_name for op in aiter_operations()),
    }
    assert "error: no such type" in files["run.log"] and "Traceback" in files["run.log"]
    assert "[secret]" in files["run.log"] and not any("hunter2" in text for text in files.values())
    assert "HSA_MIRROR" in files["report.json"] and "UNRELATED" not in files["report.json"]


@pytest.mark.parametrize("fault", [Fault.CRASHED, Fault.TIMED_OUT])
def test_a_crash_or_a_hang_fails_a_family_although_another_candidate_passed(fault):
    trials = [SimpleNamespace(candidate="toy", outcome=Failed(fault, "its cause"))]
    assert checks._judge(SimpleNamespace(entry=True), trials, []) == (Verdict.FAIL, f"toy: {fault.value} (its cause)")


@pytest.mark.parametrize("factor", [0.001, 2])
def test_a_timer_that_is_off_fails(factor, monkeypatch):
    now = SimpleNamespace(s=0.0)
    clock = SimpleNamespace(
        sleep=lambda s: setattr(now, "s", now.s + s), time=lambda: now.s, perf_counter=lambda: factor * now.s
    )
    monkeypatch.setattr(timing, "time", clock)
    (check,) = check_timers(SimpleNamespace(check_timers=lambda: timing.check_clocks(cpu_device())))
    assert check.verdict is Verdict.FAIL


def test_a_gpu_that_torch_does_not_see_and_an_aiter_that_is_absent_or_broken_fail(monkeypatch):
    def failed(machine):
        return [check.detail for check in check_machine(machine) if check.verdict is Verdict.FAIL]

    monkeypatch.setattr(checks, "may_have_gpu", lambda: True)
    monkeypatch.setattr(checks, "gpu_variables", dict)
    assert "torch sees no GPU" in failed(Machine(cpu_device()))[0]
    assert failed(Machine(Device("gfx950", 256))) == ["AMD's aiter is not installed"]
    assert failed(Machine(Device("gfx950", 256), aiter=object(), aiter_fault="it raises")) == ["it raises"]


def test_on_a_gpu_each_family_gets_a_wide_shape_of_its_own_and_each_source_of_kernels_a_trial():
    machine = Machine(Device("gfx950", 256, warp_size=64), aiter=AiterTree(standins.AITER_TREE), has_flydsl=True)
    families = {name: families_on(machine)[name] for name in ("aiter_asm", "aiter_ck", "triton_gemm", "aiter_moe")}
    spaces, samples = load_spaces(families), {}
    for name, family in families.items():
        samples[name] = sample(family, spaces[name], [taken.shape for taken in samples.values()])
    assert len({found.shape for found in samples.values()}) == 4
    assert {found.shape.sizes[1:3] for found in samples.values()} == {(1024, 1024)}
    assert all(any(source in str(c) for c in samples["aiter_moe"].first) for source in ("moe_ck2stages", "flydsl"))


def test_only_passes_and_skips_exit_0(monkeypatch):
    for verdict, code in ((Verdict.PASS, 0), (Verdict.SKIPPED, 0), (Verdict.UNKNOWN, 1), (Verdict.FAIL, 1)):
        monkeypatch.setattr(report, "_fill", lambda found, *_, v=verdict: found.checks.append(Check("it", v, "why")))
        assert f"1 {verdict.value.lower()}" in cli("selftest", code=code).stdout


@pytest.mark.parametrize(
    ("error", "code"), [(SetupError("no device"), 1), (KeyError("bug"), 1), (KeyboardInterrupt(), 130)]
)
def test_a_run_that_breaks_off_still_leaves_the_archive(error, code, monkeypatch):
    def broken(config):
        raise error

    monkeypatch.setattr(report, "LocalRunner", broken)
    cli("selftest", "--out", "mine.zip", code=code)
    assert not json.loads(archived("mine.zip")["report.json"])["passed"]
    assert ("Traceback" in archived("mine.zip")["run.log"]) == (code == 1)


@pytest.mark.parametrize("args", [("--out", "table.csv"), ("--out", "absent/a.zip"), ("--family", "x"), ("--op", "x")])
def test_bad_arguments_are_refused_before_any_work(args):
    assert "error: " in cli("selftest", *args, code=2).stderr
    assert not list(Path().iterdir())


def test_it_passes_against_aiters_real_python(real):
    found = json.loads(run("selftest", "--json", "--family", "aiter_*", env=real[1]).stdout)
    verdicts = {check["name"]: check["verdict"] for check in found["checks"]}
    assert [verdicts[name] for name in ("aiter", "aiter_asm", "aiter_ck", "aiter_moe")] == ["pass"] * 4
