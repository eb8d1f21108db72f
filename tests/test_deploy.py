"""deploy, env.sh, and what check says about a directory."""

import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from standins import AITER_TREE
from support import (
    ASM,
    GEMM_HEADER,
    GEMM_TABLE,
    MOE_HEADER,
    MOE_TABLE,
    ROOT,
    cli,
    cli_json,
    gemm_row,
    mentions,
    moe_row,
    rows,
    write,
)
from tuner.aiter.tree import AiterTree
from tuner.core.merge import shipped_table
from tuner.deploy.files import write_deployment
from tuner.deploy.server import Server
from tuner.measure.proof import Proof
from tuner.ops.gemm.a4w4.table import A4W4_TABLE
from tuner.ops.registry import operations
from tuner.runners.verifier import Verifier
from tuner.tables.check.directory import directory_findings
from tuner.tables.directory import Tuned
from tuner.tables.writing import write_tuned

VARIABLE = A4W4_TABLE.variable
CASE_16 = ROOT / "tests/cases/16-kernel-newer-than-aiter.csv"


def replayed(out="out"):
    cli("tune", "--replay", write("p.csv", GEMM_HEADER, gemm_row(32)), "-o", out, "--aiter", AITER_TREE)
    return Path(out)


def errors(*args, code=1):
    return [(Path(f["file"]).name, f["cause"]) for f in cli_json("check", *args, code=code)["findings"]]


def test_deploy_and_merge_name_a_row_whose_kernel_this_aiter_lacks():
    table = write(f"out/{GEMM_TABLE}", GEMM_HEADER, "# ours", gemm_row(32), gemm_row(64, name=ASM("33x128")))
    named = f"{table}:4: error: aiter has no kernel"
    done = cli("deploy", "out", "--aiter", AITER_TREE, code=1)
    assert named in done.stderr and done.stderr.count("error") == 1 and "To use" not in done.stdout
    assert named in cli("merge", table, "-o", "m.csv", "--aiter", AITER_TREE, code=1).stdout
    better = write("better.csv", GEMM_HEADER, gemm_row(64))
    assert cli_json("merge", better, table, "-o", "m.csv", "--aiter", AITER_TREE)["findings"] == []


def test_a_row_tuned_for_a_newer_aiter_is_not_deployed_in_silence(any_aiter):
    tree = AiterTree(any_aiter[0])
    cli("tune", "--replay", CASE_16)
    has_kernel = mentions(tree, "aiter/ops/flydsl/mxfp4_gemm1_kernels.py", "_SUPPORTED")
    said = cli("deploy", "out", "--aiter", tree.root, code=0 if has_kernel else 1).stderr
    assert has_kernel or (f"{MOE_TABLE}:2: error" in said and "flydsl_mxmoe_g1_a4w4_32x256x256_nt" in said)


def test_a_deployment_for_another_aiter_or_an_older_table_is_reported(monkeypatch):
    out, newer = replayed(), shutil.copytree(AITER_TREE, "newer")
    cli("deploy", out, "--aiter", AITER_TREE)
    assert errors(out, "--aiter", AITER_TREE, code=0) == errors(out, "--aiter", newer, code=0) == []
    write(f"newer/aiter/configs/model_configs/new_{GEMM_TABLE}", GEMM_HEADER, gemm_row(1, 64), gemm_row(2, 64))
    ((_, cause),) = errors(out, "--aiter", newer)
    assert "made for another aiter" in cause and "hides 2 of the server's own rows" in cause

    monkeypatch.setattr(Verifier, "prove", lambda self, place, claims: [Proof(c.key, "table") for c in claims])
    assert "made for another aiter" in cli("verify", out, "--aiter", newer, code=1).stderr
    cli("deploy", out, "--aiter", newer)
    cli("verify", out, "--aiter", newer)
    write(out / GEMM_TABLE, GEMM_HEADER, gemm_row(32, name=ASM("64x128")))
    assert "1 rows differ" in errors(out, "--aiter", newer)[0][1]


def test_every_table_is_deployed_over_aiters_own_and_is_then_up_to_date(real):
    for op in operations():
        write(Path("out", op.table.file_name), ",".join(op.table.columns))
    cli("deploy", "out", "--aiter", real[0])
    assert errors("out", "--aiter", real[0], code=0) == []
    assert cli_json("check", "out/deploy", "--aiter", real[0])["rows"] > 2000


def test_masked_rows_of_aiters_are_left_out_of_deploy_and_of_activate(monkeypatch):
    from tuner.runtime.activation import point_at

    out, tree = replayed(), AiterTree(AITER_TREE)
    tuned, (wrong, *sound) = Tuned.read(out), shipped_table(A4W4_TABLE, tree).rows
    masks = {"masks": [wrong.key.stored_cells()], "raced": [A4W4_TABLE.choice(wrong.cells)]}
    entries = {key: replace(e, **masks) for key, e in tuned.manifest.entries.items()}
    tuned = write_tuned(out, replace(tuned, manifest=replace(tuned.manifest, entries=entries)))
    monkeypatch.setattr(AiterTree, "installed", lambda: tree)
    point_at(out.resolve(), tuned)
    cli("deploy", out)
    for path in (os.environ[VARIABLE], out / "deploy" / GEMM_TABLE):
        assert [(row["M"], row["K"]) for row in rows(path)[1:]] == [(row.cells["M"], row.cells["K"]) for row in sound]


@pytest.fixture
def ours():
    """Tables of our own kernels, as a GPU other than AMD's gives them."""
    return Path(shutil.copytree(ROOT / "tests/samples/format1/live", "out"))


@pytest.mark.parametrize("name", [GEMM_TABLE, MOE_TABLE, "dispatch.csv"])
def test_one_of_our_kernel_names_is_noticed_wherever_it_is_cut(ours, name):
    text = (ours / name).read_text()
    assert directory_findings(ours, None) == []
    start = text.index("triton_")
    end = text.index(",", start)
    for cut in (start + 3, text.index("/", start), start + 30, text.rindex("/", start, end), end - 2, end - 1):
        (ours / name).write_text(text[:cut] + text[end:])
        assert [finding.origin for finding in directory_findings(ours, None) if finding.is_error] == [f"out/{name}:2"]
    assert [file for file, _ in errors(ours)] == [name]
    assert f"{name}:2: error" in cli("deploy", ours, code=1).stderr


@pytest.mark.parametrize("name", [ASM("32x128")[:-3], "a4w4_blockscale_256x32"])
def test_one_of_aiters_kernel_names_cut_short_is_noticed_without_an_aiter(name):
    whole = ASM("32x128") if name.startswith("_ZN") else "a4w4_blockscale_256x32x128x128"
    cli("tune", "--replay", write("p.csv", GEMM_HEADER, gemm_row(name=whole)))
    assert cli_json("check", "out")["unjudged"] == 1
    write(f"out/{GEMM_TABLE}", GEMM_HEADER, gemm_row(name=name))
    assert "cut short" in cli("deploy", "out", code=1).stderr


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: "lorem ipsum\n", "no header row"),
        (lambda text: "", "the file is empty"),
        (lambda text: text.replace("cpu,1,16", "cpu,1,many"), "M must be"),
        (lambda text: text.replace("31610.869", "fast", 1), "us must be a time"),
        (lambda text: text.replace("triton_gemm", "banana", 1), "no family of that name"),
        (lambda text: text.replace("triton_gemm", "triton_moe", 1), "no kernel"),
        (lambda text: text.replace("BLOCK_M=16", "BLOCK_M=17", 1), "BLOCK_M cannot be 17"),
        (lambda text: text + text.splitlines()[1].replace("31610", "5") + "\n", "duplicate"),
    ],
)
def test_a_nonsense_dispatch_csv_is_noticed(ours, spoil, words):
    path = ours / "dispatch.csv"
    path.write_text(spoil(path.read_text()))
    ((file, cause),) = errors(ours)
    assert file == "dispatch.csv" and words in cause
    assert any(words in finding.cause for finding in directory_findings(ours, None))
    is_readable = words in (
        "us must be a time",
        "no family of that name",
        "no kernel",
        "BLOCK_M cannot be 17",
        "duplicate",
    )
    assert words in cli("deploy", ours, code=1 if is_readable else 2).stderr


@pytest.mark.parametrize(
    ("out", "table", "directory"), [("out", f"out/{GEMM_TABLE}", "out"), ("t.csv", "t.csv", "t.tuning")]
)
def test_regen_check_notices_both_though_nothing_is_stale(out, table, directory):
    write("p.csv", GEMM_HEADER, gemm_row(32))
    job = write("job.toml", 'sources = "32x4096x512"', 'replay = "p.csv"', f'out = "{out}"')
    cli("regen", job)
    for path, line, words in (
        (Path(table), gemm_row(64, name=ASM("32x128")[:-4]), "cut short"),
        (Path(directory, "dispatch.csv"), "gfx950,256,64,4096,512,banana,1.0,,", "no kernel banana"),
    ):
        sound = path.read_text().splitlines()
        cli("regen", job, "--check")
        write(path, *sound, line)
        said = cli("regen", job, "--check", code=1).stdout
        assert f"{path}:3: error" in said and words in said and "0 stale" in said
        write(path, *sound)


def test_what_was_made_from_a_table_goes_with_it(ours):
    cli("deploy", ours)
    layer, mine = write("out/triton/gfx950-GEMM-AFP4WFP4-N=64-K=256.json", "{}"), write("out/deploy/mine.txt", "x")
    (ours / MOE_TABLE).unlink()
    assert sorted(file for file, _ in errors(ours)) == ["cfg_2stages.py", MOE_TABLE]
    cli("deploy", ours)
    assert not (ours / "cfg_2stages.py").exists() and not (ours / "deploy" / MOE_TABLE).exists() and layer.exists()
    assert "FMOE" not in (ours / "env.sh").read_text()
    (ours / GEMM_TABLE).unlink()
    cli("deploy", ours, code=2)
    assert not (ours / "env.sh").exists() and not layer.exists() and list(mine.parent.iterdir()) == [mine]


def test_deploy_leaves_someone_elses_files_alone_in_a_directory_without_tables():
    theirs = [write("out/env.sh", "export X=1"), write("out/cfg_2stages.py", "x = 1")]
    cli("deploy", "out", code=2)
    assert all(path.exists() for path in theirs)


def deployed(directory):
    write(Path(directory, GEMM_TABLE), GEMM_HEADER, gemm_row())
    write(Path(directory, MOE_TABLE), MOE_HEADER, moe_row())
    write_deployment(Path(directory), Tuned.read(Path(directory)), Server(AiterTree(AITER_TREE)))
    return Path(directory).resolve()


def exported(shell, script, argument):
    """The status of the script, the variable afterwards, and what was said."""
    path = Path("elsewhere/start.sh")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"set -u\n" + script + f'\nprintf "%s:%s" $? "${{{VARIABLE}:-}}"; set | grep ^_aiter_'.encode())
    done = subprocess.run([shell, path, argument], capture_output=True)
    status, _, value = os.fsdecode(done.stdout).partition(":")
    return int(status), value, os.fsdecode(done.stderr)


@pytest.mark.parametrize("shell", list(filter(shutil.which, ["bash", "sh", "zsh"])))
@pytest.mark.parametrize("name", ["out", "my $(touch ran) 'a' \"b\" `touch ran` \\n", os.fsdecode(b"caf\xe9")])
def test_env_sh_works_when_sourced_linked_copied_pasted_or_evaluated(shell, name):
    directory = deployed(name)
    script, right = directory / "env.sh", (0, str(directory / "deploy" / GEMM_TABLE), "")
    Path("link.sh").symlink_to(script)
    shutil.copy(script, "env.sh")
    for path in (script, "./link.sh", "./env.sh"):
        assert exported(shell, b'. "$1"', path) == right
    for use in (script.read_bytes(), b'eval "$(cat "$1")"', b'eval $(cat "$1")'):
        assert exported(shell, use, script) == right
    assert not Path("ran").exists()


def test_env_sh_follows_a_move_where_it_can_and_never_exports_a_path_that_does_not_exist():
    moved = deployed("out").rename(Path("moved").resolve())
    Path("link.sh").symlink_to("moved/env.sh")
    for path in ("moved/env.sh", "./link.sh"):
        assert exported("bash", b'. "$1"', path) == (0, str(moved / "deploy" / GEMM_TABLE), "")
    status, value, said = exported("bash", b'eval "$(cat "$1")"', "moved/env.sh")
    assert (status, value) == (1, "") and "nothing is set; run aiter-tuner deploy" in said

    copy = shutil.copytree(deployed("first"), "copy", ignore=shutil.ignore_patterns("deploy"))
    assert exported("bash", b'. "$1"', f"{copy}/env.sh")[:2] == (1, "")
