"""Kernels that aiter's tracker shows to fail in a server: `check` warns of them, and `tune` gives them no row."""

import re
from pathlib import Path

import pytest
from packaging.version import Version

import standins
from support import FP4, FP8, GEMM_HEADER, MOE_HEADER, cli_json, gemm_row, moe_row, rows, run, tree_with, write
from test_native_gemm import ASM, HEADERS, PLAIN, overlaid
from tuner.aiter.known_faults import known_faults
from tuner.aiter.tree import AiterTree
from tuner.core.table import read_table
from tuner.ops.faults import fault_findings
from tuner.ops.registry import OPERATIONS

OPUS = "opus_gemm_flatmm_splitk_256x64x96x64_2x1_16x16x32_0x0x0_wgpcu1_nooob"
CK1, CK2 = "moe_ck2stages_gemm1_256x16x64x256_F8_F8_B16", "moe_ck2stages_gemm2_256x16x64x256_F8_F8_B16"
CK_FP4 = "moe_ck2stages_gemm{}_64x32x32x128_1x1_FP4X2_FP4X2_B16".format
WHOLE = "_ZN5aiter51fmoe_bf16_{}E,Null".format
SITU = FP4.replace("Silu", "Situv2").replace("float4_e2m1fn_x2", "float8_e4m3fn", 1)
A8W4 = "flydsl_moe1_afp8_wfp4_bf16_t32x128x256_w2_gui{}_fp8,flydsl_moe2_afp8_wfp4_bf16_t32x128x256_{}".format


def bf16(choice, name="", sizes="64,640,4096", device="gfx950,256"):
    return "bf16", f"{device},{sizes},{PLAIN},{choice},5,{name}"


def blocks(choice):
    return "a8w8_blockscale_bpreshuffle", f"gfx950,256,64,640,4096,{choice},5,name"


def moe(**cells):
    return "fmoe", moe_row(**cells)


def aiter_of(release):
    write(f"{release}/aiter/_version.py", f'__version__ = "{release}"')
    return AiterTree(Path(release).resolve())


def sources(row, tree):
    op, line = row
    path = write("t.csv", {**HEADERS, "fmoe": MOE_HEADER, "a4w4": GEMM_HEADER}[op], line)
    table = read_table(path, OPERATIONS[op].table)
    return {re.search(r"(\w+)\)$", finding.remedy)[1] for finding in fault_findings(table, tree)}


# The source, a row that has the fault, a near one that has not, a release with the fault, and one without.
FAULTS = [
    ("4915", bf16("opus,1214,2", OPUS), bf16("opus,1300,0", "opus_gemm_persistent"), "0.1.20", "0.1.15"),
    ("4915", bf16("opus,10201,0", device="gfx942,304"), bf16("opus,20000,2", OPUS, device="gfx1250,256"), "0.1.29", ""),
    ("d38399d065", bf16("opus,200,0"), bf16("opus,300,0"), "0.1.15.post3", "0.1.16"),
    ("3285", bf16("hipblaslt,412345,0"), bf16("hipblaslt,-1,0"), "0.1.20", ""),
    ("5371", bf16("torch,0,0", sizes="256,2880,4096"), bf16("torch,0,0", sizes="128,2880,4096"), "0.1.20", ""),
    ("4916", bf16("asm,3,2"), bf16("asm,3,1"), "0.1.20", ""),
    ("4715", bf16("flydsl,1,0", "flydsl_gemm_split_k16_b"), bf16("flydsl,1,0", "flydsl_gemm_split_k1_b"), "0.1.20", ""),
    ("3223", bf16("asm,1,1", "bf16gemm_bf16_tn_256x256E"), bf16("asm,1,1", "bf16gemm_64x64E"), "0.1.15.dev7", "0.1.15"),
    (
        "5781",
        bf16("asm,1,1", "bf16gemm_fp32bf16_tn_32x64", "1,1536,128"),
        bf16("asm,1,1", "bf16gemm_fp32bf16_tn_32x64", "1,1536,256"),
        "0.1.21",
        "",
    ),
    ("4176", ("a4w4", gemm_row(k=2880)), ("a4w4", gemm_row(k=3072)), "0.1.20", ""),
    (
        "de9f1f84a3",
        ("a8w8_bpreshuffle", "gfx950,256,64,640,4096,torch.float8_e4m3fn,flydsl,1,0,5,name"),
        ("a8w8_bpreshuffle", "gfx950,256,64,640,4096,torch.float8_e4m3fn,ck,1,0,5,name"),
        "0.1.19.post1",
        "0.1.19.post2",
    ),
    ("2358", blocks("cktile,1,0"), blocks("asm,1,1"), "0.1.11", "0.1.12.post1"),
    ("2526", blocks("asm,1,4"), blocks("asm,1,1"), "0.1.11", "0.1.12"),
    ("3261", blocks("ck,1,0"), blocks("asm,1,1"), "0.1.18", "0.1.19"),
    (
        "4811",
        ("fmoe", moe_row(names=WHOLE("a16_blockscaleFp8_g1u1_vs_silu_1tg_16x256")).replace("950,256", "942,304")),
        ("fmoe", moe_row(names=WHOLE("blockscaleFp8_g1u1_vs_silu_1tg_32x256")).replace("950,256", "942,304")),
        "0.1.19",
        "",
    ),
    ("3471", moe(names=WHOLE("blockscaleFp8_g1u1_vs_silu_32x384")), moe(), "0.1.13.post1", "0.1.16"),
    ("2ee06ca214", moe(names=WHOLE("blockscaleFp8_g1u1_vs_ps_silu_64x128")), moe(), "0.1.11", "0.1.12"),
    (
        "4032",
        moe(token=1, types=FP8, block_m=16, names=f"{CK1},{CK2}"),
        moe(token=2, types=FP8, block_m=16, names=f"{CK1},{CK2}"),
        "0.1.20",
        "",
    ),
    ("3964", moe(token=4, names=f"a,{CK_FP4(2)}"), moe(token=8, names=f"a,{CK_FP4(2)}"), "0.1.20", ""),
    ("3050", moe(types=FP8, ksplit=2, names=f"{CK1},{CK2}"), moe(types=FP8, names=f"{CK1},{CK2}"), "0.1.13", "0.1.14"),
    (
        "3997",
        moe(types=FP8, ksplit=28, names=f"{CK1},{CK2}"),
        moe(types=FP8, ksplit=14, names=f"{CK1},{CK2}"),
        "0.1.17",
        "0.1.18",
    ),
    ("3632", moe(names=f"{CK_FP4(1)},b"), moe(), "0.1.13.post1", "0.1.14"),
    ("3933", moe(names=A8W4("_xcd4", "atomic")), moe(names=A8W4("", "atomic")), "0.1.20", ""),
    (
        "4528",
        moe(token=8192, types=SITU, names=A8W4("", "reduce_persist")),
        moe(token=8192, types=SITU, names=A8W4("", "atomic")),
        "0.1.20",
        "",
    ),
]


@pytest.mark.parametrize(("source", "faulty", "sound", "release", "mended"), FAULTS, ids=[each[0] for each in FAULTS])
def test_a_fault_is_found_in_its_rows_and_releases_only(source, faulty, sound, release, mended):
    assert source in sources(faulty, aiter_of(release)) - sources(sound, aiter_of(release))
    assert not mended or source not in sources(faulty, aiter_of(mended))


def test_each_entry_is_tested_and_names_only_columns_of_its_tables():
    assert {fault.source.rpartition("/")[2] for fault in known_faults()} == {source for source, *_ in FAULTS}
    for fault in known_faults():
        assert Version(fault.since or "0") < Version(fault.before or "9")
        for op in fault.tables:
            assert {column for row in fault.rows for column in row} <= OPERATIONS[op].table.known_columns


def test_an_aiter_that_shows_the_fix_is_free_of_the_fault():
    write("0.1.18/aiter/tuned_gemm.py", "if not torch.cuda.is_current_stream_capturing(): warm()")
    assert sources(bf16("opus,1214,2", OPUS), aiter_of("0.1.18")) == set()
    for release, source, found in (("0.1.20", "workspace not initialized", {"4915"}), ("0.1.30", "mended", set())):
        write(f"{release}/csrc/opus_gemm/opus_gemm.cu", source)
        assert sources(bf16("opus,1214,2", OPUS), aiter_of(release)) == found


@pytest.mark.parametrize(
    ("row", "words"),
    [(bf16("opus,1214,2", OPUS), "aborts graph capture"), (bf16("hipblaslt,412345,0", "Cijk"), "can hang on another")],
)
def test_check_warns_without_an_aiter(row, words):
    (found,) = cli_json("check", write("bf16_tuned_gemm.csv", HEADERS["bf16"], row[1]))["findings"]
    assert (found["level"], found["line"]) == ("warning", 2) and words in found["cause"]
    assert "https://github.com/ROCm/aiter/" in found["remedy"]


def test_aiters_own_rows_get_one_warning():
    own = [gemm_row(m, k=2880) for m in (16, 32, 64)]
    table = write("t.csv", GEMM_HEADER, *own, gemm_row(128, k=2880))
    first, last = cli_json("check", table, "--aiter", tree_with(*own))["findings"]
    assert "this and 2 more of aiter's own rows" in first["cause"] and (first["line"], last["line"]) == (2, 5)


def test_tune_gives_a_faulty_kernel_no_row_even_where_aiter_has_one(tmp_path):
    tree = overlaid(tmp_path)
    (tree / "aiter/ops/gemm_op_a16w16.py").unlink()
    stock = f"gfx950,256,32,128,256,{PLAIN},asm,0,2,5,{ASM('32x64_splitk')}"
    write(tree / "aiter/configs/bf16_tuned_gemm.csv", HEADERS["bf16"], stock)
    env = standins.environment("gfx950", tree, FASTEST="splitk")
    run("tune", "bf16:16x64x256", "bf16:24x128x256", "--iters", 1, env=env)
    (row,) = rows("out/bf16_tuned_gemm.csv")
    assert (row["N"], row["libtype"], row["splitK"]) == ("64", "asm", "1")
    assert [r["splitK"] for r in rows("out/deploy/bf16_tuned_gemm.csv") if r["N"] == "128"] == ["2"]


def test_a_tuned_row_is_left_out_under_an_aiter_that_has_its_fault(tmp_path):
    tree = overlaid(tmp_path)
    env = standins.environment("gfx950", tree, FASTEST="splitk")
    run("tune", "bf16:16x64x256", "--iters", 1, env=env)
    assert [row["N"] for row in rows("out/deploy/bf16_tuned_gemm.csv") if int(row["splitK"]) > 1] == ["64"]
    (tree / "aiter/ops/gemm_op_a16w16.py").unlink()
    assert "can hang when a graph is replayed" in run("deploy", "out", env=env, code=1).stderr
    assert not [row for row in rows("out/deploy/bf16_tuned_gemm.csv") if int(row["splitK"]) > 1]
