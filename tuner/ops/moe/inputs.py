"""Seeded tensors for a MoE call, such that a kernel which drops any part of the call is far off."""

from dataclasses import replace

import torch
from torch import Tensor

from tuner.ops.moe.formats import A4W4, A16W4, SEPARATED
from tuner.ops.moe.operands import MoeTensors
from tuner.ops.moe.shape import MoeShape
from tuner.ops.moe.steps import without_padding
from tuner.ops.moe.weights import draw_matrices, join_gate_up
from tuner.quant.draw import Draw
from tuner.settings import Routing, Settings


def draw_tensors(shape: MoeShape, draw: Draw, settings: Settings) -> MoeTensors:
    call, level = shape.call, replace(draw, span=0)
    # Only MXFP4 weights undo the shifts of wide data, and FP8 activations without scales cannot hold them.
    first = draw if shape.format in (A4W4, A16W4) else level
    # The up rows can carry the second stage's shifts only where the activation is linear in them.
    is_linear = shape.activation in ("Silu", "Gelu") and not shape.clamp and not call.bias
    second = first if is_linear and shape.gate_mode == SEPARATED else level
    shifts = second.shifts(shape.inter_dim).repeat_interleave(32)
    row_shifts = torch.cat([torch.zeros_like(shifts), shifts]).repeat(shape.expert) if second.span else None

    model = torch.arange(shape.model_dim, device=draw.device) < shape.model_dim - call.hidden_pad
    inter = torch.arange(shape.inter_dim, device=draw.device) < shape.inter_dim - call.intermediate_pad
    w1 = draw_matrices(shape, first, 16, (join_gate_up(shape, inter, inter), model), row_shifts)
    w2 = draw_matrices(shape, second, 24, (model, inter))
    size = 1.0 if draw.wide else _size_of_sums(shape)
    hidden = without_padding(first.activations(shape.token, shape.model_dim) * size, call.hidden_pad)

    bias1 = bias2 = mask = None
    if call.bias:
        generator = draw.generator(3)
        bias1 = torch.randn((shape.expert, 2, shape.inter_dim), generator=generator, device=draw.device)
        bias2 = torch.randn((shape.expert, shape.model_dim), generator=generator, device=draw.device)
        bias1, bias2 = (bias1 * inter * size / 2).flatten(1), bias2 * model * size**2 / 4
    if shape.is_masked:
        mask = torch.zeros(call.global_experts + int(call.spare_slot), dtype=torch.int32, device=draw.device)
        mask[call.global_experts - shape.expert : call.global_experts] = 1  # the last rank, so no id is its own place
    topk_weights, topk_ids = routing(draw, shape, settings)
    return MoeTensors(hidden, w1.values, w2.values, w1.scales, w2.scales, topk_weights, topk_ids, bias1, bias2, mask)


def _size_of_sums(shape: MoeShape) -> float:
    """How large gate and up have to be to reach the activation's limits. Wide data stays near 1, where it bends."""
    return shape.call.linear_beta / 2 if shape.activation == "Situv2" else shape.clamp or 1.0


def routing(draw: Draw, shape: MoeShape, settings: Settings) -> tuple[Tensor, Tensor]:
    """Softmax top-k weights and ids, then the shared experts, which come last and have weight 1.

    Under a mask, tokens choose among the experts of all ranks.
    """
    call, tokens = shape.call, shape.token
    if shape.is_masked:
        experts, shared = call.global_experts, call.shared_experts
    else:
        shared = shape.expert % 2 if settings.shared_experts is None else settings.shared_experts
        experts, shared = shape.expert, min(shared, shape.topk - 1)
    routed, generator = experts - shared, draw.generator(2)
    logits = torch.randn((tokens, routed), generator=generator, device=draw.device)
    if settings.routing is Routing.SKEWED:  # popularity follows Zipf's law
        logits -= (1 + torch.randperm(routed, generator=generator, device=draw.device)).log()
    top, ids = logits.topk(shape.choices - shared - int(call.spare_slot))
    if not (ids >= experts - shape.expert).any():  # a call with nothing to do would prove nothing
        ids[0, 0] = routed - 1
    always = torch.arange(routed, experts, device=draw.device).expand(tokens, shared)
    weights, ids = torch.cat([top.softmax(1), torch.ones_like(always)], 1), torch.cat([ids, always], 1)
    if call.spare_slot:
        # Such servers share out the shared experts' tokens among the ranks, and give the others the spare id.
        ranks = routed // (shape.expert - shared)
        ids[torch.arange(tokens, device=draw.device) % ranks != 0, top.shape[1] :] = experts
        weights = torch.cat([weights, torch.zeros_like(weights[:, :1])], 1)
        ids = torch.cat([ids, torch.full_like(ids[:, :1], experts)], 1)
    return weights, ids.int()
