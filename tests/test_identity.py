"""Telling aiter's tables apart, and leaving alone those that are not ours."""

from pathlib import Path

import pytest

from support import (
    ASM,
    FP4,
    GEMM_HEADER,
    GEMM_TABLE,
    MOE_HEADER,
    MOE_KEY,
    cli,
    contents,
    gemm_row,
    moe_row,
    recording,
    rows,
    write,
)
from tuner.aiter.tree import AiterTree
from tuner.core.table import Key, Row, Table
from tuner.ops.gemm.a4w4.table import A4W4_TABLE, A4w4Shape
from tuner.ops.identity import identify, known_columns
from tuner.ops.registry import operations
from tuner.support.csv_files import read_csv
from tuner.support.errors import InputError
from tuner.tables.writing import write_table

DUPLICATES = [gemm_row(name="x", us=1), gemm_row(name="x", us=2)]  # which --fix would mend
FOREIGN = {
    "its name": ("a8w8_tuned_batched_gemm.csv", f"B,{GEMM_HEADER}", *(f"2,{row}" for row in DUPLICATES)),
    "its columns": ("t.csv", f"B,{GEMM_HEADER}", f"2,{gemm_row(name='x')}", f"4,{gemm_row(name='x')}"),
    "its kernels": ("t.csv", GEMM_HEADER, gemm_row(name="a6w6_blockscale_256x32"), *DUPLICATES),
    "grouped": ("t.csv", f"{MOE_HEADER},max_m", f"{moe_row()},8", f"{moe_row()},16"),
    "newer": ("a6w6_blockscale_tuned_gemm.csv", GEMM_HEADER, *DUPLICATES),
    "newer a4w4": ("a4w4_mxscale_bpreshuffle_tuned_gemm.csv", GEMM_HEADER, *DUPLICATES),
    "name against kernels": (GEMM_TABLE, GEMM_HEADER, *[gemm_row(name="a8w8_rowwise_64x16")] * 2),
    "kernels against kernels": ("t.csv", GEMM_HEADER, gemm_row(), gemm_row(name="a8w8_rowwise_64x16")),
    "name against columns": ("tuned_fmoe.csv", GEMM_HEADER, *DUPLICATES),
}
COMMANDS = [
    "check {} --fix",
    "merge {} --out m.csv",
    "merge ours.csv {} --out m.csv",
    "diff ours.csv {}",
    "export {} --out o.py",
    "coverage {} 32x4096x512",
    "shapes {} --out found",
    "tune {} --replay r.csv",
    "tune --replay {}",
    "tune --replay r.csv --trials 1 --out {}",
]


@pytest.mark.parametrize("case", FOREIGN)
def test_every_command_refuses_a_table_that_is_not_ours_once_and_changes_nothing(case):
    path = write(*FOREIGN[case])
    write("ours.csv", GEMM_HEADER, gemm_row()), recording("r.csv", [(16, 512)])
    before = contents(".")
    for command in COMMANDS:
        (line,) = cli(*command.format(path).split(), code=2).stderr.splitlines()
        assert line.startswith(f"error: {path}: ") and ("cannot tell which" in line or "not a table that" in line)
        assert contents(".") == before, command


def test_a_conflict_names_both_sides_and_op_settles_it():
    path = write("t.csv", GEMM_HEADER, gemm_row(), gemm_row(64, name="a8w8_rowwise_64x16"))
    said = cli("check", path, code=2).stderr
    assert "by the kernel on line 2 it is a4w4, but by the kernel on line 3 it is a8w8" in said
    assert "t.csv:3: error: aiter has no kernel a8w8_rowwise" in cli("check", path, "--op", "a4w4", code=1).stdout


def test_op_overrules_a_name_or_a_column_but_not_the_kernels():
    assert cli("shapes", write("a6w6_untuned_gemm.csv", "M,N,K", "4,64,256"), "--op", "a4w4").stdout == "4x64x256\n"
    cli("check", write("notes.csv", f"{GEMM_HEADER},B", f"{gemm_row()},team b"), "--op", "a4w4")
    theirs = write("t.csv", GEMM_HEADER, gemm_row(name="a8w8_rowwise_64x16"))
    assert "a8w8" in cli("check", theirs, "--op", "a4w4", code=2).stderr


def test_the_variable_that_names_a_file_counts(monkeypatch):
    path = write("t.csv", GEMM_HEADER, gemm_row(name="x"))
    monkeypatch.setenv("AITER_CONFIG_GEMM_A6W6", "other.csv:./t.csv")
    assert "by AITER_CONFIG_GEMM_A6W6 it is a kind newer" in cli("check", path, code=2).stderr


@pytest.mark.parametrize(
    "name", ["shapes.csv", "llama_untuned_gemm.csv", "fp8_vs_bf16.csv", "fp8_blockscale.csv", "a8w8_block_shapes.csv"]
)
def test_a_list_that_does_not_say_its_table_is_asked_about(name):
    path = write(name, "M,N,K,op", "4,64,256,qkv")
    assert "give --op" in cli("shapes", path, code=2).stderr
    assert cli("shapes", path, "--op", "a4w4").stdout == "4x64x256\n"
    assert cli("shapes", path, "--op", "bf16", "--op", "fmoe").stdout == "bf16:4x64x256\n"


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("my_a4w4_tuned_gemm.csv", ""),
        ("Llama BF16.csv", "bf16:"),
        ("qwen-a8w8-blockscale.csv", "a8w8_blockscale:"),
        ("a8w8_blockscale_bpreshuffle/r1.csv", "a8w8_blockscale_bpreshuffle:"),
    ],
)
def test_an_operations_name_in_the_path_settles_a_list(name, prefix):
    assert cli("shapes", write(name, "M,N,K", "4,64,256")).stdout == f"{prefix}4x64x256\n"


def test_a_list_is_for_the_table_that_it_is_held_against():
    table = write("a8w8_blockscale_tuned_gemm.csv", f"{GEMM_HEADER},libtype", f"{gemm_row(name='x')},ck")
    said = cli("coverage", table, write("shapes.csv", "M,N,K", "32,4096,512")).stdout
    assert "a8w8_blockscale:32x4096x512  exact" in said


def test_a_shipped_list_is_known_whatever_is_selected():
    assert cli("shapes", "cpu_gemm", "cpu_moe", "--op", "fmoe").stdout == cli("shapes", "cpu_moe").stdout
    assert cli("shapes", "cpu_gemm", "--op", "bf16").stdout.startswith("bf16:")


def test_a_table_of_unfamiliar_kernels_is_asked_about():
    table = write("t.csv", GEMM_HEADER, gemm_row(name="new_gemm_64x64"))
    for command in ("check {}", "merge {} --out m.csv", "shapes {}", "coverage {} 32x4096x512"):
        assert "give --op" in cli(*command.format(table).split(), code=2).stderr


def test_a_moe_list_without_its_formats_is_not_taken_for_mxfp4():
    path = write("moe.csv", "token,model_dim,inter_dim,expert,topk,quant", "4,256,64,4,2,fp8")
    assert "Add the columns q_dtype_a, q_dtype_w, q_type" in cli("shapes", path, code=2).stderr
    assert cli("shapes", path, "--op", "fmoe").stdout == "4x256x64x4x2\n"


def test_a_title_gets_the_spelling_of_its_own_table():
    header = "gfx,cu_num,M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle,libtype,solidx,splitK,us,kernelName,{}"
    row = "gfx950,256,16,64,256,False,torch.bfloat16,torch.bfloat16,False,False,torch,0,0,5.0,native,0.25"
    cli("merge", write("bf16.csv", header.format("Err Ratio"), row), "--out", "m.csv")
    assert rows("m.csv")[0]["err_ratio"] == "0.25" and "errRatio" not in rows("m.csv")[0]
    cli("merge", write("bf16.csv", header.format("err_ratio,errRatio"), f"{row},0.5"), "--out", "m.csv")
    assert (rows("m.csv")[0]["err_ratio"], rows("m.csv")[0]["errRatio"]) == ("0.25", "0.5")


def test_a_list_is_told_by_its_name_or_its_key_columns():
    stray = write("a8w8_blockscale_bpreshuffle_untuned_gemm_x.csv", "M,N,K,q_dtype_w", "4,64,256,torch.float8_e4m3fn")
    biased = write("list.csv", "M,N,K,bias", "4,64,256,True")
    assert cli("shapes", stray, biased).stdout.split() == [
        "bf16:4x64x256:bias=True",
        "a8w8_blockscale_bpreshuffle:4x64x256",
    ]
    assert "no longer reads" in cli("shapes", biased.rename("asm_a8w8_gemm.csv"), code=2).stderr
    assert "give --op" in cli("shapes", write("list.csv", "M,N,K,q_dtype_w", "4,64,256,torch.int8"), code=2).stderr


def test_a_table_of_another_op_with_some_of_a_gemms_columns_is_not_ours():
    table = write("t.csv", "gfx,cu_num,dtype,K,V,BT,N,us", "gfx950,256,bf16,128,128,64,1,5.0")
    assert "it is linear attention" in cli("check", table, code=2).stderr


def test_a_moe_table_may_have_a_gemms_types_in_its_name():
    path = write("a8w8_blockscale_untuned_fmoe_x.csv", MOE_KEY, f"4,256,64,4,2,{FP4}")
    assert cli("shapes", path).stdout == "4x256x64x4x2\n"


def test_check_goes_on_past_a_table_that_is_not_ours():
    result = cli("check", write(*FOREIGN["newer"]), write("ours.csv", GEMM_HEADER, gemm_row()), code=2)
    assert "1 rows: 0 errors, 0 warnings" in result.stdout and result.stderr.count("error: ") == 1


def test_rows_are_not_written_under_another_tables_name():
    ours = write("ours.csv", GEMM_HEADER, gemm_row())
    for args in (("merge", ours), ("tune", "--replay", recording("r.csv"))):
        assert "these rows are a4w4" in cli(*args, "--out", "a8w8_tuned_gemm.csv", code=2).stderr
    assert not Path("a8w8_tuned_gemm.csv").exists()


def test_a_directory_with_another_table_under_our_name_is_not_deployed():
    write(f"out/{GEMM_TABLE}", GEMM_HEADER, gemm_row(name="a8w8_rowwise_64x16"))
    assert "cannot tell which table" in cli("deploy", "out", code=2).stderr
    assert not Path("out/env.sh").exists()


def test_each_of_aiters_tables_is_taken_for_what_it_is(real):
    paths = sorted(AiterTree(real[0]).path("aiter/configs").rglob("*_tuned*.csv"))
    for path in paths:
        expected = [op for op in operations() if op.table.stem in path.name]
        try:
            found = [identify(read_csv(path, known_columns()))]
        except InputError as error:
            found = []
            assert "cannot tell" not in str(error)
        assert found == expected, path
    assert len(paths) > 10


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: text.replace(",0,", ",0.0,"), "read splitK of 32x64x256 on gfx950 as 0.0"),
        (lambda text: text.replace("gfx950", " gfx950"), "read gfx"),
        (lambda text: f"a title\n{text}", "read 2 rows, not 1"),
        (lambda text: text.replace(",", ";"), "find no column cu_num"),
    ],
)
def test_a_table_that_aiter_would_misread_does_not_replace_the_old_one(spoil, words):
    path, key = write("t.csv", "the old table"), Key("gfx950", 256, A4w4Shape(32, 64, 256))
    table = Table(A4W4_TABLE, (Row(key, {**key.cells(), "kernelId": "4", "kernelName": ASM("32x128")}),))
    with pytest.raises(InputError, match=f"t.csv: left as it was, since aiter would {words}"):
        write_table(path, table, spoil(table.render()))
    assert path.read_text() == "the old table\n"
