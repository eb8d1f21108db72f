"""`check` of several files, as aiter merges them, and of the files that an engine brings."""

from pathlib import Path

import pytest

from standins import AITER_TREE
from support import (
    ASM,
    GEMM_HEADER,
    GEMM_TABLE,
    MOE_HEADER,
    MOE_TABLE,
    cli,
    cli_json,
    gemm_row,
    moe_row,
    tree_with,
    write,
)
from test_native_gemm import HEADERS, PLAIN, overlaid

BASE, MINE = f"configs/{GEMM_TABLE}", "configs/model_configs/mine_a4w4_blockscale_tuned_gemm.csv"
TAGGED = f"{MOE_HEADER},_tag"
FALLBACK = moe_row(names="cktile_a8w4_bm32,cktile_a8w4_bm32") + ",flydsl_fallback"
SGLANG = "site/sglang/srt/utils/aiter_tuned_configs"


def found(*args, code=0):
    return [(f["file"], f["line"], f["level"], f["cause"]) for f in cli_json("check", *args, code=code)["findings"]]


@pytest.mark.parametrize("named", [["configs"], [BASE, MINE], [MINE], ["configs/model_configs"]])
def test_a_key_in_two_files_that_aiter_merges_is_an_error_that_names_both(named):
    write(BASE, GEMM_HEADER, gemm_row(16), gemm_row(32))
    write(MINE, GEMM_HEADER, gemm_row(32, us=4.0))
    ((file, line, level, cause),) = found(*named, code=1)
    assert (file, line, level) == (MINE, 2, "error") and f"{BASE}:3" in cause and "raises" in cause


def test_rows_for_two_gpus_or_with_two_tags_are_merged():
    write(BASE, GEMM_HEADER, gemm_row())
    write(MINE, GEMM_HEADER, gemm_row().replace("gfx950,256", "gfx950,128"))
    write(f"configs/{MOE_TABLE}", MOE_HEADER, moe_row())
    write(f"configs/model_configs/mine_{MOE_TABLE}", TAGGED, FALLBACK)
    assert found("configs") == []


def test_a_repeat_that_is_harmless_in_one_file_stops_a_merge():
    write(f"configs/{MOE_TABLE}", TAGGED, FALLBACK, FALLBACK)
    assert found("configs") == []
    write(f"configs/model_configs/mine_{MOE_TABLE}", MOE_HEADER, moe_row())
    assert [finding[1:3] for finding in found("configs", code=1)] == [(3, "error")]


def test_an_aiter_that_keeps_the_faster_row_gets_a_warning():
    write(BASE, GEMM_HEADER, gemm_row())
    write(MINE, GEMM_HEADER, gemm_row(us=4.0))
    ((*_, level, cause),) = found("configs", "--aiter", AITER_TREE)
    assert level == "warning" and "keeps the faster row" in cause


def test_files_that_lie_apart_are_merged_only_if_the_user_lists_them():
    tables = [write(f"{name}/{GEMM_TABLE}", GEMM_HEADER, gemm_row()) for name in ("old", "new")]
    assert found("old", "new") == []
    ((*_, level, cause),) = found(*tables)
    assert level == "warning" and "if it is given both files" in cause


def test_files_side_by_side_are_not_merged():
    for name in (GEMM_TABLE, f"old_{GEMM_TABLE}"):
        write(f"tables/{name}", GEMM_HEADER, gemm_row())
    assert [finding[2] for finding in found("tables")] == ["warning"]


def test_a_model_file_on_its_way_into_aiter_meets_aiters_own_rows():
    tree = tree_with(gemm_row())
    write(tree / "aiter/jit/core.py", 'MESSAGE = "duplicate shape entries"')
    write(MINE, GEMM_HEADER, gemm_row(us=4.0))
    ((file, _, level, cause),) = found(MINE, "--aiter", tree, code=1)
    assert (file, level) == (MINE, "error") and f"{tree}/aiter/configs/{GEMM_TABLE}:2" in cause


def test_fallback_rows_are_judged_only_where_aiter_reads_them(tmp_path):
    table, tree = write(MOE_TABLE, TAGGED, moe_row() + ",", FALLBACK), overlaid(tmp_path)
    assert found(table) == found(table, "--aiter", tree) == []
    cli("merge", table, "-o", f"merged_{MOE_TABLE}", "--aiter", tree)
    older = overlaid(tmp_path / "older")
    with (older / "aiter/fused_moe.py").open("a") as file:
        file.write("def fallbacks(df):\n    return df[df['_tag'] == 'flydsl_fallback']\n")
    assert {finding[1:3] for finding in found(table, "--aiter", older, code=1)} >= {(3, "error")}


@pytest.mark.parametrize("named", ["site", SGLANG, f"{SGLANG}/bf16", f"{SGLANG}/bf16/model.csv"])
def test_an_engines_files_are_found_by_their_folder_and_may_be_for_a_later_aiter(named, tmp_path):
    later = [f"gfx950,256,{m},64,256,{PLAIN},asm,0,1,5,_ZN5aiter_bf16gemm_laterE,," for m in (1, 2)]
    table = write(f"{SGLANG}/bf16/model.csv", f"{HEADERS['bf16']},base_libtype,rocm", *later)
    tree = overlaid(tmp_path)
    ((file, _, level, cause),) = found(named, "--aiter", tree)
    assert (file, level) == (str(table), "warning") and cause.startswith("2 of the engine's own rows")
    users = write("bf16_tuned_gemm.csv", Path(table).read_text().strip())
    assert [finding[2] for finding in found(users, "--aiter", tree, code=1)] == ["error"] * 2


def test_a_folder_names_a_table_that_nothing_else_does():
    op = "a8w8_blockscale_bpreshuffle"
    write(f"copy/{op}/model.csv", HEADERS[op], "gfx950,256,144,2048,7168,triton,0,0,14.9,triton")
    write("copy/bf16/dispatch.csv", "of a run, which is passed over")
    write("copy/bf16/trials.csv", GEMM_HEADER, gemm_row(name=ASM("none")))
    assert cli_json("check", "copy")["rows"] == 1


def test_a_grouped_table_is_not_taken_for_the_usual_one():
    header = MOE_HEADER.replace("block_m,ksplit", "tile_m,num_buffer_stage2")
    assert "it is grouped MoE" in cli("check", write("local_ids_fmoe.csv", header, moe_row()), code=2).stderr
