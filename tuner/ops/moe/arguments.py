"""The shape of a call to `tuner.runtime`, or a ValueError that says what does not fit."""

from dataclasses import replace
from typing import NamedTuple

import torch

from tuner.aiter.tree import AiterTree
from tuner.ops.arguments import require_activations, require_scales
from tuner.ops.moe.formats import INTERLEAVE, SEPARATED
from tuner.ops.moe.operands import MoeTensors, operands_of
from tuner.ops.moe.serving import activation_format, masked_topk
from tuner.ops.moe.shape import MoeShape


class MoeOptions(NamedTuple):
    """The arguments of a call that are no tensors."""

    hidden_pad: int
    intermediate_pad: int
    activation: str = "Silu"
    is_interleaved: bool = False
    swiglu_limit: float = 0.0


def moe_shape(tensors: MoeTensors, options: MoeOptions, tree: AiterTree | None) -> MoeShape:
    """The key that this aiter would look up for a call on MXFP4 weights, with the call."""
    hidden, w1, w2, w1_scale, w2_scale, topk_weight, topk_ids, bias1, bias2, mask = tensors
    assert w1_scale is not None and w2_scale is not None
    require_activations("hidden_states", hidden, *(tensor for tensor in tensors if tensor is not None))
    tokens, model_dim = hidden.shape
    if w2.dim() != 3 or w2.shape[1] != model_dim or w1.shape != (len(w2), 4 * w2.shape[2], model_dim // 2):
        raise ValueError(
            f"w1 must be [E, 2 * inter_dim, {model_dim // 2}] and w2 [E, {model_dim}, inter_dim / 2], "
            f"not {list(w1.shape)} and {list(w2.shape)}"
        )
    if topk_ids.dim() != 2 or len(topk_ids) != tokens or topk_weight.shape != topk_ids.shape:
        raise ValueError(f"topk_weight and topk_ids must both be [{tokens}, topk]")
    if topk_ids.is_floating_point() or not topk_weight.is_floating_point():
        found = f"{topk_weight.dtype} and {topk_ids.dtype}"
        raise ValueError(f"topk_weight must hold floats and topk_ids integers, not {found}; are they swapped?")
    if (bias1 is None) != (bias2 is None):
        raise ValueError("bias1 and bias2 must be given together")

    choices = topk_ids.shape[1]
    call = {
        "hidden_pad": options.hidden_pad,
        "intermediate_pad": options.intermediate_pad,
        "gate_mode": INTERLEAVE if options.is_interleaved else SEPARATED,
        "swiglu_limit": options.swiglu_limit,
        "bias": bias1 is not None,
    }
    if mask is not None:
        if mask.dim() != 1 or mask.is_floating_point() or len(mask) < len(w2):
            raise ValueError(f"expert_mask must be a vector of integers that marks the {len(w2)} experts among all")
        call |= {"global_experts": len(mask), "choices": choices}
    topk = choices if mask is None else masked_topk(choices, tree)
    shape = MoeShape(tokens, model_dim, 2 * w2.shape[2], len(w2), topk, f"ActivationType.{options.activation}")
    shape = shape.with_call({name: str(value) for name, value in call.items()})
    shape = replace(shape, q_dtype_a=activation_format(shape, tree))
    if fault := shape.fault():
        raise ValueError(fault)

    require_scales("w1", w1_scale, shape.expert * 2 * shape.inter_dim, model_dim, shape.expert)
    require_scales("w2", w2_scale, shape.expert * model_dim, shape.inter_dim, shape.expert)
    sizes = {operand.name: operand.size for operand in operands_of(shape)}
    for name, bias in (("bias1", bias1), ("bias2", bias2)):
        if bias is not None and (bias.dtype, bias.shape) != (torch.float32, sizes[name]):
            raise ValueError(f"{name} must be float32 {list(sizes[name])}, not {bias.dtype} {list(bias.shape)}")
    return shape
