"""Each type of MoE: its reference, and what its limits pass and reject."""

from dataclasses import replace

import pytest
import torch

from support import python
from tuner.core.machine import Machine
from tuner.core.settings import Settings
from tuner.kernels.device import detect_device
from tuner.measure.bench import Bench, Wrong
from tuner.ops.family import Launcher
from tuner.ops.moe import arithmetics
from tuner.ops.moe.case import MoeCase
from tuner.ops.moe.families import TorchMoe
from tuner.ops.moe.formats import FORMATS
from tuner.ops.moe.operands import ArgumentNamer
from tuner.ops.moe.operation import EXAMPLES
from tuner.ops.moe.reference import activate, local_ids, mixture, quantised
from tuner.ops.moe.shape import MoeShape
from tuner.ops.moe.weights import Matrices, split_gate_up
from tuner.quant.draw import Draw
from tuner.workload.sources import typed_shape

MACHINE = Machine(detect_device())
DEVICE = MACHINE.device.kind
FP8 = "q_dtype_a=fp8:q_dtype_w=fp8"
MASK = {"global_experts": "8", "choices": "3"}


def shape_of(text, **call):
    return typed_shape(text).with_call({name: str(value) for name, value in call.items()})


def test_there_is_an_example_of_each_format():
    assert {shape.format.label for shape in EXAMPLES} == {each.label for each in FORMATS.values()}


@pytest.mark.parametrize("device", ["gfx950:256", "gfx942:304"])
def test_our_reference_agrees_with_aiters_on_tensors_that_aiter_laid_out(real, device):
    script = """
        import aiter
        from dataclasses import replace
        from moe_by_aiter import call_and_result, is_known
        from tuner.ops.case import relative_error
        from tuner.ops.moe.arithmetics import two_stage
        from tuner.ops.moe.formats import FORMATS, PER_32
        from tuner.ops.moe.operands import operands_of
        from tuner.ops.moe.reference import mixture
        from tuner.ops.moe.shape import MoeShape

        CALLS = [
            ("Silu", 0, {}),
            ("Silu", 0, {"swiglu_limit": "2", "global_experts": "8", "choices": "2", "gate_mode": "interleave"}),
            ("Gelu", 1, {"bias": "1"}),
            ("Swiglu", 0, {"bias": "1", "gate_mode": "interleave"}),
            ("Situv2", 0, {"beta": "3", "linear_beta": "9"}),
        ]
        errors = {}
        for cells in FORMATS:
            is_mx_on_gfx942 = cells[2] == PER_32 and "fnuz" in str(aiter.dtypes.fp8)
            if is_mx_on_gfx942 or ("float8" in cells[0] and cells[0] != str(aiter.dtypes.fp8)):
                continue
            for name, doweight, call in CALLS:
                kind = (f"ActivationType.{name}", "torch.bfloat16", *cells, 1, doweight)
                shape = MoeShape(5, 256, 512, 4, 2, *kind).with_call(call)
                if is_known(shape):
                    tensors, theirs = call_and_result(shape)
                    found = [(tuple(t.shape), str(t.dtype)) for t in tensors if t is not None]
                    assert found == [(o.size, f"torch.{o.dtype}") for o in operands_of(shape)], (shape, found)
                    ours = (mixture(shape, tensors, arithmetic).value for arithmetic in two_stage(shape))
                    errors[f"{shape} {call}"] = min(relative_error(theirs.float(), value) for value in ours)
        print(json.dumps(errors))
    """
    errors = python(script, {**real[1], "STANDIN_DEVICE": device})
    assert len(errors) >= 12
    assert {name: error for name, error in errors.items() if error > 0.004} == {}  # its result is rounded to bf16


def in_bf16_sums(shape, tensors, splits, seed, rule):
    """A right kernel whose first stage adds its splits in bf16, in an order of its own, as does its second."""
    generator = torch.Generator().manual_seed(seed)
    w1, w2 = Matrices(shape, tensors.w1, tensors.w1_scale), Matrices(shape, tensors.w2, tensors.w2_scale)
    w1, w2 = (matrices.dequantised(slice(None))[tensors.topk_ids.long()] for matrices in (w1, w2))
    x = quantised(shape, tensors.hidden, rule)
    partials = torch.einsum("tsk,tcnsk->stcn", x.unflatten(1, (splits, -1)), w1.unflatten(3, (splits, -1)))
    sums = sum(partials[split].bfloat16() for split in torch.randperm(splits, generator=generator))
    activated = activate(shape, *split_gate_up(shape, sums.float()))
    rounded = quantised(shape, activated.flatten(0, 1), rule).view(activated.shape)
    parts = torch.einsum("tck,tcnk->ctn", rounded, w2) * tensors.topk_weights.T[..., None]
    return sum(part.bfloat16() for part in parts)


@pytest.mark.parametrize(
    ("kind", "seeds"), [("", 60), (":q_dtype_a=bf16", 4), (":q_dtype_a=fp8", 8), (f":{FP8}:q_type=per_1x128", 8)]
)
def test_right_kernels_pass_at_few_tokens_whatever_the_seed(kind, seeds):
    faults, beyond = [], 0
    for seed in range(seeds):
        shape = shape_of(f"{(1, 1, 2, 4)[seed % 4]}x512x128x3x2{kind}")
        case, rule = MoeCase(shape, Draw(seed, seed % 3 == 0, "cpu"), Settings()), shape.format.rules[0]
        unfused = case.reference((rule, rule)).value
        outputs = [
            case.reference((rule, rule, arithmetics.FUSED)).value.bfloat16(),
            in_bf16_sums(shape, case.tensors, 4, seed, rule),
        ]
        faults += [case.judge(out, [(rule, rule)]).fault for out in outputs]
        beyond += sum(bool((out - unfused).norm() > 0.08 * unfused.norm()) for out in outputs)
        assert case.judge((unfused * 0.9).bfloat16(), [(rule, rule)]).fault
    assert set(faults) == {""}
    assert beyond or kind  # with FP4, some of them would fail a plain limit


def test_fp8_kernels_that_round_in_their_own_way_pass():
    for seed in range(8):
        shape = shape_of(f"{1 + seed % 2}x256x256x3x2:{FP8}:q_type=per_Token")
        case = MoeCase(shape, Draw(seed, False, "cpu"), Settings())
        by_tiles = case.reference(("fp8_token", "fp8_block", arithmetics.FUSED)).value
        assert not case.judge(by_tiles.bfloat16(), arithmetics.one_stage(shape)).fault
        rounded_output = quantised(shape, case.reference(("fp8_token",) * 2 + (arithmetics.FUSED,)).value, "mxfp8")
        assert not case.judge(rounded_output.bfloat16(), arithmetics.two_stage(shape)).fault


def with_call(**changes):
    return lambda shape, tensors: (replace(shape, call=replace(shape.call, **changes)), tensors)


def with_key(**changes):
    return lambda shape, tensors: (replace(shape, **changes), tensors)


def with_tensor(name, change):
    return lambda shape, tensors: (shape, tensors._replace(**{name: change(tensors)}))


FAULTS = {
    "dropped bias1": with_tensor("bias1", lambda t: None),
    "dropped bias2": with_tensor("bias2", lambda t: None),
    "another expert's bias1": with_tensor("bias1", lambda t: t.bias1.roll(1, 0)),
    "dropped clamp": with_call(swiglu_limit=1e9),
    "ignored mask": with_tensor("expert_mask", lambda t: None),
    "every route taken": lambda s, t: (s, t._replace(expert_mask=None, topk_ids=t.topk_ids % s.expert)),
    "weights in the other stage": lambda s, t: (replace(s, doweight_stage1=1 - s.doweight_stage1), t),
    "another activation": with_key(act_type="ActivationType.Situv2"),
    "a neighbour's scales": with_tensor("w2_scale", lambda t: t.w2_scale.flip(0)),
}


def rejects(shape, spoil):
    named, rule = ArgumentNamer(shape), shape.format.rules[0]

    def kernel(*args):
        return mixture(*spoil(shape, named(*args)), (rule, rule)).value.bfloat16()

    try:
        Bench(MACHINE, Settings()).check(shape, Launcher(kernel, arithmetics.one_stage(shape)[:1]))
    except Wrong:
        return True
    return False


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda shape: shape.format.label)
def test_a_kernel_that_drops_part_of_the_call_is_rejected(example):
    shape = replace(example, token=6, inter_dim=128, expert=4, topk=3, act_type="ActivationType.Swiglu")
    shape = shape.with_call({"bias": "1", **MASK})
    faults = {name: spoil for name, spoil in FAULTS.items() if shape.format.storage.scale_size or "scales" not in name}
    assert not rejects(shape, lambda *same: same)
    assert [name for name, spoil in faults.items() if not rejects(shape, spoil)] == []


@pytest.mark.parametrize(
    ("kind", "call", "spoil"),
    [
        (":act_type=Swiglu:q_dtype_a=bf16", {"gate_mode": "interleave"}, with_call(gate_mode="separated")),
        (":act_type=Swiglu", {}, with_call(gate_mode="interleave")),
        (":act_type=Swiglu", {}, with_key(act_type="ActivationType.Silu")),
        (":act_type=Swiglu", {"swiglu_limit": 10}, with_call(swiglu_limit=0)),
        (":q_dtype_a=fp8", {"swiglu_limit": 10}, with_call(swiglu_limit=0)),
        (f":{FP8}:q_type=per_1x128:act_type=Gelu", {}, with_key(act_type="ActivationType.Silu")),
        (":act_type=Situv2", {}, with_call(beta=1)),
        (":act_type=Situv2", {}, with_call(linear_beta=1)),
    ],
)
def test_a_kernel_with_another_layout_or_activation_is_rejected(kind, call, spoil):
    assert rejects(shape_of(f"2x256x128x4x2{kind}", **call), spoil)


@pytest.mark.parametrize("example", EXAMPLES[2:], ids=lambda shape: shape.format.label)
def test_the_torch_family_passes_its_audit_with_every_option(example):
    options = {"bias": "1", "swiglu_limit": "3", "hidden_pad": "40", "intermediate_pad": "24", "spare_slot": "1"}
    shape = replace(example, inter_dim=128, expert=5).with_call({**options, **MASK, "global_experts": "9"})
    shape = replace(shape, call=replace(shape.call, shared_experts=1, choices=4))
    family, bench = TorchMoe(MACHINE), Bench(MACHINE, Settings())
    launcher = family.bind(shape, family.default(shape))
    bench.check(shape, launcher)
    bench.audit(shape, launcher)

    tensors = bench.case(shape).tensors
    w1, w2 = Matrices(shape, tensors.w1, tensors.w1_scale), Matrices(shape, tensors.w2, tensors.w2_scale)
    gate, up = split_gate_up(shape, w1.dequantised(slice(5)).mT)
    for matrix in (gate, up, w2.dequantised(slice(5))):  # each is [experts, model_dim, inter_dim]
        assert matrix[:, :-40, :-24].ne(0).float().mean() > 0.7
        assert not matrix[:, -40:].any() and not matrix[..., -24:].any()


def test_under_a_mask_a_rank_gets_its_share_of_the_routes():
    shape = MoeShape(4096, 64, 64, 9, 6).with_call({"global_experts": "65", "shared_experts": "1", "choices": "7"})
    for spare in (0, 1):
        shape = replace(shape, call=replace(shape.call, spare_slot=bool(spare), choices=7 + spare))
        tensors = MoeCase(shape, Draw(0, False, DEVICE), Settings()).tensors
        assert (len(tensors.expert_mask), int(tensors.expert_mask.sum())) == (65 + spare, 9)
        assert tensors.topk_ids.unique().tolist() == list(range(65 + spare))
        assert int((local_ids(tensors) >= 0).sum()) == pytest.approx(4096 * shape.local_choices, rel=0.06)
    alone = MoeShape(1, 64, 64, 1, 1).with_call({"global_experts": "64", "choices": "1"})
    assert local_ids(MoeCase(alone, Draw(0, False, DEVICE), Settings()).tensors).tolist() == [[0]]


def test_a_bench_tells_calls_apart():
    bench, shape = Bench(MACHINE, Settings()), MoeShape(2, 64, 64, 2, 1)
    assert "bias1" not in bench.case(shape).operands and "bias1" in bench.case(shape.with_call({"bias": "1"})).operands
