"""What is read from a server's log: every wording of aiter's, as ranks and containers leave it."""

import gzip
import json
import lzma
from pathlib import Path

import pytest

from support import ROOT, cli, cli_json, miss, rows, write
from tuner.ops.gemm.bf16.table import Bf16Shape
from tuner.ops.registry import aiter_operations, op_of
from tuner.service.follow import new_lookups
from tuner.workload.sources import read_sources

CASES = ROOT / "tests/cases"
SIZES, PADDED = "M:17, N:64, K:256", "found padded_M: 32, N:64, K:256"
MISS = "not found tuned config in /tmp/aiter_configs/{}.csv, will use default config!".format
TYPES = "dtype='torch.bfloat16' otype='torch.float32' bias=True, scaleAB=False, bpreshuffle=False"
TYPED, INT8 = "bf16:17x64x256:bias=True:outdtype=float32", "q_dtype_w:torch.int8"
LOOKUPS = [
    (f"shape is {SIZES} {TYPES}, {MISS('bf16_tuned_gemm')} using torch solution:0", TYPED, False),
    (f"shape is {SIZES} {TYPES} , {MISS('renamed')}", TYPED, False),
    (
        f"shape is {SIZES} {TYPES} {PADDED} is tuned on cu_num = 80 in /x/a.csv, libtype is asm, kernel name",
        TYPED,
        True,
    ),
    (f"shape is {SIZES}, {INT8}, {MISS('a8w8_tuned_gemm')}", "a8w8:17x64x256:q_dtype_w=int8", False),
    (
        f"shape is {SIZES}, q_dtype_w:torch.float8_e4m3fnuz, {MISS('a8w8_bpreshuffle_tuned_gemm')}",
        "a8w8_bpreshuffle:17x64x256:q_dtype_w=float8_e4m3fnuz",
        False,
    ),
    (
        f"shape {SIZES} {INT8}, {PADDED} is tuned, in /x/a8w8_tuned_gemm.csv! kernelName is a8w8_rowwise (kernelId 3)!",
        "a8w8:17x64x256:q_dtype_w=int8",
        True,
    ),
    (f"shape is {SIZES}, {MISS('dsv4_a8w8_blockscale_tuned_gemm')}", "a8w8_blockscale:17x64x256", False),
    (
        f"shape is {SIZES}, {PADDED} is tuned on cu_num = 256 in /a4w4/a8w8_blockscale_bpreshuffle_tuned_gemm_x.csv ,",
        "a8w8_blockscale_bpreshuffle:17x64x256",
        True,
    ),
    (f"shape is {SIZES}, {MISS('my_fp8_bpreshuffle')}", "a8w8_blockscale_bpreshuffle:17x64x256", False),
    (f"shape is {SIZES}, {MISS('my_fp4')}", "17x64x256", False),
]


def found(*lines):
    reading = read_sources([str(write("server.log", *lines))])
    return [(str(request.shape), request.is_served) for request in reading.requests], reading


@pytest.mark.parametrize(("line", "shape", "is_hit"), LOOKUPS)
def test_each_wording_gives_its_table_and_its_whole_key(line, shape, is_hit):
    shapes, reading = found(f"(Worker_TP0 pid=6) [aiter] {line}")
    assert shapes == [(shape, is_hit)] and not reading.others
    assert not [note for note in reading.notes if "GEMM lines" in note or "understood" in note]


@pytest.mark.parametrize(
    ("line", "other"),
    [
        (f"shape is {SIZES}, {MISS('a4w4_mxscale_bpreshuffle_tuned_gemm')}", "a4w4_mxscale_bpreshuffle"),
        (f"shape is {SIZES}, {MISS('a8w8_mxscale_bpreshuffle_tuned_gemm')}", "a8w8_mxscale_bpreshuffle"),
        (f"shape is {SIZES} {TYPES}, {MISS('a16w4_tuned_gemm')}", "a16w4"),
        (f"shape is {SIZES}, {MISS('a8w8_tuned_gemm')}", "a8w8 without its types"),
        (f"shape is B:2, {SIZES} dtype is bf16, not found tuned config in CKGEMM, will use default config!", "batched"),
        (f"shape is B:2, {SIZES}, exact miss on gfx = gfx950; using padded_M: 32", "batched"),
    ],
)
def test_a_lookup_in_a_table_that_is_not_ours_is_counted_and_never_tuned(line, other):
    shapes, reading = found(line)
    assert not shapes and reading.others == {f"{other} GEMM": 1}
    assert f"{other} GEMM (1)" in cli("shapes", "server.log", "--op", "a4w4", code=2).stderr


def test_op_settles_a_line_whose_table_was_renamed():
    log = write("server.log", f"shape is {SIZES}, {MISS('mine')}", f"shape is {SIZES}, {INT8}, {MISS('mine')}")
    result = cli("shapes", log, code=2)
    assert not result.stdout.strip() and "for which give --op (2)" in result.stderr
    assert cli("shapes", log, "--op", "a8w8_blockscale").stdout == "a8w8_blockscale:32x64x256\n"
    assert cli("shapes", log, "--op", "a8w8").stdout == "a8w8:32x64x256:q_dtype_w=int8\n"


def test_a_line_that_holds_the_messages_of_many_ranks_gives_them_all():
    shapes = [op.examples[0].with_batch(batch) for op in aiter_operations() for batch in (16, 32, 64)]
    line = "".join(f"(Worker_TP{rank} pid=7) [aiter] {op_of(s).log.miss_line(s)}" for rank, s in enumerate(shapes))
    cut_short = f"[aiter] shape is M:8, N:1{miss(5)}"
    read, reading = found(line, cut_short)
    assert len(line) > 2000 and sorted(read) == sorted((str(shape), False) for shape in [*shapes, "5x64x256"])
    assert "server.log:2: a line of aiter's is not understood (1 distinct in all)" in reading.notes


def test_many_batch_sizes_come_down_to_one_row_for_each_power_of_two():
    calls = [Bf16Shape(m, n, 512) for n in (256, 8192) for m in range(1, 9000, 7)]
    write("server.log", *(op_of(call).log.miss_line(call) for call in calls))
    cli("shapes", "server.log", "--out", "found")
    tuned = {Bf16Shape.from_cells(cells) for cells in rows("found/bf16_untuned_gemm.csv")}
    assert all(tuned & set(call.lookup_order()) for call in calls)
    assert sorted(shape.m for shape in tuned if shape.n == 8192) == [2**power for power in range(4, 14)]
    assert len(tuned) == 10 + 11  # only wide layers share the row of 8192 with all larger M


def test_a_table_with_a4w4s_columns_is_taken_for_the_block_scaled_one_that_it_is():
    table = CASES / "05-a8w8_blockscale_tuned_gemm.csv"
    listed = cli_json("shapes", table)
    assert listed["gemm"] == [] and listed["a8w8_blockscale"] == [{"M": 16, "N": 6144, "K": 3072}]
    assert not [finding for finding in cli_json("check", table)["findings"] if finding["level"] == "error"]
    assert "1 exact" in cli("coverage", table, "a8w8_blockscale:16x6144x3072").stdout
    assert "no shapes for a table here" in cli("coverage", table, "16x6144x3072", code=2).stderr
    cli("merge", table, "--out", "merged.csv")
    assert [row["libtype"] for row in rows("merged.csv")] == ["cktile"]
    cli("merge", table, "--out", "a4w4_blockscale_tuned_gemm.csv", code=2)


def test_aiters_warning_is_passed_on():
    said = cli("shapes", CASES / "10-not-shuffled.log").stderr
    assert "10-not-shuffled.log:1: aiter warns" in said and "not understood" not in said


def test_a_log_in_which_aiter_looked_nothing_up_says_so():
    for log in (CASES / "11-aiter-lines-no-lookups.log", write("server.log", "[aiter] import [module_norm]")):
        said = cli("shapes", log, code=2).stderr
        assert "aiter ran and logged no lookup" in said and "no lines of aiter's" not in said


def test_a_containers_json_log_is_read():
    assert cli("shapes", CASES / "13-container-json.log").stdout == "16x4096x256x64x8\n"
    lines = (json.dumps({"log": "[fused_moe] new words\n", "time": time}) for time in range(3))
    assert "server.log:1: a line of aiter's is not understood (1 distinct in all)" in found(*lines, miss(5))[1].notes


def test_a_key_without_a_device_is_read():
    assert cli("shapes", CASES / "15-twelve-field-key.log").stdout.split() == ["64x2112x7168", "16x4096x256x64x8"]


def test_a_line_that_was_copied_from_a_web_page_is_read():
    line, shape, _ = LOOKUPS[-1]
    assert found(line.replace(" ", "\xa0"))[0] == [(shape, False)]


def moe_line(sizes="16, 7168, 2048, 32, 8", result="default"):
    types = "'torch.bfloat16', 'torch.float4_e2m1fn_x2', 'torch.float4_e2m1fn_x2', 'QuantType.per_1x32', True, False"
    return f"[aiter] [fused_moe] using 2stage {result} for (256, {sizes}, 'ActivationType.Silu', {types})"


def test_a_hit_is_tuned_at_the_size_of_the_row_that_it_found():
    hit = "shape is M:{}, N:64, K:256, found padded_M: {}, N:64, K:256 is tuned on cu_num = 256 in a4w4.csv".format
    log = write("server.log", hit(1, 1), hit(24, 24), hit(33, 64), miss(3), moe_line(result="(kernelName1='a')"))
    rows = ["1x64x256", "16x64x256", "24x64x256", "64x64x256", "16x7168x2048x32x8"]
    assert cli("shapes", log).stdout.split() == rows
    followed = {str(request.shape) for request in new_lookups([str(log)], {}, True)[0]}
    assert followed == {*rows, "3x64x256"} - {"16x64x256"}


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ("duplicate tuned rows (primary) in /tmp/tuned_fmoe.csv; keeping first match for 3 rows", None),
        ("duplicate tuned rows after disabling act_type in /tmp/tuned_fmoe.csv; keeping first match for 9 rows", None),
        ("duplicate fallback rows after disabling act_type in /tmp/tuned_fmoe.csv; keeping first match", None),
        ("flydsl unavailable and no fallback for (256, 16), using default heuristics", "has no FlyDSL"),
        ("Opus stage2 config unsupported (bias); using default heuristics", "does not suit the call"),
    ],
)
def test_aiters_routine_lines_are_understood(line, note):
    notes = found(f"[aiter] [fused_moe] {line}", miss(5))[1].notes
    assert [note in said for said in notes if said.startswith("server.log:1")] == ([True] if note else [])


@pytest.mark.parametrize(
    ("header", "experts"),
    [
        ("[2026-01-01 10:00:00] server_args=ServerArgs(tp_size=8, step_size=4, ep_size=8, dp_size=1)", 256),
        ("[2026-01-01 10:00:00] server_args={'tp_size': 8, 'ep_size': 4}", 128),
        ("(Worker_TP0_EP0 pid=7) INFO [EP Rank 0/8] Expert parallelism is enabled.", 256),
        ("Engine kwargs: {'tensor_parallel_size': 2, 'enable_expert_parallel': True, 'data_parallel_size': 4}", 256),
        ("Engine kwargs: {'tensor_parallel_size': 8, 'enable_expert_parallel': False}", 0),
        ("server_args=ServerArgs(tp_size=8, ep_size=1, step_size=8)", 0),
        ("INFO Received request 1: prompt: 'what does ep_size=8 mean?'", 0),
    ],
)
def test_a_header_with_expert_parallelism_gives_the_calls_a_mask(header, experts):
    (row,) = found(header, moe_line())[1].rows(None)
    assert row.shape.call.global_experts == experts


def test_the_mask_holds_for_its_own_log_and_for_lines_that_are_followed_later():
    log, other = write("ep.log", "server_args=ServerArgs(ep_size=8)"), write("tp.log", moe_line("16, 512, 256, 64, 8"))
    positions = new_lookups([str(log)], {}, False)[1]
    write(log, "server_args=ServerArgs(ep_size=8)", moe_line())
    assert [request.ep for request in new_lookups([str(log)], positions, False)[0]] == [8]
    assert [row.shape.is_masked for row in read_sources([str(log), str(other)]).rows(None)] == [True, False]
    assert "but --ep outranks that" in cli("shapes", log, "--ep", 4).stderr


@pytest.mark.parametrize(
    ("name", "saved", "cause"),
    [
        ("server.log", lambda text: text.encode("utf-16"), "not UTF-8 text"),
        ("server.log.xz", lambda text: lzma.compress(text.encode()), "a .xz archive"),
        ("shapes.xlsx", lambda text: b"PK\3\4" + gzip.compress(text.encode()), "save its sheet as CSV"),
        ("bf16.csv.gz", lambda text: gzip.compress(text.encode())[:-20], "cannot be unpacked as gzip"),
    ],
)
def test_a_file_that_cannot_be_read_gets_its_true_cause(name, saved, cause):
    Path(name).write_bytes(saved("\n".join(map(miss, range(1, 99)))))
    assert cause in cli("shapes", name, code=2).stderr
