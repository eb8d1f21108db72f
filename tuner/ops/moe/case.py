"""The tensors of a MoE call: seeded ones with the judgement of an output, and the shape of a caller's.

The seeded ones are such that a kernel which drops any part of the call is far off.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tuner.aiter.tree import AiterTree
from tuner.core.settings import Routing, Settings
from tuner.ops.case import Accuracy, Case, relative_error
from tuner.ops.family import Arithmetic
from tuner.ops.moe.formats import A4W4, A16W4, INTERLEAVE, SEPARATED
from tuner.ops.moe.operands import MoeTensors, operands_of
from tuner.ops.moe.reference import Mixture, mixture, without_padding
from tuner.ops.moe.serving import activation_format, masked_topk
from tuner.ops.moe.shape import MoeShape
from tuner.ops.moe.weights import draw_matrices, join_gate_up
from tuner.ops.tensors import require_activations, require_scales
from tuner.quant.draw import Draw

# Right kernels that requantise are several percent off, but in no direction: the checks on gain and on each
# expert's part look past that noise.
_MAX_TOKEN_ERR = 0.3
_MAX_GAIN_ERR = 0.03
_ROUTINGS, _SEEDS_APART = 4, 1009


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
    """Says how large gate and up have to be to reach the activation's limits.

    Wide data stays near 1, where it bends.
    """
    return shape.call.linear_beta / 2 if shape.activation == "Situv2" else shape.clamp or 1.0


def routing(draw: Draw, shape: MoeShape, settings: Settings) -> tuple[Tensor, Tensor]:
    """Returns softmax top-k weights and ids, then the shared experts, which come last and have weight 1.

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


def further_routings(draw: Draw, shape: MoeShape, settings: Settings) -> list[dict[str, Tensor]]:
    """A tile that just holds the busiest expert's tokens wins on one routing, and loses on the next."""
    draws = (replace(draw, seed=draw.seed + _SEEDS_APART * number) for number in range(1, _ROUTINGS))
    return [dict(zip(("topk_weights", "topk_ids"), routing(each, shape, settings), strict=True)) for each in draws]


class MoeCase(Case[Mixture]):
    def __init__(self, shape: MoeShape, draw: Draw, settings: Settings) -> None:
        self.shape, self.tensors = shape, draw_tensors(shape, draw, settings)
        operands = {name: tensor for name, tensor in self.tensors._asdict().items() if tensor is not None}
        super().__init__(
            operands, (shape.token, shape.model_dim), reroute=partial(further_routings, draw, shape, settings)
        )

    def reference(self, arithmetic: Arithmetic) -> Mixture:
        return mixture(self.shape, self.tensors, arithmetic)

    def judge(self, out: object, arithmetics: Sequence[Arithmetic]) -> Accuracy:
        if isinstance(out, Tensor):  # servers cut the padding off, so kernels need not write it
            out = without_padding(out, self.shape.call.hidden_pad)
        return super().judge(out, arithmetics)

    def compare(self, out: Tensor, reference: Mixture) -> Accuracy:
        accuracy = self._compare(out, reference.value, reference.parts)
        if accuracy.fault and reference.ties.numel():
            return self._compare(out, _with_ties_as_in(out, reference), reference.parts)
        return accuracy

    def _compare(self, out: Tensor, value: Tensor, parts: Tensor) -> Accuracy:
        error = out - value
        rel_err = relative_error(out, value)
        gain = float((out * value).sum() / value.square().sum())
        fault = ""
        if rel_err > self.shape.format.max_rel_err:
            fault = f"relative error {rel_err:.2g}"
        elif abs(gain - 1) > _MAX_GAIN_ERR:
            fault = f"the output is scaled by {gain:.3f}"
        elif stray := int((error.norm(dim=1) > _MAX_TOKEN_ERR * value.norm(dim=1)).sum()):
            fault = f"{stray} tokens are far off"
        elif lost := _misweighted_parts(error, parts):
            fault = f"{lost} expert outputs are missing or wrongly weighted"
        # The measure of aiter's MoE tuner.
        return Accuracy(rel_err, float(error.square().sum() / (out.square() + value.square()).sum()), fault)


def _with_ties_as_in(out: Tensor, reference: Mixture) -> Tensor:
    """Returns the reference, with each tie rounded the other way where that is closer to `out`.

    Among few tokens, one large activation that rounds the other way can outweigh all the other noise.
    """
    value = reference.value
    for change in reference.ties.unbind(1):
        is_closer = ((out - value) * change).sum(1) > change.square().sum(1) / 2
        value = torch.where(is_closer[:, None], value + change, value)
    return value


def _misweighted_parts(error: Tensor, parts: Tensor) -> int:
    """Counts the parts that the error points along, far beyond chance, by half their length or more."""
    columns = parts.shape[2]
    error = error[:, None, :columns]
    along = (error * parts).sum(2).abs()
    aligned = along > 6 / columns**0.5 * error.norm(dim=2) * parts.norm(dim=2)
    return int((aligned & (along > parts.square().sum(2) / 2)).sum())


class MoeOptions(NamedTuple):
    """These are the arguments of a call that are no tensors."""

    hidden_pad: int
    intermediate_pad: int
    activation: str = "Silu"
    is_interleaved: bool = False
    swiglu_limit: float = 0.0


def moe_shape(tensors: MoeTensors, options: MoeOptions, tree: AiterTree | None) -> MoeShape:
    """Returns the key that this aiter would look up for a call on MXFP4 weights, with the call."""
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
