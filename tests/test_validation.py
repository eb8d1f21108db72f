"""What the checks on numerics pass and reject."""

import math
from itertools import product
from types import SimpleNamespace

import pytest
import torch

from standins.toy import Toy, toy
from tuner.core.machine import Device, Machine, cpu_device
from tuner.core.settings import Routing, Settings
from tuner.measure import timing
from tuner.measure.bench import Bench, Wrong, timed_arguments
from tuner.measure.guards import MemoryViolation
from tuner.ops.case import relative_error
from tuner.ops.engine_moe.shape import VllmShape
from tuner.ops.gemm.a4w4.table import A4w4Shape
from tuner.ops.moe.case import MoeCase, routing
from tuner.ops.moe.reference import mixture
from tuner.ops.moe.shape import MoeShape
from tuner.quant import mxfp4
from tuner.quant.draw import Draw

MACHINE, SHAPE = Machine(cpu_device()), A4w4Shape(32, 64, 2048)
ARITHMETICS = [*product(mxfp4.RULES, repeat=2), (None, None)]


@pytest.fixture
def launcher(monkeypatch):
    monkeypatch.setattr(timing, "time", timing.time)  # the toy replaces it
    return lambda kind: Toy(MACHINE).bind(SHAPE, toy(kind))


@pytest.mark.parametrize(
    ("kind", "error", "words"),
    [
        ("split_k", Wrong, "relative error"),
        ("partial", Wrong, "unwritten"),
        ("needs_zeros", Wrong, "NaN"),
        ("ignores_nan", Wrong, "dirty buffers"),
        ("narrow_scales", Wrong, "wide block scales"),
        ("other_rounding", Wrong, "relative error"),
        ("out_of_bounds", MemoryViolation, "outside its buffers"),
        ("spoils_input", MemoryViolation, "its inputs"),
    ],
)
def test_a_faulty_gemm_fails_its_trial(launcher, kind, error, words):
    with pytest.raises(error, match=words):
        Bench(MACHINE, Settings()).trial(SHAPE, launcher(kind))


def test_one_wrong_element_among_many_is_found(launcher):
    with pytest.raises(Wrong, match="1 outputs are far off"):
        Bench(MACHINE, Settings()).trial(A4w4Shape(256, 1024, 64), launcher("one_element"))


def test_a_gemm_that_is_right_only_at_its_own_m_fails_its_audit(launcher):
    bench = Bench(MACHINE, Settings())
    assert bench.trial(SHAPE, launcher("only_its_own_m")).rel_err < 0.003
    bench.audit(SHAPE, launcher("good"))
    with pytest.raises(Wrong, match="at batch size 17"):
        bench.audit(SHAPE, launcher("only_its_own_m"))


@pytest.fixture(scope="module")
def moe():
    return MoeCase(MoeShape(16, 512, 128, 17, 9), Draw(0, False, "cpu"), Settings())


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
def test_every_legitimate_moe_arithmetic_passes(moe, arithmetic):
    out = moe.reference(arithmetic).value
    noisy = out * (1 + 0.01 * torch.randn(out.shape, generator=torch.Generator().manual_seed(0)))
    assert not moe.judge(noisy.bfloat16(), ARITHMETICS).fault


@pytest.mark.parametrize("fault", ["dropped expert", "one dropped slot", "swapped", "unweighted", "scaled"])
def test_a_faulty_moe_is_rejected(moe, fault):
    _, w1, _, w1_scale, _, weights, ids = (arg.clone() for arg in moe.args)
    if fault == "dropped expert":
        weights[ids == 3] = 0
    elif fault == "one dropped slot":
        weights[5, 4] = 0
    elif fault == "swapped":
        w1, w1_scale = w1.roll(128, 1), w1_scale.view(17, 256, -1).roll(128, 1).flatten(0, 1)
    elif fault == "unweighted":
        weights[:] = 1
    tensors = moe.tensors._replace(w1=w1, w1_scale=w1_scale, topk_weights=weights)
    out = mixture(moe.shape, tensors, ("triton", "triton")).value
    assert moe.judge((out * (0.9 if fault == "scaled" else 1)).bfloat16(), ARITHMETICS).fault


def test_routing_is_seeded_with_a_shared_expert_and_can_be_skewed():
    shape, draw = MoeShape(512, 256, 64, 65, 5), Draw(3, False, "cpu")
    weights, ids = routing(draw, shape, Settings())
    assert torch.equal(ids, routing(draw, shape, Settings())[1])
    assert (ids[:, -1] == 64).all() and torch.allclose(weights.sum(1), torch.tensor(2.0))
    assert all(len(set(row)) == 5 for row in ids.tolist())
    skewed = routing(draw, shape, Settings(routing=Routing.SKEWED))[1]
    assert skewed[:, :-1].flatten().bincount().max() > 4 * ids[:, :-1].flatten().bincount().max()


@pytest.mark.parametrize(
    ("us", "calls", "best_us", "taken"),
    [(3, 32, 3, 16), (10, 32, 10, 5), (10, 32, 5, 4), (5000, 1, 5000, 4), (5000, 1, 2000, 1)],
)
def test_a_long_or_lost_trial_takes_fewer_samples(us, calls, best_us, taken):
    started = []
    clock = SimpleNamespace(start=lambda: started.append(us) or (lambda: us))
    bench = Bench(Machine(Device("sm90", 132, kind="cuda")), Settings())
    assert set(bench._trial_samples(clock, calls, 1.2 * best_us)) == {us} and len(started) == taken


def test_an_output_too_large_to_square_is_wrong_by_a_finite_error():
    assert 1 < relative_error(torch.full((4, 4), 1e30), torch.ones(4, 4)) < math.inf


@pytest.mark.parametrize("shape", [MoeShape(8, 256, 256, 8, 2), VllmShape(8, 256, 64, 8, 2, ep=2)], ids=str)
def test_a_moe_is_timed_on_four_routings_and_on_copies_of_its_weights_where_they_fit(shape):
    case = Bench(MACHINE, Settings()).case(shape)
    roomy, tight = (
        [dict(zip(case.operands, args, strict=True)) for args in timed_arguments(shape, case, memory)]
        for memory in (2**40, 1)
    )
    for calls, copies in ((roomy, len(roomy)), (tight, 1)):
        assert len({str(call["topk_ids"].tolist()) for call in calls}) == 4
        assert len({call["w1"].data_ptr() for call in calls}) == copies
        assert {(call["topk_ids"].shape, call["topk_ids"].dtype) for call in calls} == {((8, 2), torch.int32)}
