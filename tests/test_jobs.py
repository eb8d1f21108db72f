"""regen, serve and rollback."""

import gzip
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

import standins
from support import (
    GEMM_TABLE,
    ROOT,
    cli,
    cli_json,
    command,
    contents,
    gemm_row,
    miss,
    recording,
    rows,
    run,
    wait_for,
    write,
)
from tuner.service.follow import new_lookups
from tuner.service.jobs import read_job_file
from tuner.tuning.start import read_job_sources

TOY = standins.environment("toy")


def test_regen_tunes_only_what_is_missing_or_stale():
    def stale():
        return json.loads(run("regen", "jobs/job.toml", "--check", "--json", env=TOY, code=1).stdout)["stale"]

    write("jobs/job.toml", 'sources = ["shapes.csv"]', 'spaces = "toy.toml"', 'out = "../tuned/{gfx}"', "trials = 3")
    write("jobs/shapes.csv", "tuner_op,M,N,K", "a4w4,16,64,256")
    space, table = write("jobs/toy.toml", "[parameters]", "number = [1, 2]"), Path("tuned/cpu", GEMM_TABLE)
    assert stale() == {"16x64x256": "not tuned yet"} and not Path("tuned").exists()
    run("regen", "jobs/job.toml", env=TOY)
    write(table, table.read_text() + gemm_row())
    before = contents("tuned")
    assert run("regen", "jobs/job.toml", env=TOY).stdout == "1 up to date, 0 stale\n"
    assert contents("tuned") == before

    write("jobs/shapes.csv", "M,N,K", "16,64,256", "32,64,256")  # of the only table that the job has made
    run("regen", "jobs/job.toml", env={**TOY, "TOY_LOG": "binds.log"})
    assert {line.split()[1] for line in Path("binds.log").read_text().splitlines()} == {"32x64x256"}
    assert gemm_row() in table.read_text()

    manifest = Path("tuned/cpu/manifest.json")
    stored = json.loads(manifest.read_text())
    stored["shapes"][0]["conditions"]["triton"] = "1.0"
    manifest.write_text(json.dumps(stored))
    write(table, *(line for line in table.read_text().splitlines() if not line.startswith("cpu,1,32")))
    assert [reason[:14] for reason in stale().values()] == ["triton was 1.0", "its row was ed"]
    write(space, "[parameters]", "number = [1, 9]")
    assert all("search space was" in reason for reason in stale().values())


def test_an_upgrade_of_aiter_makes_rows_stale():
    write("job.toml", 'sources = "16x64x256"', 'out = "out"', "trials = 1")
    run("regen", "job.toml", env=TOY)
    assert (
        "aiter was absent"
        in run("regen", "job.toml", "--check", "--aiter", standins.AITER_TREE, env=TOY, code=1).stdout
    )


def test_a_job_for_another_device_is_checked_here_and_not_tuned():
    write("job.toml", 'sources = "16x64x256"', 'out = "out"', 'device = "gfx942"')
    assert list(cli_json("regen", "job.toml", "--check", code=1)["stale"]) == ["16x64x256"]
    assert "the job is for gfx942" in run("regen", "job.toml", code=2).stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("trails = 3", "did you mean trials?"),
        ('trials = "3"', "a positive whole number"),
        ('time_budget = "x"', "length of time"),
        ("trials = true", "trials must be a positive whole number, not True"),
        ('sampler = "best"', "sampler must be surrogate or tpe or random"),
        ('op = "a5w5"', "op: no operation is called a5w5"),
        ("format = 2", "newer aiter-tuner"),
        ("= 1", "line 2"),
    ],
)
def test_a_bad_job_names_the_cause(line, words):
    said = cli("regen", write("job.toml", 'out = "o"', line), code=2).stderr
    assert "job.toml: " in said and words in said


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/jobs/*.toml")), ids=lambda path: path.stem)
def test_the_shipped_jobs_read(path):
    assert not read_job_sources(read_job_file(path).job).refusals


def test_logs_are_followed_through_growth_rotation_and_truncation():
    positions = {}

    def news():
        nonlocal positions
        misses, positions, _ = new_lookups(["s.log"], positions, False)
        return sorted(request.shape.m for request in misses)

    def append(text):
        with open("s.log", "a") as log:
            log.write(text)

    assert news() == []
    append(f"{miss(1)}\n{miss(2)[:30]}")
    assert (news(), news()) == ([1], [])
    append(f"{miss(2)[30:]}\n{miss(3)}\n")
    os.rename("s.log", "s.log.1")
    append(f"{miss(4)}\n")
    assert news() == [2, 3, 4]
    Path("s.log-20260101.gz").write_bytes(gzip.compress(f"{miss(5)}\n".encode()))
    write("s.log", miss(6), miss(7))
    assert (news(), news()) == ([5, 6, 7], [])


def test_serve_publishes_stops_restarts_and_rolls_back():
    def published():
        return [row["M"] for row in rows(f"served/current/{GEMM_TABLE}")]

    def status():
        return json.loads(Path("served/status.json").read_text())

    write("job.toml", 'follow = ["*.log"]', 'out = "served"', 'poll = "0.1s"')
    write("server.log", miss(20), miss(20, k=100))
    with subprocess.Popen(command("serve", "job.toml"), env=TOY) as service:
        try:
            wait_for(lambda: Path("served/current").exists() and status()["state"] == "idle")
            assert "another run" in run("serve", "job.toml", env=TOY, code=2).stderr
        finally:
            service.send_signal(signal.SIGTERM)
    assert (service.returncode, status()["state"], published()) == (0, "stopped", ["32"])
    assert "multiple of 64" in status()["failed"][0]["cause"]

    write("runtime.log", miss(30), miss(3))
    run("serve", "job.toml", "--once", env={**TOY, "TOY_LOG": "binds"}, code=1)  # K = 100 fails again
    assert {line.split()[1] for line in Path("binds").read_text().splitlines()} == {"16x64x256"}
    assert published() == ["16", "32"] and "releases/2" in Path("served/current/env.sh").read_text()
    cli("rollback", "served")
    assert published() == ["32"]


def test_serve_does_not_publish_a_row_that_fails_verification():
    write("job.toml", 'sources = "16x64x256"', 'out = "served"', 'families = "aiter_asm"')
    env = standins.environment("gfx950", standins.AITER_TREE, STANDIN_IGNORES_ROWS="1")
    assert "is not published: ignored" in run("serve", "job.toml", "--once", env=env, code=1).stderr
    assert not Path("served/current").exists()


def test_the_report_is_one_page_in_which_text_stays_text():
    path = recording("r.csv")
    path.write_text(path.read_text().replace("made_up", "<script>x"))
    cli("tune", "--replay", path, "--exhaustive")
    cli("report", "out")
    page = Path("out/report.html").read_text()
    assert all(words in page for words in ("Replayed", "64x4096x1024: 16 of 192", "&lt;script&gt;x", "<circle"))
    assert not any(words in page for words in ("<script", "http", "src="))
