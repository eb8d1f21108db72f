import shutil
import tracemalloc
from pathlib import Path

import pandas
import pytest

from standins import AITER_TREE
from support import (
    ASM,
    CK_PAIR,
    FLYDSL_PAIR,
    FP4,
    GEMM_HEADER,
    GEMM_TABLE,
    MOE_HEADER,
    cli,
    cli_json,
    gemm_row,
    moe_row,
    write,
)
from test_csv_files import CLEAN, SAVED
from tuner.aiter.tree import AiterTree
from tuner.core.merge import shipped_paths, shipped_table
from tuner.ops.gemm.a4w4.table import A4W4_TABLE
from tuner.ops.identity import known_columns, open_table
from tuner.ops.registry import operations
from tuner.support.csv_files import Sheet
from tuner.tables.check.scan import identify_sheet, scan
from tuner.tables.check.tables import check_table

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
    if name in ("comment", "title"):  # the user's words are not ours to delete
        (finding,) = findings("t.csv", "--fix", code=1)
        assert not finding["fixable"] and "column of notes" in finding["remedy"]
        assert Path("t.csv").read_text() == SAVED[name] and not Path("t.csv.bak").exists()
        return
    assert all(finding["fixable"] for finding in findings("t.csv", code=1))
    assert findings("t.csv", "--fix", code=0) == []
    assert (Path("t.csv").read_text().strip(), Path("t.csv.bak").read_text()) == (CLEAN.strip(), SAVED[name])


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


def test_rows_that_cannot_be_judged_are_counted():
    table = write("t.csv", GEMM_HEADER, gemm_row(16), gemm_row(32), gemm_row(64, name=""))
    assert cli_json("check", table, "--aiter", AITER_TREE, code=1)["unjudged"] == 0
    assert cli_json("check", table, code=1)["unjudged"] == 2
    said = cli("check", table, code=1).stdout
    assert "cannot judge 2 rows: no aiter" in said and said.endswith("1 errors, 0 warnings, 2 not judged\n")


def test_a_directory_includes_its_model_configs_and_names_the_tables_that_are_passed_over():
    write(f"configs/{GEMM_TABLE}", GEMM_HEADER, gemm_row(16))
    write(f"configs/model_configs/m_{GEMM_TABLE}", GEMM_HEADER, gemm_row(32, name=ASM("33x128")))
    for name in ("bf16_tuned_batched_gemm", "model_configs/m_tuned_grouped_fmoe", "untuned_fmoe"):
        write(f"configs/{name}.csv", "B,M,N,K")
    done = cli("check", "configs", "--aiter", AITER_TREE, code=1)
    assert f"configs/model_configs/m_{GEMM_TABLE}:2: error" in done.stdout and "2 rows" in done.stdout
    assert done.stderr.count("\n") == 1
    assert "does not handle: bf16_tuned_batched_gemm.csv, m_tuned_grouped_fmoe.csv\n" in done.stderr


@pytest.mark.parametrize(("flags", "lines"), [(["True", "TRUE"], []), (["1", "1"], []), (["1", "True"], [3])])
def test_a_key_column_may_say_true_in_either_way_but_not_in_both(flags, lines):
    spelled = (moe_row(16 * n, types=FP4.replace(",1,0", f",{flag},0")) for n, flag in enumerate(flags, start=1))
    table = write("t.csv", MOE_HEADER, *spelled)
    assert [finding["line"] for finding in findings(table, code=len(lines))] == lines
    assert (pandas.read_csv(table)["use_g1u1"] == 1).all() == (not lines)
    assert findings(table, "--fix", code=0) == [] and (pandas.read_csv(table)["use_g1u1"] == 1).all()


def test_a_variable_that_an_older_env_sh_set_is_an_error(monkeypatch):
    monkeypatch.setenv("AITER_FLYDSL_FORCE", "0")
    assert findings(write("t.csv", GEMM_HEADER, gemm_row()), code=1)[0]["variable"] == "AITER_FLYDSL_FORCE"


def test_a_row_being_checked_takes_less_than_a_kilobyte():
    table = write("t.csv", GEMM_HEADER, *(gemm_row(m, us=f"{m}.25") for m in range(1, 5001)))
    tree = AiterTree(AITER_TREE)
    check_table(write("first.csv", GEMM_HEADER, gemm_row()), tree)
    tracemalloc.start()
    assert check_table(table, tree)[:2] == ([], 5000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5000 * 850


@pytest.mark.parametrize("name", SAVED)
def test_check_reads_the_same_rows_as_every_other_command(name):
    text = SAVED[name].rstrip("\r\n")
    last = text.splitlines()[-1]  # lines that repeat an earlier one but for a size are read another way
    Path("t.csv").write_bytes(
        "\n".join([text, *(last.replace("32", m, 1) for m in ("48", " 64", "80.0", "96"))]).encode()
    )
    sheet = Sheet(Path("t.csv"), known_columns())
    assert scan(sheet, identify_sheet(sheet, None), None).table == open_table(Path("t.csv"))


def test_aiters_tables_are_read_once_and_again_when_they_change():
    tree = AiterTree(shutil.copytree(AITER_TREE, Path("aiter").resolve()))
    first = shipped_table(A4W4_TABLE, tree)
    assert shipped_table(A4W4_TABLE, tree) is first
    write(shipped_paths(A4W4_TABLE, tree)[0], GEMM_HEADER)
    assert len(shipped_table(A4W4_TABLE, tree).rows) < len(first.rows)


@pytest.mark.parametrize("size", ['"4,096"', "4 096"])
def test_a_size_with_a_thousands_separator_is_mended(size):
    table = write("t.csv", GEMM_HEADER, gemm_row(n=size))
    assert "does not read as 4096" in findings(table, code=1)[0]["cause"]
    cli("check", table, "--fix")
    assert table.read_text().splitlines()[1] == gemm_row()
