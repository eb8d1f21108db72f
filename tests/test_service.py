"""`serve` and `rollback`, on a scripted runner."""

import json
import os
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

from standins.scripted import ScriptedRunner
from support import FP4, GEMM_TABLE, MOE_KEY, cli, miss, rows, write
from tuner.service.releases import roll_back
from tuner.tuning.start import open_runner


@pytest.fixture(autouse=True)
def runner(monkeypatch):
    scripted = ScriptedRunner(lambda shape, candidate: 5.0 if candidate.params else 9.0)
    monkeypatch.setattr("tuner.service.serve.open_runner", lambda *args, **options: nullcontext(scripted))
    write("job.toml", 'follow = "s.log"', 'out = "served"')
    return scripted


def serve(*sizes, code=0):
    with open("s.log", "a") as log:
        log.writelines(f"{miss(m)}\n" for m in sizes)
    return cli("serve", "job.toml", "--once", code=code)


def published(out="served"):
    return sorted(int(row["M"]) for row in rows(f"{out}/current/{GEMM_TABLE}"))


def status():
    found = json.loads(Path("served/status.json").read_text())
    return found["release"], found["held"], [int(shape["M"]) for shape in found["pending"]]


def test_a_rollback_holds_through_the_same_miss_and_a_restart_until_it_is_lifted():
    serve(16), serve(32)
    cli("rollback", "served")
    assert status() == ("releases/1", True, [])
    assert "rollback holds" in serve(32, 64, code=1).stderr
    serve(code=1)
    assert (published(), status()) == ([16], ("releases/1", True, [32, 64]))
    cli("rollback", "served", "--lift")
    assert status() == ("releases/1", False, [32, 64])
    serve()
    assert (published(), status()) == ([16, 32, 64], ("releases/3", False, []))
    assert "no rollback is in force" in cli("rollback", "served", "--lift", code=2).stderr


def test_a_rollback_holds_through_a_batch_in_flight(runner):
    serve(16), serve(32)
    runner.on_verify = lambda key: roll_back(Path("served")) and {}
    serve(64, code=1)
    assert (published(), status()) == ([16], ("releases/1", True, [64]))


def test_rolling_back_to_a_deleted_release_is_refused():
    serve(16), serve(32)
    shutil.rmtree("served/releases/1")
    assert "has been deleted" in cli("rollback", "served", code=2).stderr
    assert (published(), status()) == ([16, 32], ("releases/2", False, []))


@pytest.mark.parametrize("objection", [{"fault": "wrong"}, {"doubt": "no profiler"}])
def test_an_unproven_shape_fails_the_run_and_holds_back_no_other(runner, objection):
    runner.on_verify = lambda key: objection if key.shape.m == 512 else {}
    serve(16, 512, code=1)
    serve(300, code=1)  # aiter would pad it to 512 too
    assert 512 not in published() and published()[0] == 16


def test_a_shape_of_equal_sizes_and_another_type_holds_back_no_other():
    sizes = "gfx,cu_num," + MOE_KEY + ",family,tile,status,us"
    write("r.csv", sizes, f"sm90,64,4,256,64,4,2,{FP4},made_up,1,ok,2")
    write("shapes.csv", MOE_KEY, f"4,256,64,4,2,{FP4.replace('Silu', 'Nothing')}", f"4,256,64,4,2,{FP4}")
    write("job.toml", 'sources = "shapes.csv"', 'replay = "r.csv"', 'out = "served"')
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tuner.service.serve.open_runner", open_runner)
        cli("serve", "job.toml", "--once", code=1)
    assert [row["act_type"] for row in rows("served/current/tuned_fmoe.csv")] == ["ActivationType.Silu"]


def test_a_pattern_that_matches_nothing_is_named_once():
    assert cli("serve", "job.toml", "--once", code=1).stderr.count("follow matches no file: ./s.log") == 1


def test_brackets_a_tilde_and_a_fifo_do_no_harm(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    job = write("[a] jobs/job.toml", 'follow = "*.log"', 'out = "~/served"')
    write("[a] jobs/s.log", miss(16))
    os.mkfifo("[a] jobs/pipe.log")
    cli("serve", job, "--once")
    assert published("home/served") == [16]


def test_a_recording_among_the_services_own_files_is_refused_and_kept():
    before = write("served/work/trials.csv", "kept").read_text()
    write("job.toml", 'follow = "s.log"', 'out = "served"', 'replay = "served/work/trials.csv"')
    assert "would write over it" in serve(16, code=2).stderr
    assert Path("served/work/trials.csv").read_text() == before


@pytest.mark.parametrize(
    "content", [b"\x1f\x8b\x08\x00garbage" * 9, f"{miss(16)}\n".encode("utf-16"), bytes(range(128, 256)) * 9]
)
def test_once_fails_on_a_log_that_it_cannot_read(content):
    Path("s.log").write_bytes(content)
    assert "s.log" in serve(code=1).stderr


def test_once_reads_a_last_line_without_a_newline():
    Path("s.log").write_text(miss(16))
    serve()
    assert published() == [16]


def test_once_does_not_succeed_when_it_is_stopped(runner):
    def interrupt(key):
        raise KeyboardInterrupt

    runner.on_verify = interrupt
    serve(16, code=130)
    assert status() == (None, False, [16])


def test_a_miss_that_a_prompt_quotes_is_not_tuned():
    prefixes = ("(Worker_TP1 pid=7) ", "[2026-08-01 10:00:00 TP7] ", "2026-08-01T10:00:00.1Z stderr F ", "web-1  | ")
    quotes = ("INFO Received request 1: prompt: '{}'", '{{"role": "user", "content": "why?\\n{}"}}', "user says {}")
    own = [prefix + miss(16 << i) for i, prefix in enumerate(prefixes)]
    write("s.log", *(quote.format(miss(512)) for quote in quotes), quotes[0].format(miss(16)), *own)
    serve()
    assert published() == [16, 32, 64, 128]


def test_nothing_is_published_on_top_of_a_deleted_release():
    serve(16)
    shutil.rmtree("served/releases/1")
    assert "the current release has been deleted" in serve(32, code=2).stderr
    os.unlink("served/current")
    serve()
    assert published() == [16, 32]


def test_a_switch_that_is_cut_off_between_its_links_is_completed():
    serve(16), serve(32)
    symlink_to = Path.symlink_to

    def cut_off(path, target):
        if path.name == ".previous.link":
            raise OSError(5, "cut off")
        symlink_to(path, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "symlink_to", cut_off)
        serve(64, code=2)
    cli("rollback", "served")
    assert published() == [16, 32] and os.readlink("served/previous") == "releases/3"


def test_a_hit_is_tuned_though_our_padded_row_would_serve_it():
    serve(16)
    write("s.log", "shape is M:4, N:64, K:256, found padded_M: 4, N:64, K:256 is tuned on cu_num = 256 in a4w4.csv")
    serve()
    assert published() == [4, 16]
