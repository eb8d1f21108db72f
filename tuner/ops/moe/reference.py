"""The fused MoE in plain PyTorch, one expert at a time."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from tuner.ops.family import Arithmetic
from tuner.quant import mxfp4

SKETCH_COLUMNS = 256


class Mixture(NamedTuple):
    value: Tensor  # [token, model_dim]
    parts: Tensor  # [token, topk, first columns]: what each chosen expert added


def moe_reference(
    hidden: Tensor,
    w1: Tensor,
    w2: Tensor,
    w1_scale: Tensor,
    w2_scale: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    arithmetic: Arithmetic,
    hidden_pad: int = 0,
    intermediate_pad: int = 0,
) -> Mixture:
    """The last `hidden_pad` of model_dim and `intermediate_pad` of inter_dim are padding, and count as zero."""
    experts, model_dim, inter_dim = len(w1), hidden.shape[1], w1.shape[1] // 2
    scales1 = mxfp4.unshuffle_scales(w1_scale, experts * 2 * inter_dim, model_dim).unflatten(0, (experts, -1))
    scales2 = mxfp4.unshuffle_scales(w2_scale, experts * model_dim, inter_dim).unflatten(0, (experts, -1))
    x = hidden.clone()
    x[:, model_dim - hidden_pad :] = 0
    x = mxfp4.round_trip(x, arithmetic[0])

    value = torch.zeros_like(x)
    parts = x.new_zeros((*topk_ids.shape, min(SKETCH_COLUMNS, model_dim)))
    for expert in set(topk_ids.flatten().tolist()) & set(range(experts)):
        tokens, choices = torch.where(topk_ids == expert)
        gate, up = (x[tokens] @ mxfp4.dequantise(mxfp4.unshuffle_weights(w1[expert]), scales1[expert]).T).chunk(2, 1)
        activated = (silu(gate) * up).bfloat16()
        activated[:, inter_dim - intermediate_pad :] = 0
        down = mxfp4.dequantise(mxfp4.unshuffle_weights(w2[expert]), scales2[expert])
        part = mxfp4.round_trip(activated, arithmetic[1]) @ down.T * topk_weights[tokens, choices, None]
        part[:, model_dim - hidden_pad :] = 0
        value.index_add_(0, tokens, part)
        parts[tokens, choices] = part[:, :SKETCH_COLUMNS]
    return Mixture(value, parts)
