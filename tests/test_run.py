"""`run`: the overlay that it makes, and the command that it becomes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import standins
from standins.scripted import times
from support import (
    ASM,
    GEMM_HEADER,
    GEMM_TABLE,
    MOE_TABLE,
    cli,
    command,
    contents,
    fresh,
    gemm_row,
    rows,
    run,
    tree_with,
    write,
)
from test_aiter_moe import ASK, DEEPSEEK, asked_for, family_of, offered, stages_of, write_rows
from tuner.aiter.tree import TRITON_CONFIGS, AiterTree
from tuner.core.candidate import Candidate
from tuner.core.machine import Device, Machine
from tuner.core.table import Key, Table
from tuner.deploy import cache
from tuner.deploy.delivery import delivered
from tuner.deploy.overlay import NO_AITER
from tuner.ops.gemm.a4w4.aiter_triton import Afp4wfp4
from tuner.ops.gemm.a4w4.table import A4w4Shape
from tuner.ops.registry import op_of
from tuner.report.delivery import delivery_line
from tuner.tables.directory import Tuned
from tuner.tables.manifest import Entry, Manifest
from tuner.tables.writing import write_tuned

VARIABLE = "AITER_CONFIG_GEMM_A4W4"


@pytest.fixture
def tree(use, monkeypatch):
    """An aiter with a row at M = 64, on a gfx950; and in out/ only the files that users commit, with a row at 16."""
    tree = tree_with(gemm_row(64, 512, 1024, ASM("64x128")))
    runner = use(times(t32x128=5.0), tree=tree)
    runner.machine = Machine(runner.machine.device, {"aiter": AiterTree(tree).version()}, AiterTree(tree))
    cli("tune", "16x512x1024", "--out", "whole")
    shutil.copytree("whole", "out", ignore=shutil.ignore_patterns("deploy", "env.sh", "state", "trials.csv", "*.log"))
    monkeypatch.setenv("PATH", standins.environment("")["PATH"])
    return tree


def served(tree, directory="out"):
    """The line, and the tile at each M of our layer in the table that the server is given."""
    with delivered(Path(directory), tree and AiterTree(tree), os.environ, None) as (delivery, _):
        path = delivery.variables.get(VARIABLE)
        found = {
            int(r["M"]): r["kernelName"].rpartition("_")[2][:-1] for r in (path and rows(path)) or () if r["N"] == "512"
        }
        return delivery_line(delivery), found


def overlays():
    return sorted(Path("cache/aiter-tuner/overlays").iterdir())


def test_the_command_gets_our_rows_over_aiters_and_its_words_streams_and_status_are_its_own(tree):
    odd = "my $(touch ran) 'a' \"b\""
    before = contents(Path("out").rename(odd))
    script = write("a b/serve.sh", "#!/bin/sh", f'printf "%s\\n" "${VARIABLE}" "$X" "$@" $PPID; cat; exit 7')
    script.chmod(0o700)
    done = run("run", odd, "--aiter", tree, "--", "X=1 2", script, odd, "--strict", "--", code=7, input="typed")
    table, *rest = done.stdout.splitlines()
    assert rest == ["1 2", odd, "--strict", "--", str(os.getpid()), "typed"] and not Path("ran").exists()
    assert done.stderr == "aiter-tuner: 1 row applies on gfx950 with 256 CU; left out: none\n"
    assert [row["M"] for row in rows(table) if row["N"] == "512"] == ["16", "64"] and contents(odd) == before


def test_no_slow_library_is_imported_and_the_command_ignores_only_the_signals_that_we_were_told_to(tree):
    def ignored(*words):
        options = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_IGN), "env": fresh(), "text": True}
        return subprocess.run([*words, "grep", "SigIgn", "/proc/self/status"], capture_output=True, **options)

    done = ignored(sys.executable, "-X", "importtime", "-m", "tuner", "run", "out", "--aiter", tree, "--")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported and not imported & {"torch", "triton", "pandas", "optuna", "scipy", "numpy"}
    assert done.stdout == ignored().stdout != ""


def test_the_users_table_stays_whether_it_is_set_in_the_shell_or_in_the_command(tree, monkeypatch):
    mine = write("mine.csv", GEMM_HEADER, gemm_row(128, 512, 1024, ASM("256x256")))
    done = run("run", "out", "--aiter", tree, "--", "env", f"{VARIABLE}={mine}", "printenv", VARIABLE)
    assert [row["M"] for row in rows(done.stdout.strip())] == ["16", "128"]
    monkeypatch.setenv(VARIABLE, str(mine))
    assert served(tree)[1] == {16: "32x128", 128: "256x256"}
    write(mine, GEMM_HEADER, gemm_row(16, 512, 1024, ASM("256x256"), split=1))
    line, tiles = served(tree)
    assert "never raced against a row of AITER_CONFIG_GEMM_A4W4" in line and tiles == {}


def test_a_shell_that_has_sourced_env_sh_gets_the_rows_that_aiter_has_gained_since(tree):
    write(tree / "aiter/configs/model_configs" / f"new_{GEMM_TABLE}", GEMM_HEADER, gemm_row(256, 512, 1024))
    env = {**os.environ, VARIABLE: str(Path("whole/deploy", GEMM_TABLE).resolve())}
    said = run("run", "whole", "--aiter", tree, "--", "env", env=env).stdout
    table = dict(line.partition("=")[::2] for line in said.splitlines())[VARIABLE]
    assert [row["M"] for row in rows(table) if row["N"] == "512"] == ["16", "64", "256"]


def test_the_aiter_and_the_engine_are_those_of_the_commands_python(tree):
    write("site/sglang/__init__.py")
    write("site/sglang/srt/utils/aiter_tuned_configs/a4w4/m.csv", GEMM_HEADER, gemm_row(256, 512, 1024))
    done = run("run", "out", "--", f"PYTHONPATH={tree}:{Path('site').resolve()}", "printenv", VARIABLE)
    assert [row["M"] for row in rows(done.stdout.strip()) if row["N"] == "512"] == ["16", "64", "256"]


def test_an_aiter_in_the_working_directory_counts_only_for_python_m(tree):
    program = [Path(sys.executable).with_name("aiter-tuner"), "run", Path("out").resolve(), "--", sys.executable]
    for rest, applying in ((("-m", "this"), "1 row"), ((os.devnull,), "0 rows")):
        done = subprocess.run([*program, *rest], cwd=tree, capture_output=True, text=True)
        assert done.stderr.startswith(f"aiter-tuner: {applying} appl")


def upgrade(tree, monkeypatch):
    write(tree / "aiter/_version.py", '__version__ = "9.9.9"')


def another_gpu(tree, monkeypatch):
    monkeypatch.setenv("STANDIN_DEVICE", "gfx950:128")


def a_kernel_gone(tree, monkeypatch):
    write(f"out/{GEMM_TABLE}", GEMM_HEADER, gemm_row(16, 512, 1024, ASM("33x128")))


def rows_that_we_cannot_read(tree, monkeypatch):
    write(tree / "aiter/configs" / GEMM_TABLE, GEMM_HEADER, gemm_row("many"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (upgrade, "1 (stale, as tuned with aiter source"),
        (another_gpu, "on gfx950 with 128 CU; left out: 1 (for gfx950 with 256 CU)"),
        (a_kernel_gone, "1 (aiter has no kernel"),
        (rows_that_we_cannot_read, "1 (the server's own rows"),
    ],
)
def test_a_row_that_does_not_fit_is_left_out_even_of_an_overlay_that_was_warm(tree, monkeypatch, change, words):
    assert served(tree)[1] == {16: "32x128", 64: "64x128"}
    change(tree, monkeypatch)
    line, tiles = served(tree)
    assert line.startswith("0 rows apply") and words in line and tiles == {}
    assert words in cli("run", "out", "--aiter", tree, "--strict", "--", "false", code=1).stderr


def test_without_an_aiter_no_variable_hides_its_rows_and_an_unknown_gpu_is_not_strictly_right(tree, monkeypatch):
    assert served(None) == (f"0 rows apply on gfx950 with 256 CU; left out: 1 ({NO_AITER})", {})
    monkeypatch.setenv("PATH", os.defpath)
    line, tiles = served(tree)
    assert "rocminfo does not say" in line and 16 in tiles
    assert "not started" in cli("run", "out", "--aiter", tree, "--strict", "--", "false", code=1).stderr


@pytest.mark.parametrize(
    ("file", "spoil", "args", "words"),
    [
        (GEMM_TABLE, str, ("gone", "--", "false"), "gone: no such directory"),
        (GEMM_TABLE, str, ("tree", "--", "false"), "no tuned table here"),
        (GEMM_TABLE, str, ("out",), "name the command"),
        (GEMM_TABLE, str, ("out", "--", "no-such-program"), "no-such-program: no such program"),
        (GEMM_TABLE, str, ("out", "--cache", "a:b", "--", "false"), "colon"),
        (GEMM_TABLE, lambda text: text.replace(",16,", ",many,"), ("out", "--", "false"), f"{GEMM_TABLE}:2: M must be"),
        (GEMM_TABLE, lambda text: text[: text.index("32x128E")], ("out", "--", "false"), "cut short"),
        ("manifest.json", lambda text: text[:99], ("out", "--", "false"), "manifest.json: not JSON"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(tree, file, spoil, args, words):
    Path("out", file).write_text(spoil(Path("out", file).read_text()))
    assert words in cli("run", "--aiter", tree, *args, code=2).stderr


def test_a_cache_that_cannot_be_written_names_the_flag(tree):
    assert "--cache" in cli("run", "out", "--aiter", tree, "--cache", write("file") / "x", "--", "false", code=1).stderr


def test_eight_ranks_share_one_overlay_which_is_made_again_if_a_file_of_it_goes(tree):
    words = command("run", "out", "--aiter", tree, "--", "sh", "-c", f'cat "${VARIABLE}"')
    ranks = [subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) for _ in range(8)]
    read = {rank.communicate()[0] for rank in ranks}
    (folder,) = overlays()
    assert read == {(folder / GEMM_TABLE).read_bytes()}
    made = (folder / "overlay.json").stat().st_ino
    assert served(tree)[1] and (folder / "overlay.json").stat().st_ino == made
    (folder / GEMM_TABLE).unlink()
    assert served(tree)[1] == {16: "32x128", 64: "64x128"} and overlays() == [folder]


def test_old_overlays_go_but_not_one_that_a_server_still_uses(tree):
    def start(words, **variables):
        server = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | variables)
        return server, server.stdout.readline()

    # One has lost its variables, as a process that sets its title does. The other holds no file, as under env.sh.
    waiting = ("/bin/sh", "-c", "echo; read line")
    first, _ = start(command("run", "out", "--aiter", tree, "--", "env", "-i", *waiting))
    (held,) = overlays()
    folders = [held.with_name(f"{number:016x}").resolve() for number in range(20)]
    second, _ = start(waiting, AITER_JIT_DIR=str(folders[0]))
    mine = write(held.with_name("mine") / "notes.txt").parent
    for age, folder in enumerate([held, *folders]):
        folder.mkdir(exist_ok=True)
        cache.take_up(folder).close()
        os.utime(folder, (age, age))
    assert {path.name for path in overlays()} == {
        path.name for path in (held, mine, folders[0], *folders[-cache.KEPT :])
    }
    first.communicate(), second.communicate()
    cache.take_up(folders[-1]).close()
    assert len(overlays()) == cache.KEPT + 1


# Asks aiter for a Triton configuration of our layer and of another: here, in a forked worker and in a spawned one.
WORKERS = """
import json, multiprocessing
def ask():
    from aiter.ops.triton.utils.gemm_config_utils import get_gemm_config
    sizes = ((16, 1040), (64, 1040), (16, 64))
    return [get_gemm_config("GEMM-AFP4WFP4", m, n, 2048)[0]["num_stages"] == 7 for m, n in sizes]
if __name__ == "__main__":
    found = [ask()]
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            found.append(pool.apply(ask))
    print(json.dumps(found))
"""
READER = """
import json
from .core import AITER_TRITON_CONFIGS_PATH as ROOT
def get_gemm_config(name, m, n, k):
    for stem in (f"{name}-N={n}-K={k}", "DEFAULT"):
        try: configs = json.load(open(f"{ROOT}/gfx950/triton/gemm/gemm_afp4wfp4/{stem}.json"))
        except OSError: continue
        return configs.get(f"M_LEQ_{m}", configs["any"]), True
"""


def test_aiter_reads_our_triton_file_in_every_worker_and_is_itself_unchanged(any_aiter):
    root, env = any_aiter
    if root == standins.AITER_TREE:
        root = tree_with()
        write(root / "aiter/__init__.py")
        write(root / "aiter/ops/triton/utils/core.py", f"AITER_TRITON_CONFIGS_PATH = {str(root / TRITON_CONFIGS)!r}")
        write(root / "aiter/ops/triton/utils/gemm_config_utils.py", READER)
        env = standins.environment("", root)
    shape, family = A4w4Shape(16, 1040, 2048), Afp4wfp4(Machine(Device("gfx950", 256), aiter=AiterTree(root)))
    ours = Candidate.of(family.name, family.configured(shape).values() | {"num_stages": 7})
    entries = {Key("gfx950", 256, shape): Entry({"device": ""}, 1, "", 1.0, 0.0, "", triton={family.name: str(ours)})}
    write_tuned(Path("out"), Tuned({op_of(shape): Table(op_of(shape).table)}, {}, Manifest(entries=entries)))
    before, env = contents(root), {**env, "PYTHONDONTWRITEBYTECODE": "1"}
    done = run("run", "out", "--strict", "--", sys.executable, write("server.py", WORKERS), env=env)
    assert json.loads(done.stdout.splitlines()[-1]) == [[True, False, False]] * 3
    assert "0 rows and 1 Triton file apply" in done.stderr and contents(root) == before


def test_a_ck_pair_that_aiter_would_replace_is_kept_by_the_overrides(any_aiter):
    root, env = any_aiter
    pair = next(v for v in offered(family_of(root, has_flydsl=False)) if v["kernelName1"].startswith("moe_ck"))
    write_rows(f"out/{MOE_TABLE}", {DEEPSEEK: pair})
    script = textwrap.dedent(f"{ASK}    import json; print(json.dumps(ask({asked_for(DEEPSEEK)})))")
    done = run("run", "out", "--strict", "--", sys.executable, "-c", script, env=env)
    assert json.loads(done.stdout.splitlines()[-1]) == [stages_of(pair)] and "does not take" not in done.stderr
