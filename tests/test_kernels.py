"""Our kernels, on the GPU if there is one and else in Triton's interpreter."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from triton.runtime.interpreter import InterpreterBuilder

from support import fresh, python
from tuner.core.settings import Settings
from tuner.kernels.gemm import GemmConfig, gemm
from tuner.kernels.launch import Hints
from tuner.kernels.moe import MoeConfig, MoeVariant, fused_moe
from tuner.kernels.quantise import quantise_activations
from tuner.measure.guards import NAN_BYTE, run_guarded
from tuner.ops.gemm.a4w4.case import A4w4Case
from tuner.ops.gemm.a4w4.table import A4w4Shape
from tuner.ops.moe.case import MoeCase
from tuner.ops.moe.reference import mixture
from tuner.ops.moe.shape import MoeShape
from tuner.quant import mxfp4
from tuner.quant.draw import Draw

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDE = Draw(0, True, DEVICE)
HAS_DOT_SCALED = DEVICE == "cuda" or hasattr(InterpreterBuilder, "create_dot_scaled")
SCALED = [0, pytest.param(1, marks=pytest.mark.skipif(not HAS_DOT_SCALED, reason="this interpreter has no dot_scaled"))]
HINTS = Hints(matrix_instr_nonkdim=16, waves_per_eu=2, cache_modifier=".cg", NUM_XCDS=8)


def test_the_format_by_hand():
    x = torch.zeros(1, 32)
    x[0, :8] = torch.tensor([6.0, -0.25, 0.75, 1.25, 2.5, 3.5, 5.0, -1.75])
    values, scales = mxfp4.quantise(x * 4)
    assert scales.tolist() == [[129]]
    assert values[0, :4].tolist() == [0x87, 0x22, 0x64, 0xC6]
    scale_of = {rule: [int(mxfp4.quantise(x / 6 * m, rule)[1]) for m in (1.5, 1.625, 1.75)] for rule in mxfp4.RULES}
    assert scale_of == {"triton": [125, 125, 126], "hip_old": [126, 126, 126], "hip": [125, 126, 126]}


@given(st.integers(0, 47), st.integers(0, 159))
def test_shuffles_put_each_byte_where_aiters_layout_says(row, column):
    marked = torch.zeros((48, 160), dtype=torch.uint8)
    marked[row, column] = 1
    place = row // 16 * 16 * 160 + column // 16 * 256 + row % 16 * 16 + column % 16
    assert mxfp4.shuffle_weights(marked).flatten()[place] == 1
    place = (
        row // 32 * 32 * 160 + column // 8 * 256 + column % 4 * 64 + row % 16 * 4 + column % 8 // 4 * 2 + row % 32 // 16
    )
    assert mxfp4.shuffle_scales(marked, 0).flatten()[place] == 1


def test_the_quantiser_equals_the_reference_in_each_layout():
    x = WIDE.activations(37, 320)
    x[0], x[1] = 0, torch.arange(320, device=DEVICE) % 32 / 4 - 4  # a block of zeros, and every tie
    values, scales = mxfp4.quantise(x)
    packed, shuffled = quantise_activations(x)
    assert torch.equal(packed, values) and torch.equal(mxfp4.unshuffle_scales(shuffled, 37, 320), scales)
    assert torch.equal(quantise_activations(x, shuffled=False)[1], scales)
    decoded = quantise_activations(x, scaled=False)[0].view(37, -1, 4, 4, 2).permute(0, 1, 3, 4, 2)
    assert torch.equal(decoded.flatten(1).float(), mxfp4.dequantise(values, scales))


@pytest.mark.parametrize("scaled", SCALED)
@pytest.mark.parametrize("fused", [0, 1])
@pytest.mark.parametrize(
    ("m", "n", "k", "tile", "splits", "hints"),
    [
        (1, 16, 64, (32, 64, 256), 1, Hints()),
        (19, 80, 704, (32, 64, 256), 3, Hints()),
        (33, 48, 1792, (32, 64, 256), 7, Hints()),
        (5, 64, 1152, (32, 64, 512), 1, Hints()),
        (35, 48, 1088, (16, 16, 256), 2, HINTS),
        (70, 208, 1280, (64, 64, 512), 2, HINTS),
        (150, 272, 768, (128, 128, 256), 2, HINTS),
    ],
)
def test_the_gemm_at_awkward_sizes(m, n, k, tile, splits, hints, fused, scaled):
    case = A4w4Case(A4w4Shape(m, n, k), WIDE, Settings())
    config = GemmConfig(*tile, splits, fused, scaled, 4, 2, hints)

    def op(a, b, b_scale):
        return gemm(a if fused else quantise_activations(a, bool(scaled)), b, b_scale, config)

    accuracy = case.judge(run_guarded(op, case.args, NAN_BYTE), [("triton",)])
    assert not accuracy.fault and accuracy.rel_err < 0.003


@pytest.mark.parametrize("scaled", SCALED)
@pytest.mark.parametrize(
    ("inter_dim", "ksplit", "tiles", "pads", "tile1", "hints"),
    [
        (64, 1, 2, (0, 0), (16, 128), Hints()),
        (320, 2, 1, (0, 0), (16, 128), Hints()),
        (128, 1, 1, (96, 32), (16, 128), Hints()),
        (256, 1, 2, (0, 0), (32, 64), HINTS),
        (192, 1, 1, (0, 0), (16, 256), HINTS),
        (512, 1, 1, (0, 0), (64, 128), HINTS),
    ],
)
def test_the_moe_with_splits_padding_and_unused_slots(inter_dim, ksplit, tiles, pads, tile1, hints, scaled):
    case = MoeCase(MoeShape(19, 320, inter_dim, 3, 2), WIDE, Settings())  # whose padding is not zero
    case.tensors.topk_ids[0, 0] = case.tensors.topk_ids[3, 0] = -1
    config = MoeConfig(tile1[0], ksplit, tile1[1], 256, 4, 2, 128, 256, 4, 2, tiles, scaled, hints)
    out = run_guarded(lambda *args: fused_moe(*args, variant=MoeVariant(*pads), config=config), case.args, NAN_BYTE)
    padded = case.shape.with_call({"hidden_pad": str(pads[0]), "intermediate_pad": str(pads[1])})
    expected = mixture(padded, case.tensors, ("triton", "triton")).value
    assert (out - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    ("gfx", "warp", "instruction"), [("gfx950", 64, "v_mfma_scale"), ("sm90", 32, "wgmma"), ("sm80", 32, "mma.sync")]
)
def test_the_default_kernels_compile_to_matrix_instructions(gfx, warp, instruction):
    found = python(
        f"""
        from tuner.ops.registry import families_on
        from tuner.core.machine import Device, Machine
        from tuner.runners.compiler import blank_args, compile_only
        from tuner.ops.gemm.a4w4.table import A4w4Shape
        from tuner.ops.moe.shape import MoeShape
        machine = Machine(Device({gfx!r}, 256, warp_size={warp}))
        compiled, families = compile_only(machine.device), families_on(machine)
        for shape in (A4w4Shape(4, 2112, 7168), A4w4Shape(64, 2880, 2880), MoeShape(16, 1024, 256, 9, 3)):
            family = families["triton_moe" if isinstance(shape, MoeShape) else "triton_gemm"]
            family.bind(shape, family.default(shape))(*blank_args(shape))
        print(json.dumps([k.name for k in compiled if {instruction!r} in (k.asm.get("amdgcn") or k.asm["ptx"])]))
        """,
        {**fresh(), "TRITON_INTERPRET": "0"},
    )
    assert found == ["_gemm", "_gemm", "gate_up", "down"]
