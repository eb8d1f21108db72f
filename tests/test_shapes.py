import gzip
from itertools import combinations
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import FP4, MOE_KEY, cli, cli_json, miss, rows, write
from tuner.core.shape import fewest_rows, served_extremes
from tuner.ops.gemm.a4w4.table import A4w4Shape
from tuner.ops.moe.shape import MoeShape
from tuner.ops.registry import op_of
from tuner.workload import logs
from tuner.workload.sources import read_sources, shipped_lists

TYPES = "'torch.bfloat16', 'torch.float4_e2m1fn_x2', 'torch.float4_e2m1fn_x2', 'QuantType.per_1x32', True, False)"
OLD_KEY = f"(256, 8, 4096, 256, 65, 5, 'ActivationType.Silu', {TYPES}"
NEW_KEY = f"('gfx950', 256, 64, 4096, 256, 65, 5, <ActivationType.Silu: 0>, {TYPES}"
USED_KEY = NEW_KEY.replace(" 64,", " 256,")
LOG = [
    "INFO starting",
    f"\x1b[1;36m(Worker_TP1 pid=7)\x1b[0;0m {miss(17, 1024, 512)}",
    f"(Worker_TP0 pid=6) {miss(30, 1024, 512)}",
    "[aiter] shape is M:200, N:512, K:256, not found tuned config in CKGEMM or asmGEMM, will use default config!",
    "shape is M:64, N:96, K:256, found padded_M: 64, N:96, K:256 is tuned on cu_num = 256 in /x/a4w4.csv, kernel name",
    miss(5, 6, 7).replace("a4w4", "a8w8"),
    "shape is M:8, N:16, K:64 dtype='torch.bfloat16', not found tuned config in /x/bf16_tuned_gemm.csv, will use",
    f"[2026-01-01 10:00:00 TP3] [fused_moe] using 2stage default for {OLD_KEY} ",
    f"[fused_moe] using 2stage (kernelName1='a', kernelName2='b') for {NEW_KEY} ",
    f"[fused_moe] no tuned FlyDSL config for {NEW_KEY}, using heuristic FlyDSL fallback (kn1='c', kn2='d')",
    f"[fused_moe] using 2stage (kernelName1='a', kernelName2='b') for {USED_KEY} ",
    f"[fused_moe] using 1stage default for {OLD_KEY.replace('float4_e2m1fn_x2', 'float8_e4m3fn')}",
    "[fused_moe] using 2stage default for (256, 8, 40[aiter] cut off by another rank)",
]


@pytest.mark.parametrize(
    ("m", "n", "tried"),
    [(4, 64, [4, 16]), (24, 64, [24, 32]), (300, 64, [300, 320, 512]), (9000, 8192, [9000, 9088, 8192])],
)
def test_gemm_rows_are_looked_up_in_aiters_order(m, n, tried):
    assert [shape.m for shape in A4w4Shape(m, n, 256).lookup_order()] == tried


def test_a_row_is_audited_at_the_ends_of_what_it_serves():
    assert served_extremes(A4w4Shape(256, 64, 256)) == [129, 255]
    assert served_extremes(MoeShape(16, 256, 64, 4, 2)) == [9, 15]


@given(st.sets(st.integers(1, 600), min_size=1, max_size=5))
def test_no_fewer_rows_would_serve_the_calls(sizes):
    calls = [A4w4Shape(m, 64, 256) for m in sizes]
    found, orders = fewest_rows(calls), [set(call.lookup_order()) for call in calls]
    assert all(order & set(found) for order in orders)
    smaller = combinations(set().union(*orders), len(found) - 1)
    assert not any(all(order & set(fewer) for order in orders) for fewer in smaller)


@pytest.mark.parametrize("name", ["server.log", "server.log.1.gz"])
def test_a_log_gives_its_lookups_once_each(name, monkeypatch):
    monkeypatch.setattr(logs, "_CHUNK", 100)
    text = "\n".join(LOG * 2).encode()
    Path(name).write_bytes(gzip.compress(text) if name.endswith("gz") else text)
    found = cli_json("shapes", name, "--out", "found")
    assert [tuple(shape.values()) for shape in found["gemm"]] == [(64, 96, 256), (208, 512, 256), (32, 1024, 512)]
    assert [row["token"] for row in rows("found/untuned_fmoe.csv")] == ["8", "64", "256", "8"]
    assert found["other_families"] == {}
    assert [len(rows(f"found/{name}_untuned_gemm.csv")) for name in ("bf16", "a8w8_blockscale")] == [1, 1]
    assert len(list(Path("found").iterdir())) == 4
    assert read_sources([name]).requests[0].origin == f"{name}:2"


def test_the_runtimes_miss_lines_read_back():
    shapes = [A4w4Shape(3, 64, 256), MoeShape(5, 256, 64, 4, 2)]
    Path("misses.log").write_text("\n".join(op_of(shape).log.miss_line(shape) for shape in shapes))
    assert [request.shape for request in read_sources(["misses.log"]).requests] == shapes


def test_a_log_without_aiter_lines_names_the_likely_cause():
    assert "VLLM_ROCM_USE_AITER=1" in cli("shapes", write("server.log", "INFO started"), code=2).stderr


def test_tasks_typed_shapes_and_tables_mix():
    task = write(
        "task.yml",
        "tests:\n  - {m: 1, n: 16, k: 64}\nbenchmarks:",
        '  - {"m": 4, "n": 2880, "k": 512, "seed": 1}',
        "  - {dhidden: 7168, dexpert: 256, nroutedexperts: 256, nexpertspertoken: 8, nsharedexperts: 1, bs: 16}",
    )
    table = write("untuned.csv", MOE_KEY, f"24,512,64,4,2,{FP4}", f"32,512,64,4,2,{FP4}")
    listed = cli("shapes", task, "M=8,N=64,K=256", "(2, 64, 256)", table).stdout.split()
    assert listed == ["2x64x256", "8x64x256", "4x2880x512", "32x512x64x4x2", "16x7168x256x257x9"]


def test_an_unusable_shape_does_not_stop_the_others():
    result = cli("shapes", write("a4w4/s.csv", "M,N,K", "4,64,100", "-1,64,256", "4,64,256"), code=1)
    assert result.stdout.split() == ["4x64x256"]
    assert (
        "s.csv:2: 4x64x100: K = 100 is not a multiple of 64" in result.stderr and "s.csv:3: M must be" in result.stderr
    )


@pytest.mark.parametrize("name", shipped_lists())
def test_every_shipped_list_can_be_tuned(name):
    reading = read_sources([name])
    assert reading.requests and not reading.refusals
    assert not any(request.shape.fault() for request in reading.requests)


def test_a_task_with_an_impossible_date_is_refused():
    task = write("task.yml", "deadline: 2026-02-30", "tests:\n  - {m: 1, n: 16, k: 64}")
    assert "task.yml: not YAML: day" in cli("shapes", task, code=2).stderr


def test_op_says_which_gemm_a_list_a_task_or_a_typed_shape_is_for():
    sources = write("s.csv", "M,N,K", "1,64,256"), write("task.yml", "tests:\n  - {m: 2, n: 64, k: 256}"), "3x64x256"
    assert cli("shapes", *sources, "--op", "bf16").stdout.split() == [f"bf16:{m}x64x256" for m in (1, 2, 3)]
