"""Our fused MoE on aiter's shuffled weights: sort, gate and up with the activation, requantise, down, weighted sum."""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from tuner.kernels import moe_stages
from tuner.kernels.grid import split_k
from tuner.kernels.launch import INTERPRETED, Hints, Launch
from tuner.kernels.moe_sort import most_blocks, sort_into_blocks
from tuner.kernels.quantise import activation_buffers, quantise_activations


class MoeConfig(NamedTuple):
    block_m: int
    ksplit: int
    BLOCK_N1: int  # gate and up rows together
    BLOCK_K1: int
    num_warps1: int
    num_stages1: int
    BLOCK_N2: int
    BLOCK_K2: int
    num_warps2: int
    num_stages2: int
    TILES2: int  # that one program does
    DOT_SCALED: int
    hints: Hints = Hints()


class MoeVariant(NamedTuple):
    """Says what the kernels compute, besides what the tensors tell. All but the pads are compile-time switches."""

    hidden_pad: int = 0
    intermediate_pad: int = 0
    swiglu: bool = False  # else SiLU
    limit: float = 0.0  # on gate and up; 0 is none
    interleaved: bool = False
    rounds: bool = True  # activations to MXFP4. Else they stay bf16, which needs DOT_SCALED = 0


class _Plan(NamedTuple):
    splits: int
    gate_up: Launch
    finish_gate_up: Launch
    down: Launch
    weighted_sum: Launch


@lru_cache(maxsize=4096)
def _plan(
    sizes: tuple[int, int, int, int, int], biases: tuple[bool, bool], mask: int, variant: MoeVariant, config: MoeConfig
) -> _Plan:
    """`mask` is the length of the expert mask, or 0."""
    tokens, model_dim, inter_dim, experts, topk = sizes
    total, scaled = tokens * topk, bool(config.DOT_SCALED)
    if scaled and not variant.rounds:
        raise ValueError("bf16 activations need DOT_SCALED = 0")
    model_used, inter_used = model_dim - variant.hidden_pad, inter_dim - variant.intermediate_pad
    activation = {"SCALED": scaled, "SWIGLU": variant.swiglu, "LIMIT": float(variant.limit), "ROUND": variant.rounds}
    blocks = most_blocks(total, experts, config.block_m)
    splits, steps = split_k(model_dim, config.BLOCK_K1, config.ksplit)
    gate_up = Launch(
        moe_stages.gate_up,
        (blocks * triton.cdiv(2 * inter_dim, config.BLOCK_N1), splits),
        *(total, topk, model_dim, inter_dim, inter_used, steps),
        BLOCK_M=config.block_m,
        BLOCK_N=config.BLOCK_N1,
        BLOCK_K=config.BLOCK_K1,
        EVEN_K=splits * steps * config.BLOCK_K1 == model_dim,
        INTERLEAVED=variant.interleaved,
        BIAS=biases[0],
        **activation,
        num_warps=config.num_warps1,
        num_stages=config.num_stages1,
        **config.hints.options(),
    )
    rows = 64 if INTERPRETED else 4
    grid = (triton.cdiv(total, rows), triton.cdiv(inter_dim, 128))
    finish = Launch(moe_stages.finish_gate_up, grid, total, inter_dim, inter_used, splits, ROWS=rows, **activation)
    block_n2 = max(config.BLOCK_N2, 32) if scaled else config.BLOCK_N2  # at least one strip
    down = Launch(
        moe_stages.down,
        (blocks * triton.cdiv(model_dim, config.TILES2 * block_n2),),
        *(model_dim, inter_dim, triton.cdiv(inter_dim, config.BLOCK_K2), config.TILES2),
        BLOCK_M=config.block_m,
        BLOCK_N=block_n2,
        BLOCK_K=config.BLOCK_K2,
        EVEN_K=inter_dim % config.BLOCK_K2 == 0,
        SCALED=scaled,
        BIAS=biases[1],
        ONE_STEP=inter_dim <= config.BLOCK_K2,
        num_warps=config.num_warps2,
        num_stages=config.num_stages2,
        **config.hints.options(),
    )
    rows = 32 if INTERPRETED else 1
    grid = (triton.cdiv(tokens, rows), triton.cdiv(model_dim, 1024))
    counts = (tokens, mask or experts, model_dim, model_used)
    weighted_sum = Launch(moe_stages.weighted_sum, grid, *counts, TOPK=topk, MASKED=bool(mask), ROWS=rows)
    return _Plan(splits, gate_up, finish, down, weighted_sum)


def fused_moe(
    hidden: Tensor,
    w1: Tensor,
    w2: Tensor,
    w1_scale: Tensor,
    w2_scale: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    expert_mask: Tensor | None = None,
    *,
    variant: MoeVariant,
    config: MoeConfig,
) -> Tensor:
    """Weights are uint8: w1 [E, 2 * inter_dim, model_dim/2] and w2 [E, model_dim, inter_dim/2]. Biases are float32."""
    (tokens, topk), (experts, model_dim, half_inter), device = topk_ids.shape, w2.shape, hidden.device
    total, inter_dim, scaled = tokens * topk, 2 * half_inter, bool(config.DOT_SCALED)
    biases, mask_length = (bias1 is not None, bias2 is not None), 0 if expert_mask is None else len(expert_mask)
    plan = _plan((tokens, model_dim, inter_dim, experts, topk), biases, mask_length, variant, config)
    # A kernel that is compiled without an option does not read the tensor in its place.
    bias1, bias2, mask = (topk_ids if tensor is None else tensor for tensor in (bias1, bias2, expert_mask))

    blocks = sort_into_blocks(topk_ids, experts, config.block_m, expert_mask)
    quantised = quantise_activations(hidden, scaled, pad=variant.hidden_pad, rounds=variant.rounds)
    activated = activation_buffers(total, inter_dim, device, scaled)
    if plan.splits == 1:
        plan.gate_up(*quantised, w1, w1_scale, *activated, *blocks, bias1)
    else:
        partials = torch.empty((plan.splits, total, 2 * inter_dim), dtype=torch.float32, device=device)
        plan.gate_up(*quantised, w1, w1_scale, partials, activated[1], *blocks, bias1)
        plan.finish_gate_up(partials, *activated)
    outputs = torch.empty((total, model_dim), dtype=torch.bfloat16, device=device)
    plan.down(*activated, w2, w2_scale, outputs, *blocks, bias2)
    out = torch.empty((tokens, model_dim), dtype=torch.bfloat16, device=device)
    plan.weighted_sum(outputs, topk_weights, topk_ids, out, mask)
    return out
