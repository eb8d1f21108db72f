import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import standins
from standins.soak import soak, stored
from support import GEMM_TABLE, cli, command, contents, recording, rows, run, wait_for, write
from tuner.tuning.output import held


@pytest.mark.cluster
def test_a_short_soak_loses_nothing(tmp_path):
    found = soak(tmp_path, shapes=2, trials=20, kills=3)
    assert (found.kills, found.statuses.total()) == (3, 40)
    assert found.statuses["crashed"] and found.statuses["wrong"] and found.table_reads
    assert (found.lost, found.torn, found.faulty_winners) == (0, 0, 0)
    assert found.repeated <= found.kills


def test_ctrl_c_writes_what_is_validated_and_the_same_command_goes_on():
    space = write("toy.toml", "[parameters]", f"number = {list(range(60))}")
    args = ("tune", "16x64x256", "--space", space, "--trials", 60)
    slow = standins.environment("toy", TOY_DELAY="0.3")
    with subprocess.Popen(command(*args), env=slow, stdout=subprocess.PIPE, text=True) as tuner:
        wait_for(lambda: len(stored(Path("out"))) > 3)
        tuner.send_signal(signal.SIGINT)
        assert "Interrupted" in tuner.communicate()[0]
    assert tuner.returncode == 130
    assert len(rows(f"out/{GEMM_TABLE}")) == 1 and 3 <= len(rows("out/trials.csv")) < 60
    run(*args, env=standins.environment("toy"))
    assert len(set(stored(Path("out")))) == len(stored(Path("out"))) == 60


@pytest.mark.parametrize("keeps_state", [True, False])
def test_a_full_disk_leaves_the_old_tables_whole(keeps_state):
    sizes = [(16 * m, 512) for m in range(1, 9)]
    cli("tune", "16x512x1024", "--replay", recording("r.csv", sizes), "--trials", 2)
    before, args = Path("out", GEMM_TABLE).read_bytes(), ("tune", "--replay", "r.csv", "--trials", 3)
    if keeps_state:  # then the journal is too large already
        cli(*args, "--out", "other")
        shutil.copytree("other/state", "out/state", dirs_exist_ok=True)
    limit = len(before) + 100 if keeps_state else Path("out/state/journal.log").stat().st_size + 2000
    done = run(*args, code=2, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)))
    assert "error: out/" in done.stderr and ": File too large" in done.stderr
    assert Path("out", GEMM_TABLE).read_bytes() == before and not list(Path("out").glob(".*"))
    cli(*args)
    assert len(rows(f"out/{GEMM_TABLE}")) == 8


def test_a_second_run_on_the_directory_is_refused():
    with held(Path("out")):
        assert "another run is using this directory" in run("tune", "--replay", recording("r.csv"), code=2).stderr


def test_state_from_other_conditions_is_not_reused():
    path = recording("r.csv", [(16, 512)])
    cli("tune", "--replay", path, "--trials", 3)
    path.write_text(path.read_text().replace(",ok,", ",crashed,"))
    assert "no candidate passed" in cli("tune", "--replay", path, "--trials", 3, code=1).stdout


def test_a_damaged_table_stops_the_run_and_stays_as_it_is():
    cli("tune", "--replay", recording("r.csv"), "--trials", 2)
    with open(f"out/{GEMM_TABLE}", "a") as table:
        table.write("sm90,64,oops\n")
    before = contents("out")
    assert f"{GEMM_TABLE}:5: M must be" in cli("tune", "--replay", "r.csv", code=2).stderr
    assert contents("out") == before
