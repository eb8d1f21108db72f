"""merge, diff and coverage."""

import subprocess
import sys
from pathlib import Path

import pytest

from standins import AITER_TREE
from support import (
    ASM,
    FP4,
    FP8,
    GEMM_HEADER,
    MOE_HEADER,
    cli,
    cli_json,
    contents,
    fresh,
    gemm_row,
    miss,
    moe_row,
    recording,
    rows,
    write,
)


def test_where_tables_share_a_key_the_earlier_wins_and_no_source_changes():
    first = write("in/a.csv", GEMM_HEADER, gemm_row(64, 4096, 1024, us=9.0))
    second = write("in/b.csv", GEMM_HEADER, gemm_row(64, 4096, 1024, ASM("64x128"), us=1.0), gemm_row(16))
    before = contents("in")
    said = cli("merge", first, second, "--aiter", AITER_TREE, "--out", "merged.csv").stdout
    assert "in/a.csv:2 wins over in/b.csv:2" in said
    assert [(row["M"], row["us"]) for row in rows("merged.csv")] == [
        ("64", "9.0"),
        ("16", "5.0"),
        ("128", "1.0"),
        ("16", "1.0"),
    ]
    assert "one of the inputs" in cli("merge", first, second, "--out", second, code=2).stderr
    assert contents("in") == before


def test_moe_tables_with_different_headers_merge_into_whole_rows():
    tagged = write("a.csv", f"{MOE_HEADER},_tag,xbf16", f"{moe_row(16)},,1", f"{moe_row(16)},flydsl_fallback,0")
    bare = write("b.csv", MOE_HEADER.removeprefix("gfx,"), moe_row(32, types=FP8).removeprefix("gfx950,"))
    cli("merge", tagged, bare, "--out", "merged.csv")
    merged = [(row["gfx"], row["token"], row["_tag"], row["xbf16"]) for row in rows("merged.csv")]
    assert merged == [("gfx950", "16", "", "1"), ("gfx950", "16", "flydsl_fallback", "0"), ("gfx950", "32", "", "0")]


def test_diff_reports_rows_and_not_spelling():
    before = write("a.csv", GEMM_HEADER, gemm_row(16), gemm_row(32), gemm_row(64))
    after = write("b.csv", GEMM_HEADER.upper(), gemm_row(128), gemm_row(64, us="5"), gemm_row(32, name="a|`<b>@me"))
    found = cli_json("diff", before, after)
    assert {kind: [change["key"]["M"] for change in changes] for kind, changes in found.items()} == {
        "added": ["128"],
        "removed": ["16"],
        "changed": ["32"],
    }
    assert found["changed"][0]["columns"] == ["kernelName"]
    assert "-> a\\|`<b>@me `` |" in cli("diff", before, after, "--markdown").stdout
    assert cli("diff", before, before).stdout == "0 added, 0 removed, 0 changed\n"


def test_coverage_tells_exact_from_padded_from_missed():
    table = write("t.csv", GEMM_HEADER, gemm_row(32))
    log = write("s.log", *(miss(m, 4096, 512) for m in (32, 17, 33)))
    found = cli_json("coverage", table, log, code=1)["shapes"]
    assert [shape["result"] for shape in found] == ["exact", "padded", "miss"]
    assert found[2]["differs"] == {"M": {"asked": "33", "row": "32"}}
    assert "0 missed" in cli("coverage", table, "20x4096x512").stdout


def test_coverage_names_the_field_of_a_near_miss_and_the_buckets_without_a_row():
    table = write("t.csv", MOE_HEADER, moe_row(64, "7168,256,256,8"), moe_row(64, "4096,512,128,7"))
    said = cli("coverage", table, "50x7168x256x256x7", "64x7168x256x256x8", code=1).stdout
    assert "t.csv:2: topk is 8, not 7" in said
    assert "MoE 7168x256x256x8 has no row for tokens 1, 2, 4, 8, 16, 32, 128," in said


@pytest.mark.parametrize(
    "args",
    [
        "check t.csv",
        "coverage t.csv 16x7168x256x257x9",
        "diff t.csv t.csv",
        "export t.csv --out o.py",
        "merge t.csv --out m.csv",
        "shapes t.csv",
        "regen job.toml --check",
        "tune --replay r.csv --trials 6",
    ],
)
def test_commands_that_need_no_gpu_import_no_torch(args):
    write("t.csv", MOE_HEADER, moe_row(types=FP4))
    write("job.toml", 'out = "o"', 'device = "gfx950"')
    recording("r.csv")
    script = "import atexit, sys; from tuner.cli import main; atexit.register(lambda: print(*sys.modules)); main()"
    done = subprocess.run([sys.executable, "-c", script, *args.split()], env=fresh(), capture_output=True, text=True)
    imported = set(done.stdout.splitlines()[-1].split())
    assert done.returncode == ("regen" in args), done.stderr
    assert imported & {"torch", "triton", "optuna"} == ({"optuna"} if "tune " in args else set())
    assert Path("o").exists() is False
