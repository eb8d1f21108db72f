from pathlib import Path

import pytest

from standins import AITER_TREE
from support import ASM, CK_PAIR, FLYDSL_PAIR, FP4, GEMM_HEADER, MOE_HEADER, cli, cli_json, gemm_row, moe_row, write
from test_csv_files import CLEAN, SAVED
from tuner.aiter.tree import AiterTree
from tuner.ops.gemm.a4w4.table import A4W4_TABLE
from tuner.ops.registry import operations
from tuner.tables.shipped import shipped_paths

TALL_FIRST = CK_PAIR.replace("gemm1_256x32", "gemm1_256x128")
SWIGLU = FP4.replace("Silu", "Swiglu")


def findings(*args, code):
    return cli_json("check", *args, "--aiter", AITER_TREE, code=code)["findings"]


@pytest.mark.parametrize(
    ("row", "level", "words"),
    [
        (gemm_row(32, us=9), "error", "duplicate of t.csv:2"),
        (gemm_row(32), "warning", "duplicate"),
        (gemm_row(64, split="0.0"), "error", "whole column floats"),
        (gemm_row(64, split=""), "error", "whole column floats"),
        (gemm_row(64, name=""), "error", "kernelName is blank"),
        (gemm_row(64, name=f" {ASM('32x128')}"), "error", "aiter takes kernelName as ' _ZN"),
        (gemm_row(64, name=ASM("33x128")), "error", "has no kernel"),
        (gemm_row(64, name="triton_gemm/BLOCK_M=16"), "error", "has no kernel"),
        (gemm_row(64, split=2), "warning", "ignores splitK"),
        (gemm_row(64, name="a4w4_blockscale_256x32x128x128", split=2), "error", "does not divide"),
        (gemm_row(64, name="a4w4_blockscale_256x64x128x128"), "warning", "rebuilt"),
        (gemm_row(64, k=2880), "warning", "not a multiple of 256"),
        (gemm_row("many"), "error", "M must be"),
        (moe_row(12), "warning", "aiter pads it to 16"),
        (moe_row(24), "error", "aiter pads it to 32"),
        (moe_row(32, block_m=64, names=FLYDSL_PAIR.replace("t32", "t64", 1)), "error", "blocks of 32 rows"),
        (moe_row(32, names=FLYDSL_PAIR.replace("_atomic", "_magic")), "error", "has no kernel"),
        (moe_row(32, names=CK_PAIR), "warning", "logs this row and then runs other kernels"),
        (moe_row(32, names=FLYDSL_PAIR.partition(",")[0] + ","), "error", "kernelName2 is blank"),
        (moe_row(32).removesuffix("0"), "error", "blank run_1stage"),
        (moe_row(16, types=SWIGLU), "warning", "ignore the activation"),
    ],
)
def test_each_fault_has_its_line_and_a_remedy(row, level, words):
    is_moe = "Activation" in row
    table = write("t.csv", *((MOE_HEADER, moe_row(16)) if is_moe else (GEMM_HEADER, gemm_row(32))), row)
    (finding,) = findings(table, code=int(level == "error"))
    assert (finding["file"], finding["line"], finding["level"]) == ("t.csv", 3, level)
    assert words in finding["cause"] and finding["remedy"]


def test_a_tile_that_contradicts_block_m_is_rejected_without_aiter_too():
    said = cli("check", write("t.csv", MOE_HEADER, moe_row(names=TALL_FIRST)), code=1).stdout
    assert "t.csv:2: error: block_m = 32, but moe_ck2stages_gemm1_256x128x128x128" in said


@pytest.mark.parametrize("name", SAVED)
def test_fix_makes_a_saved_table_clean_and_keeps_the_old_one(name):
    Path("t.csv").write_bytes(SAVED[name].encode())
    if name in ("bom and crlf", "floats"):  # pandas copes with these
        assert findings("t.csv", code=0) == []
        return
    assert all(finding["fixable"] for finding in findings("t.csv", code=1))
    assert findings("t.csv", "--fix", code=0) == []
    assert (Path("t.csv").read_text(), Path("t.csv.bak").read_text()) == (CLEAN, SAVED[name])


def test_fix_keeps_the_faster_duplicate_and_what_it_cannot_mend():
    table = write("t.csv", GEMM_HEADER, gemm_row(us=9.0), gemm_row("x"), gemm_row(us=2.0, split=3))
    assert len(findings(table, "--fix", code=1)) == 1
    assert table.read_text().splitlines()[1:] == [gemm_row("x"), gemm_row(us=2.0)]


def test_a_table_without_gfx_or_us_is_valid():
    table = write("t.csv", "cu_num,M,N,K,kernelId,splitK,kernelName", f"256,8192,8192,8192,54,0,{ASM('256x256')}")
    assert [finding["level"] for finding in findings(table, code=0)] == ["warning"]


@pytest.mark.parametrize(
    ("value", "code", "words"),
    [
        ("a.csv", 0, "hides 3 of aiter's own rows"),
        ("a.csv:b.csv", 1, "rewrites these files"),
        ("a.csv:./a.csv", 1, "empties the file"),
        ("gone.csv:a.csv", 1, "No such file"),
    ],
)
def test_a_variable_that_would_do_harm(value, code, words, monkeypatch):
    for name in ("a.csv", "b.csv"):
        write(name, GEMM_HEADER, gemm_row())
    monkeypatch.setenv(A4W4_TABLE.variable, value)
    assert words in findings(code=code)[0]["cause"]


def test_aiters_own_tables_have_no_errors(real):
    paths = [path for op in operations() for path in shipped_paths(op.table, AiterTree(real[0]))]
    assert cli_json("check", *paths, "--aiter", real[0])["rows"] > 2000
