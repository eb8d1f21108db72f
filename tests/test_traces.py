"""Traces of torch's profiler as a source."""

import gzip
import html
import json
from itertools import chain, count
from pathlib import Path

import pytest

from support import cli, cli_json, write
from tuner.workload.sources import read_sources

BF16, FP8, FP4 = "c10::BFloat16", "c10::Float8_e4m3fn", "c10::Float4_e2m1fn_x2"
_NUMBERS = count(1)


def event(category, name, start, length=1, thread=7, **args):
    return {"ph": "X", "cat": category, "name": name, "pid": 7, "tid": thread, "ts": start, "dur": length, "args": args}


def op(name, start, sizes, types=None, scalars=(), us=None, kernel="k", thread=7):
    """An op with a launch inside it, and its kernel unless it is only captured."""
    number, types = next(_NUMBERS), types or [BF16] * len(sizes)
    inputs = {"Input Dims": sizes, "Input type": types, "Concrete Inputs": list(scalars)}
    return [
        event("cpu_op", name, start, 50, thread, **inputs),
        event("cuda_runtime", "hipModuleLaunchKernel", start + 20, 5, thread, correlation=number, kernel=kernel),
        *([event("kernel", kernel, start + 40, us, 1, correlation=number)] if us else []),
    ]


def gemm(start, m, n, k, **more):
    inner = event(
        "cpu_op",
        "aten::mm",
        start + 10,
        30,
        more.get("thread", 7),
        **{"Input Dims": [[m, k], [k, n]], "Input type": [BF16] * 2},
    )
    return [inner, *op("aiter::gemm_a16w16", start, [[m, k], [n, k], []], **more)]


def capture(start, m):
    edges = [
        event("cuda_runtime", f"hipStream{edge}Capture", start + at, correlation=0)
        for edge, at in (("Begin", 0), ("End", 300))
    ]
    return [*edges, *gemm(start + 100, m, 1280, 4096), *gemm(start + 200, m, 4096, 1024)]


def replay(annotation):
    launch = [event("user_annotation", annotation, 0, 100), event("cuda_runtime", "hipGraphLaunch", 10, correlation=-1)]
    return [*launch, event("kernel", "k", 55, 9, correlation=-1), event("kernel", "k", 40, 12, correlation=-1)]


def saved(name, *events):
    return write(name, json.dumps({"schemaVersion": 1, "traceEvents": [{"ph": "M", "name": "x"}, *chain(*events)]}))


def traced(*paths):
    return [tuple(found.values()) for found in cli_json("shapes", *paths)["traced"]]


EAGER = (
    gemm(0, 2048, 1280, 4096, us=100),
    gemm(1000, 2048, 1280, 4096, us=110),
    gemm(1000, 2048, 8192, 4096, us=600, thread=8),
    op("aten::mm", 3000, [[4, 4096], [4096, 999]], us=7),
)


def test_the_plan_and_the_report_say_what_cannot_be_tuned_and_its_share():
    path = saved("trace.json", op("aten::bmm", 0, [[2, 4, 64], [2, 64, 8]], us=25), gemm(100, 16, 64, 256, us=75))
    line = "aten::bmm 2x4x64 2x64x8 takes 25.0% of the kernels&#39; time in trace.json"
    assert cli_json("tune", path, "--dry-run")["untuned"] == [html.unescape(line)]
    cli("tune", path)
    cli("report", "out")
    assert line in Path("out/report.html").read_text()


def test_shapes_come_by_their_time_and_an_inner_product_is_not_counted_again():
    path = saved("trace.json", *EAGER)
    assert traced(path) == [("bf16:2048x8192x4096", 1, 600), ("bf16:2048x1280x4096", 2, 210)]
    assert "7 µs go to products that read no table of ours" in cli("shapes", path).stderr
    assert [row.traced_us for row in read_sources([str(path)]).rows(None)] == [600, 210]
    Path("rank0.pt.trace.json.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert traced("rank0.pt.trace.json.gz") == traced(path)


@pytest.mark.parametrize("annotation", ["step[DECODE bs=30]", "execute_32_context_0(0)_generation_32(32)"])
def test_a_replay_is_matched_by_order_with_the_capture_of_its_own_size(annotation):
    captures = saved("capture.json", capture(0, 16), capture(1000, 32), capture(2000, 64))
    found = traced(saved("replay.json", replay(annotation)), captures)
    assert found[:2] == [("bf16:32x1280x4096", 1, 12), ("bf16:32x4096x1024", 1, 9)]
    assert {us for _, _, us in found[2:]} == {0} and len(found) == 6


def test_a_replay_that_cannot_be_matched_says_that_graphs_hide_its_shapes():
    alone = saved("replay.json", replay("other"))
    assert "graphs hide the shapes of 100%" in cli("shapes", alone, code=2).stderr
    assert "graphs hide the shapes" in cli("shapes", alone, saved("c.json", capture(0, 16), capture(1000, 32))).stderr


def test_quantised_products_and_the_moe_give_their_own_keys():
    sizes = [[5, 512], [8, 512, 256], [8, 512, 128], [5, 2], [5, 2], *[[]] * 16]
    scalars = [*[""] * 6, "0", "3", "False", *[""] * 8, "0", "64", "", ""]
    path = saved(
        "trace.json",
        op("aiter::gemm_a8w8_blockscale", 0, [[2, 8, 512], [256, 512]], [FP8, FP8], us=3),
        op("aiter::gemm_a4w4", 100, [[16, 256], [64, 256]], [FP4, FP4], us=2),
        op("aiter::fused_moe_", 200, sizes, [BF16, FP4, FP4, *[""] * 18], scalars, us=1),
    )
    assert [shape for shape, _, _ in traced(path)] == ["a8w8_blockscale:16x256x512", "16x64x512", "5x512x256x8x2"]
    assert read_sources([str(path)]).rows(None)[-1].shape.call.intermediate_pad == 64


def test_a_trace_without_sizes_or_an_end_says_so():
    bare = saved("bare.json", [event("cpu_op", "aiter::gemm_a16w16", 0)])
    assert "profile with record_shapes" in cli("shapes", bare, code=2).stderr
    cut = write("cut.json", saved("trace.json", *EAGER).read_text()[:-30])
    assert "cut off or damaged" in cli("shapes", cut, code=2).stderr
