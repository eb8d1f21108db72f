"""A MoE call that aiter's own Python quantises, shuffles and computes. Import it only where that Python runs."""

import inspect

import aiter
import torch
from aiter import fused_moe
from aiter.ops import quant, shuffle
from aiter.utility import fp4_utils

from tuner.core.settings import Settings
from tuner.ops.moe.case import MoeCase
from tuner.ops.moe.formats import BF16, FP4, INT4, INTERLEAVE, PER_32
from tuner.quant.draw import Draw


def is_known(shape):
    """Whether this aiter's reference has the type and the options."""
    options = inspect.signature(fused_moe.torch_moe_stage1).parameters
    is_mxfp8 = shape.q_type == PER_32 and "float8" in shape.q_dtype_a
    return (
        hasattr(aiter.ActivationType, shape.activation)
        and ("swiglu_limit" in options or not shape.call.swiglu_limit)
        and (hasattr(quant, "per_1x32_i4_quant") or shape.q_dtype_w != INT4)
        and (hasattr(fp4_utils, "f32_to_mx_e8m0_scale") or not is_mxfp8)
        and (not is_mxfp8 or "hidden_states.dtype == dtypes.fp8" in inspect.getsource(fused_moe.torch_moe_stage1))
    )


def _quantise(shape, x, dtype):
    """Of a matrix, as aiter treats activations."""
    if dtype == BF16:
        return x, None
    if dtype == FP4:
        return quant.per_1x32_f4_quant(x)
    if shape.q_type == PER_32:
        return quant.per_1x32_f8_scale_f8_quant(x, scale_type=aiter.dtypes.fp8_e8m0)
    return aiter.get_torch_quant(_quant_type(shape))(x, quant_dtype=aiter.dtypes.fp8)


def _quant_type(shape):
    return getattr(aiter.QuantType, shape.q_type.removeprefix("QuantType."))


def _quantise_weights(shape, w):
    experts, rows, k = w.shape
    if shape.q_dtype_w == INT4:
        values, scales = quant.per_1x32_i4_quant(w)
        return values.view(aiter.dtypes.i4x2), scales
    if shape.q_type.endswith("per_1x128"):
        tiles = w.view(experts, rows // 128, 128, k // 128, 128).transpose(2, 3)
        values, scales = aiter.pertoken_quant(tiles.flatten(3), quant_dtype=aiter.dtypes.fp8)
        return values.view(tiles.shape).transpose(2, 3).reshape(w.shape), scales[..., 0]
    if shape.q_type.endswith(("per_Tensor", "per_Token")):
        groups = w.flatten(1) if shape.q_type.endswith("per_Tensor") else w
        values, scales = aiter.pertoken_quant(groups, quant_dtype=aiter.dtypes.fp8)
        return values.view(w.shape), scales
    values, scales = _quantise(shape, w.flatten(0, 1), shape.q_dtype_w)
    return values.view(experts, rows, -1), scales


def _as_served(shape, values, scales, is_first):
    if shape.q_dtype_w == INT4:
        packed = shuffle.pack_int8_to_packed_int4(shuffle.shuffle_weight(values.view(torch.int8), (16, 16)))
        return packed.view(torch.uint8).view(*values.shape[:2], -1), shuffle.shuffle_scale_for_int4(scales).view(-1)
    if shape.q_type != PER_32:
        return shuffle.shuffle_weight(values, (16, 16)), scales
    values = values.view(torch.uint8) if shape.q_dtype_w == FP4 else values
    if shape.gate_mode == INTERLEAVE:
        scales = shuffle.shuffle_scale_a16w4(scales.view(torch.uint8), len(values), is_first)
        return shuffle.shuffle_weight_a16w4(values, 16, is_first), scales
    return shuffle.shuffle_weight(values, (16, 16)), fp4_utils.e8m0_shuffle(scales.view(torch.uint8))


def call_and_result(shape):
    """The tensors as a server holds them, and the result by aiter's reference."""
    drawn, call = MoeCase(shape, Draw(0, False, "cpu"), Settings()).tensors, shape.call
    generator = torch.Generator().manual_seed(0)
    (w1, w1_scale), (w2, w2_scale) = (
        _quantise_weights(shape, (torch.randn((shape.expert, rows, k), generator=generator) * k**-0.5).bfloat16())
        for rows, k in ((2 * shape.inter_dim, shape.model_dim), (shape.model_dim, shape.inter_dim))
    )
    ids = drawn.topk_ids
    if shape.is_masked:  # its reference knows no mask, and passes over ids that are not its own
        ids = ids - (call.global_experts - shape.expert)
    common = (w1, w2, drawn.topk_weights, ids, torch.bfloat16)
    options = {"swiglu_limit": call.swiglu_limit} if call.swiglu_limit else {}
    if shape.activation == "Situv2":
        options = {"situ_beta": call.beta, "situ_linear_beta": call.linear_beta}

    x, x_scale = _quantise(shape, drawn.hidden, shape.q_dtype_a)
    kind = (getattr(aiter.ActivationType, shape.activation), _quant_type(shape))
    activated = fused_moe.torch_moe_stage1(
        x, *common, *kind, x_scale, w1_scale, drawn.bias1, bool(shape.doweight_stage1), **options
    )
    h, h_scale = _quantise(shape, activated.flatten(0, 1), shape.q_dtype_a)
    if shape.q_type.endswith("per_Token"):
        h_scale = h_scale.view(*ids.shape, 1)
    out = fused_moe.torch_moe_stage2(
        h.view(*ids.shape, -1), *common, kind[1], w2_scale, h_scale, drawn.bias2, not shape.doweight_stage1
    )
    (w1, w1_scale), (w2, w2_scale) = _as_served(shape, w1, w1_scale, True), _as_served(shape, w2, w2_scale, False)
    return drawn._replace(w1=w1, w2=w2, w1_scale=w1_scale, w2_scale=w2_scale), out
