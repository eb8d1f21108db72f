"""The fused MoE in float32, one expert at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from tuner.ops.family import Arithmetic
from tuner.ops.moe.arithmetics import FUSED
from tuner.ops.moe.operands import MoeTensors
from tuner.ops.moe.shape import MoeShape
from tuner.ops.moe.steps import activate, local_ids, quantised, without_padding
from tuner.ops.moe.weights import Matrices, split_gate_up
from tuner.quant import mxfp4

SKETCH_COLUMNS = 256
_FEW_ROUTES = 128  # with more, single ties no longer show in the error
_TIES = 8  # for each route
_NUDGE = 0.02  # how far sums in bf16 can move a large activation
_NUDGED = 3  # the largest activations of each block


class Mixture(NamedTuple):
    value: Tensor  # [token, model_dim]
    parts: Tensor  # [token, choices, first columns]: what each chosen expert added
    # [token, n, model_dim]: how the value changes if an activation that is close to a tie rounds the other way
    ties: Tensor


def mixture(shape: MoeShape, tensors: MoeTensors, arithmetic: Arithmetic) -> Mixture:
    """The result for the tensors' own token count. Padding counts as zero."""
    ids, hidden_pad = local_ids(tensors), shape.call.hidden_pad
    routes = {expert: torch.where(ids == expert) for expert in ids.unique().tolist() if expert >= 0}
    activated = _first_stage(shape, tensors, routes, arithmetic)
    rounded = quantised(shape, activated.flatten(0, 1), arithmetic[1]).view(activated.shape)
    has_ties = arithmetic[1] in mxfp4.RULES and sum(len(tokens) for tokens, _ in routes.values()) <= _FEW_ROUTES
    flips = _flips(activated, rounded, arithmetic[1]) if has_ties else rounded[:, :, None][:, :, :0]

    w2 = Matrices(shape, tensors.w2, tensors.w2_scale)
    value = rounded.new_zeros(tensors.hidden.shape)
    parts = value.new_zeros((*ids.shape, min(SKETCH_COLUMNS, shape.model_dim)))
    ties = value.new_zeros((*flips.shape[:3], shape.model_dim))
    for expert, route in routes.items():
        down = w2.dequantised(expert)[0].T
        weights = value.new_ones((1, 1)) if shape.doweight_stage1 else tensors.topk_weights[route][:, None]
        part = rounded[route] @ down
        if tensors.bias2 is not None:
            part += tensors.bias2[expert]
        part = without_padding(part * weights, hidden_pad)
        value.index_add_(0, route[0], part)
        parts[route] = part[:, :SKETCH_COLUMNS]
        if has_ties:
            ties[route] = without_padding(flips[route] @ down * weights[..., None], hidden_pad)
    return Mixture(value, parts, ties.flatten(1, 2))


def _first_stage(
    shape: MoeShape, tensors: MoeTensors, routes: dict[int, tuple[Tensor, ...]], arithmetic: Arithmetic
) -> Tensor:
    """The activations [token, choices, inter_dim], which are zero for routes that go elsewhere."""
    x = quantised(shape, without_padding(tensors.hidden, shape.call.hidden_pad), arithmetic[0])
    w1 = Matrices(shape, tensors.w1, tensors.w1_scale)
    activated = x.new_zeros((*tensors.topk_ids.shape, shape.inter_dim))
    for expert, route in routes.items():
        sums = x[route[0]] @ w1.dequantised(expert)[0].T
        if shape.doweight_stage1:
            sums *= tensors.topk_weights[route][:, None]
        gate, up = split_gate_up(shape, sums)
        if tensors.bias1 is not None:
            gate_bias, up_bias = tensors.bias1[expert].chunk(2)
            gate, up = gate + gate_bias, up + up_bias
        product = activate(shape, gate, up)
        activated[route] = product if FUSED in arithmetic else product.bfloat16().float()
    return activated


def _flips(activated: Tensor, rounded: Tensor, rule: str | None) -> Tensor:
    """[token, choices, _TIES, inter_dim]: the largest changes that nudging one activation makes to its FP4 block."""
    blocks = activated.unflatten(2, (-1, mxfp4.BLOCK))
    largest = torch.nn.functional.one_hot(blocks.abs().topk(_NUDGED).indices, mxfp4.BLOCK).movedim(3, 2)
    nudged = blocks[:, :, None] * (1 + _NUDGE * torch.cat([largest, -largest], 2))
    changes = mxfp4.round_trip(nudged, rule) - rounded.view(blocks.shape)[:, :, None]
    chosen = changes.square().sum(-1).flatten(2).topk(_TIES).indices
    picked = changes.flatten(2, 3).gather(2, chosen[..., None].expand(-1, -1, -1, mxfp4.BLOCK))
    places = torch.nn.functional.one_hot(chosen % blocks.shape[2], blocks.shape[2])
    return (places[..., None] * picked[:, :, :, None]).flatten(3)
