"""The options of our Triton MoE, on the GPU if there is one and else in Triton's interpreter."""

import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from support import fresh, python
from tuner.core.candidate import Candidate
from tuner.core.machine import Machine
from tuner.core.settings import Settings
from tuner.kernels.device import detect_device
from tuner.kernels.gemm import GemmConfig, gemm
from tuner.kernels.quantise import quantise_activations
from tuner.measure.guards import NAN_BYTE, run_guarded
from tuner.ops.gemm.a4w4.case import A4w4Case
from tuner.ops.gemm.a4w4.table import A4w4Shape
from tuner.ops.moe.case import MoeCase
from tuner.ops.moe.families import TritonMoe
from tuner.quant import mxfp4
from tuner.quant.draw import Draw
from tuner.workload.sources import typed_shape

MACHINE = Machine(detect_device())
DEVICE = MACHINE.device.kind
HAS_DOT_SCALED = DEVICE == "cuda" or hasattr(InterpreterBuilder, "create_dot_scaled")
SCALED = pytest.mark.skipif(not HAS_DOT_SCALED, reason="this interpreter has no dot_scaled")
EVERYTHING = {"bias": "1", "swiglu_limit": "5", "hidden_pad": "40", "intermediate_pad": "24"} | {
    "global_experts": "7",
    "shared_experts": "1",
    "choices": "4",
    "spare_slot": "1",
}


@pytest.mark.parametrize(
    ("inter_dim", "kind", "gate_mode", "changes"),
    [
        (64, "", "separated", {}),
        (64, ":act_type=Swiglu", "interleave", {"ksplit": 2}),
        (64, ":act_type=Swiglu:q_dtype_a=bf16", "separated", {"ksplit": 2, "TILES2": 2, "BLOCK_N2": 64}),
        (320, ":act_type=Swiglu:q_dtype_a=bf16", "interleave", {}),
        pytest.param(320, ":act_type=Swiglu", "separated", {"DOT_SCALED": 1}, marks=SCALED),
        pytest.param(128, ":act_type=Swiglu", "interleave", {"DOT_SCALED": 1, "ksplit": 2}, marks=SCALED),
    ],
)
def test_the_moe_with_every_option(inter_dim, kind, gate_mode, changes):
    model_dim = 320 if "ksplit" in changes else 128
    shape = typed_shape(f"7x{model_dim}x{inter_dim}x3x3{kind}").with_call({**EVERYTHING, "gate_mode": gate_mode})
    family = TritonMoe(MACHINE)
    values = {**family.default(shape).values(), "DOT_SCALED": 0, "BLOCK_N2": 128, "BLOCK_K2": 256, "TILES2": 1}
    launcher = family.bind(shape, Candidate.of(family.name, values | changes))
    case = MoeCase(shape, Draw(0, gate_mode == "interleave", DEVICE), Settings())
    accuracy = case.judge(run_guarded(launcher, case.args, NAN_BYTE), launcher.arithmetics)
    assert not accuracy.fault and accuracy.rel_err < (0.005 if "bf16" in kind else 0.03)


@pytest.mark.parametrize("scaled", [0, pytest.param(1, marks=SCALED)])
@pytest.mark.parametrize("fused", [0, 1])
def test_a_nan_survives_the_quantiser_and_the_gemm(scaled, fused):
    x, w, w_scale = A4w4Case(A4w4Shape(3, 32, 256), Draw(0, False, DEVICE), Settings()).args
    x[1, 37] = torch.nan
    scales = quantise_activations(x, shuffled=False)[1]
    assert scales[1, 1] == 255 and torch.equal(scales, mxfp4.quantise(x)[1])
    config = GemmConfig(32, 32, 256, 1, fused, scaled, 4, 2)
    out = gemm(x if fused else quantise_activations(x, bool(scaled)), w, w_scale, config)
    assert not out[1].isfinite().any() and out[::2].isfinite().all()


def test_the_options_compile_to_matrix_instructions_for_gfx950():
    found = python(
        f"""
        from tuner.core.machine import Device, Machine
        from tuner.ops.moe.families import TritonMoe
        from tuner.runners.compiler import blank_args, compile_only
        from tuner.workload.sources import typed_shape
        family = TritonMoe(Machine(Device("gfx950", 256, warp_size=64)))
        compiled = compile_only(family.machine.device)
        shape = typed_shape("16x512x256x3x3:act_type=Swiglu:q_dtype_a=bf16").with_call({EVERYTHING!r})
        family.bind(shape, family.default(shape))(*blank_args(shape))
        print(json.dumps([k.name for k in compiled if "v_mfma" in k.asm["amdgcn"]]))
        """,
        {**fresh(), "TRITON_INTERPRET": "0"},
    )
    assert found == ["gate_up", "down"]
