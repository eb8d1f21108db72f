"""The fused MoE in bf16 matrix products. Every expert multiplies every token, so that a graph can capture it."""

import torch
from torch import Tensor

from tuner.ops.moe.operands import MoeTensors
from tuner.ops.moe.shape import MoeShape
from tuner.ops.moe.steps import activate, local_ids, quantised, without_padding
from tuner.ops.moe.weights import Matrices, split_gate_up


def moe_in_torch(shape: MoeShape, tensors: MoeTensors, at_once: int) -> Tensor:
    """Dequantises `at_once` experts at a time."""
    w1, w2 = Matrices(shape, tensors.w1, tensors.w1_scale), Matrices(shape, tensors.w2, tensors.w2_scale)
    ids, weights, rule = local_ids(tensors), tensors.topk_weights[..., None], shape.format.rules[0]
    is_local, firsts = (ids >= 0)[..., None], range(0, shape.expert, at_once)

    x = quantised(shape, without_padding(tensors.hidden, shape.call.hidden_pad), rule).bfloat16()
    tokens = torch.arange(len(x), device=x.device)[:, None]
    sums = x.new_zeros((*ids.shape, 2 * shape.inter_dim))
    for first in firsts:
        products = x @ w1.dequantised(first, at_once).bfloat16().mT
        place = (ids - first).clamp(0, len(products) - 1)
        sums = torch.where((place == ids - first)[..., None], products[place, tokens], sums)
    gate, up = split_gate_up(shape, sums * weights if shape.doweight_stage1 else sums.float())
    if tensors.bias1 is not None:
        gate_bias, up_bias = tensors.bias1[ids].chunk(2, -1)
        gate, up = gate + gate_bias, up + up_bias
    activated = torch.where(is_local, activate(shape, gate, up), 0).bfloat16()
    activated = quantised(shape, activated.flatten(0, 1), rule).view(activated.shape)

    weights = torch.where(is_local, 1.0 if shape.doweight_stage1 else weights, 0.0)
    out = torch.zeros_like(x, dtype=torch.float32)
    for first in firsts:
        matrices = w2.dequantised(first, at_once).bfloat16()
        # [tokens, choices, experts]: how much of each route goes to each of these experts
        shares = weights * (ids[..., None] == torch.arange(first, first + len(matrices), device=x.device))
        out += ((shares.mT @ activated).transpose(0, 1).bfloat16() @ matrices.mT).sum(0, dtype=torch.float32)
        if tensors.bias2 is not None:
            out += shares.sum(1) @ tensors.bias2[first : first + at_once]
    return without_padding(out, shape.call.hidden_pad).bfloat16()
