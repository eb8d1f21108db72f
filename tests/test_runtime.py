"""tuner.runtime, on the GPU if there is one and else in Triton's interpreter."""

import gc
import os
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

import standins
from support import GEMM_HEADER, GEMM_TABLE, MOE_HEADER, MOE_TABLE, cli, gemm_row, moe_row, python, rows, write
from tuner import runtime
from tuner.core.settings import Settings
from tuner.kernels.device import detect_device
from tuner.kernels.tensor_cache import TensorCache
from tuner.ops.gemm.a4w4.case import A4w4Case
from tuner.ops.gemm.a4w4.table import A4w4Shape
from tuner.ops.moe.case import MoeCase
from tuner.ops.moe.shape import MoeShape
from tuner.quant.draw import Draw
from tuner.runtime import choices, misses
from tuner.workload.sources import typed_shape

DEVICE = detect_device()
HERE = f"{DEVICE.gfx},{DEVICE.cu_num}"
KERNEL = (
    "triton_gemm/BLOCK_K=256/BLOCK_M={}/BLOCK_N=128/DOT_SCALED=0/FUSE_QUANT=1/SPLIT_K=2/num_stages=2/num_warps=4".format
)


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(misses, "policy", misses.Policy())
    choices.forget_choices()


def case(m=20, seed=0):
    return A4w4Case(A4w4Shape(m, 64, 512), Draw(seed, False, DEVICE.kind), Settings())


def table(name, **kernels):
    return write(
        name, GEMM_HEADER, *(gemm_row(m[1:], 64, 512, k).replace("gfx950,256", HERE) for m, k in kernels.items())
    )


def kernel_for(m):
    choices.choices.clear()
    made = case(m)
    assert not made.judge(runtime.gemm(*made.args), [("triton",)]).fault
    return str(next(iter(choices.choices.values())).candidate)


def test_gemm_follows_the_variable_with_aiters_padding():
    default = kernel_for(20)
    os.environ["AITER_CONFIG_GEMM_A4W4"] = (
        f"{table('a.csv', m32=KERNEL(32))}:{table('b.csv', m32=KERNEL(16), m64=KERNEL(64))}"
    )
    assert [kernel_for(m) for m in (20, 40)] == [KERNEL(32), KERNEL(64)]
    assert default not in (KERNEL(32), KERNEL(64))


def test_dispatch_overrides_the_table_but_not_a_closer_row_and_activate_replaces_it():
    table(f"a/{GEMM_TABLE}", m24=KERNEL(16), m32=KERNEL(32))
    write("a/dispatch.csv", "gfx,cu_num,M,N,K,kernel,table_kernel", f"{HERE},32,64,512,{KERNEL(64)},{KERNEL(32)}")
    runtime.activate("a")
    assert [kernel_for(m) for m in (20, 24)] == [KERNEL(64), KERNEL(16)]
    runtime.activate(table(f"b/{GEMM_TABLE}", m32=KERNEL(32)).parent)
    assert kernel_for(20) == KERNEL(32)
    with pytest.raises(ValueError, match="name the --out"):
        runtime.activate("nowhere")


@pytest.mark.parametrize("kernel", [KERNEL(24), "aiter_gone/x=1", "triton_gemm/BLOCK_M=16"])
def test_a_kernel_that_raises_warns_once_and_gives_way_to_the_default(kernel):
    runtime.activate(table(f"a/{GEMM_TABLE}", m32=kernel).parent)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        faults = [made.judge(runtime.gemm(*made.args), [("triton",)]).fault for made in (case(20), case(20), case(21))]
    assert faults == [""] * 3
    assert sum("the default runs instead" in str(warning.message) for warning in caught) == 1


def test_threads_get_results_of_their_own():
    cases = [case(seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as threads:
        outs = list(threads.map(lambda made: runtime.gemm(*made.args), cases))
    assert [made.judge(out, [("triton",)]).fault for made, out in zip(cases, outs, strict=True)] == [""] * 4


def test_typed_weights_strided_activations_and_empty_batches():
    a, b, b_scale = case().args
    typed = b.view(torch.float4_e2m1fn_x2), b_scale.view(torch.float8_e8m0fnu)
    assert torch.equal(runtime.gemm(a.T.contiguous().T, *typed), runtime.gemm(a, b, b_scale))
    assert runtime.gemm(a[:0], b, b_scale).shape == (0, 64)


def test_arguments_that_do_not_fit_are_refused():
    a, b, b_scale = case().args
    runtime.gemm(a, b, b_scale)
    for args, words in (
        ((a.float(), b, b_scale), "bf16"),
        ((a[:, :256], b, b_scale), "must be"),
        ((a, b, b_scale[:8].clone()), "padded"),
        ((a, b, b_scale[:64].clone()), "padded"),  # as many as unshuffled ones
        ((a, b, b_scale.T.contiguous()), "padded"),
    ):
        with pytest.raises(ValueError, match=words):
            runtime.gemm(*args)
    assert torch.equal(runtime.gemm(a, b, b_scale[:64].view(2, 512)), runtime.gemm(a, b, b_scale))


def served(moe, **changes):
    """`runtime.fused_moe` on a case's tensors, as aiter's would be called."""
    given, call = moe.tensors._asdict(), moe.shape.call
    given |= {"activation": moe.shape.act_type, "gate_mode": call.gate_mode, "swiglu_limit": call.swiglu_limit or None}
    given |= {"hidden_pad": call.hidden_pad, "intermediate_pad": call.intermediate_pad, **changes}
    first = [given.pop(name) for name in ("hidden", "w1", "w2", "topk_weights", "topk_ids")]
    return runtime.fused_moe(*first, **given)


def moe_case(text="3x256x64x2x1", **call):
    shape = typed_shape(text).with_call({name: str(value) for name, value in call.items()})
    return MoeCase(shape, Draw(0, False, DEVICE.kind), Settings())


@pytest.mark.parametrize("call", [{}, {"bias": 1}])
def test_moe_arguments_that_do_not_fit_are_refused_after_a_call_that_did(call):
    moe = moe_case(**call)
    tensors = moe.tensors
    by_expert = {"w1_scale": tensors.w1_scale.view(2, 128, 8), "w2_scale": tensors.w2_scale.view(2, -1)}
    assert torch.equal(served(moe), served(moe, **by_expert))
    for changes, words in (
        ({"topk_weights": tensors.topk_ids, "topk_ids": tensors.topk_weights}, "swapped"),
        ({"w2_scale": tensors.w2_scale[:, :2].clone()}, "scales of w2"),
        ({"w1_scale": tensors.w2_scale, "w2_scale": tensors.w1_scale}, "scales of w1"),
        ({"bias1": tensors.topk_weights, "bias2": None}, "together"),
        ({"bias1": tensors.topk_weights, "bias2": tensors.topk_weights}, r"bias1 must be float32 \[2, 128\]"),
        ({"expert_mask": tensors.topk_ids}, "expert_mask must be a vector"),
        ({"swiglu_limit": -1}, "must be a positive number"),
    ):
        with pytest.raises(ValueError, match=words):
            served(moe, **changes)


GPT_OSS = {"bias": 1, "hidden_pad": 64, "intermediate_pad": 24, "global_experts": 4, "choices": 2}


@pytest.mark.parametrize(
    ("text", "call", "family"),
    [
        ("3x256x64x2x2:act_type=Swiglu:q_dtype_a=bf16", GPT_OSS, "triton_moe"),
        ("256x64x64x1x1:act_type=Swiglu", {"swiglu_limit": 5}, "triton_moe"),
        ("256x64x64x2x1:act_type=Swiglu:q_dtype_a=fp8", {"gate_mode": "interleave", "bias": 1}, "torch_moe"),
    ],
)
def test_a_moe_call_with_options_gets_the_format_that_aiter_would_choose(text, call, family):
    moe = moe_case(text, **call)
    rule = moe.shape.format.rules[0]
    assert not moe.judge(served(moe), [(rule, rule)]).fault
    assert [choice.candidate.family for choice in choices.choices.values()] == [family]


def test_a_nan_in_the_input_spoils_its_own_row_and_no_other():
    made = case(3)
    calls = [(made.args[0], lambda x: runtime.gemm(x, *made.args[1:]))]
    for moe in (moe_case(swiglu_limit=3), moe_case("3x256x64x2x1:act_type=Swiglu:q_dtype_a=bf16")):
        calls.append((moe.tensors.hidden, lambda x, moe=moe: served(moe, hidden=x)))
    for x, call in calls:
        x[1, 37] = torch.nan
        out = call(x)
        assert not out[1].isfinite().any() and out[::2].isfinite().all()


def test_a_derived_form_follows_its_tensor_and_dies_with_it():
    doubled, tensor = TensorCache(lambda t: t * 2, copies=True), torch.ones(4)
    assert doubled(tensor) is doubled(tensor)
    assert doubled(tensor.add_(1)).tolist() == [4] * 4
    tensor.data = torch.zeros(4)
    made = weakref.ref(doubled(tensor))
    assert made().tolist() == [0] * 4
    del tensor
    gc.collect()
    assert made() is None


def test_both_ops_compile_into_one_graph():
    moe = MoeCase(MoeShape(3, 256, 64, 2, 1), Draw(0, False, DEVICE.kind), Settings())
    gemm = A4w4Case(A4w4Shape(3, 16, 256), Draw(0, False, DEVICE.kind), Settings())
    hidden, w1, w2, w1_scale, w2_scale, weights, ids = moe.args
    b, b_scale = gemm.args[1].view(torch.float4_e2m1fn_x2), gemm.args[2].view(torch.float8_e8m0fnu)

    def layer(x):
        mixed = runtime.fused_moe(x, w1, w2, weights, ids, w1_scale=w1_scale, w2_scale=w2_scale)
        return mixed, runtime.gemm(mixed, b, b_scale)

    mixed, out = torch.compile(layer, fullgraph=True, backend="inductor" if hidden.is_cuda else "aot_eager")(hidden)
    assert not moe.judge(mixed, [("triton", "triton")]).fault
    assert torch.equal(out, layer(hidden)[1])


def test_a_moe_call_with_options_compiles_into_one_graph():
    moe = moe_case("3x256x64x2x2:act_type=Swiglu:q_dtype_a=bf16", **GPT_OSS)
    options = {name: moe.operands[name] for name in ("w1_scale", "w2_scale", "bias1", "bias2", "expert_mask")}
    hidden, w1, w2, _, _, weights, ids, *_ = moe.args

    def layer(x):
        return runtime.fused_moe(x, w1, w2, weights, ids, activation="Swiglu", hidden_pad=64, **options)

    out = torch.compile(layer, fullgraph=True, backend="inductor" if hidden.is_cuda else "aot_eager")(hidden)
    assert not moe.judge(out, [(None, None)]).fault


def test_moe_types_may_be_named_as_aiter_names_them():
    moe = MoeCase(MoeShape(3, 256, 64, 2, 1), Draw(0, False, DEVICE.kind), Settings())
    hidden, w1, w2, w1_scale, w2_scale, weights, ids = moe.args
    call = partial(runtime.fused_moe, hidden, w1, w2, weights, ids, w1_scale=w1_scale, w2_scale=w2_scale)
    first, second = (call(activation="ActivationType.Silu", quant_type="QuantType.per_1x32") for _ in range(2))
    assert torch.equal(first, second) and not moe.judge(first, [("triton", "triton")]).fault
    for options in ({"activation": "ActivationType.Gelu"}, {"doweight_stage1": True}, {"a1_scale": ids}):
        with pytest.raises(ValueError, match="as given needs aiter"):
            call(**{"activation": "ActivationType.Silu", "quant_type": "QuantType.per_1x32", **options})


def test_misses_are_appended_once_in_a_form_that_tune_reads():
    runtime.activate(table(f"a/{GEMM_TABLE}", m32=KERNEL(32)).parent, misses="misses.log")
    for m in (20, 3, 3):
        kernel_for(m)
    assert len(Path("misses.log").read_text().splitlines()) == 1
    assert cli("shapes", "misses.log").stdout == "16x64x512\n"


def test_online_tuning_keeps_its_result_for_later_processes():
    script = """
        import torch
        from tuner import runtime
        from tuner.runtime.choices import choices
        runtime.activate("learnt", online=600)
        runtime.gemm(torch.ones(20, 256).bfloat16(), torch.zeros(64, 128).byte(), torch.zeros(256, 8).byte())
        print(json.dumps([str(served.candidate) for served in choices.values()]))
    """
    env = standins.environment("toy", CUDA_VISIBLE_DEVICES="")
    assert python(script, env) == python(script, {**env, "TOY_LOG": "binds.log"}) == ["toy/kind=good/number=3"]
    assert [row["M"] for row in rows(f"learnt/{GEMM_TABLE}")] == ["32"]
    assert len(Path("binds.log").read_text().splitlines()) == 1


def test_ranks_that_activate_one_directory_at_once_each_read_a_whole_table():
    write(f"a/{GEMM_TABLE}", GEMM_HEADER, *(gemm_row(m) for m in range(1, 2001)))
    write(f"a/{MOE_TABLE}", MOE_HEADER, moe_row())
    script = """
import os
from tuner import runtime
for rank in range(8):
    if not os.fork():
        runtime.activate("a")
        os.write(1, b"%d " % len(open(os.environ["AITER_CONFIG_GEMM_A4W4"]).readlines()))
        os._exit(0)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], env=standins.environment("", standins.AITER_TREE))
    assert printed.split() == [b"2004"] * 8


def test_where_aiter_runs_it_gets_a_call_with_options_as_it_was_made():
    script = """
        from tuner import runtime
        from tuner.ops.moe import calls
        from tuner.ops.moe.case import MoeCase
        from tuner.ops.moe.shape import MoeShape
        from tuner.quant.draw import Draw
        from tuner.core.settings import Settings
        shape = MoeShape(3, 256, 64, 2, 1).with_call({"bias": "1"})
        moe = MoeCase(shape, Draw(0, False, "cpu"), Settings())
        hidden, w1, w2, w1_scale, w2_scale, weights, ids, bias1, bias2 = moe.args
        seen = []
        calls.fused_moe = lambda *args, **more: seen.append([args[1] is w1, more["hidden_pad"], "bias1" in more])
        common = {"w1_scale": w1_scale, "w2_scale": w2_scale, "hidden_pad": 64}
        for options in ({"bias1": bias1, "bias2": bias2}, {"bias1": bias1, "bias2": bias2}, {"bias1": bias1}, {}):
            runtime.fused_moe(hidden, w1, w2, weights, ids, **common, **options)
        print(json.dumps(seen))
    """
    seen = python(script, standins.environment("gfx950", standins.AITER_TREE))
    assert seen == [[True, 64, True]] * 3 + [[False, 64, False]]  # a plain call's weights are marked as shuffled
