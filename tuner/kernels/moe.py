"""Our fused MoE on aiter's shuffled weights: sort, gate and up with SiLU, requantise, down, weighted sum."""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from tuner.kernels import moe_stages
from tuner.kernels.grid import split_k
from tuner.kernels.hints import Hints
from tuner.kernels.launch import INTERPRETED, Launch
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


class _Plan(NamedTuple):
    splits: int
    gate_up: Launch
    finish_gate_up: Launch
    down: Launch
    weighted_sum: Launch


@lru_cache(maxsize=4096)
def _plan(
    tokens: int, topk: int, experts: int, dims: tuple[int, int], pads: tuple[int, int], config: MoeConfig
) -> _Plan:
    (model_dim, inter_dim), total, scaled = dims, tokens * topk, bool(config.DOT_SCALED)
    model_used, inter_used = model_dim - pads[0], inter_dim - pads[1]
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
        SCALED=scaled,
        num_warps=config.num_warps1,
        num_stages=config.num_stages1,
        **config.hints.options(),
    )
    rows = 64 if INTERPRETED else 4
    grid = (triton.cdiv(total, rows), triton.cdiv(inter_dim, 128))
    finish = Launch(moe_stages.finish_gate_up, grid, total, inter_dim, inter_used, splits, ROWS=rows, SCALED=scaled)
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
        ONE_STEP=inter_dim <= config.BLOCK_K2,
        num_warps=config.num_warps2,
        num_stages=config.num_stages2,
        **config.hints.options(),
    )
    rows = 32 if INTERPRETED else 1
    grid = (triton.cdiv(tokens, rows), triton.cdiv(model_dim, 1024))
    weighted_sum = Launch(moe_stages.weighted_sum, grid, tokens, experts, model_dim, model_used, TOPK=topk, ROWS=rows)
    return _Plan(splits, gate_up, finish, down, weighted_sum)


def fused_moe(
    hidden: Tensor,
    w1: Tensor,
    w2: Tensor,
    w1_scale: Tensor,
    w2_scale: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    hidden_pad: int = 0,
    intermediate_pad: int = 0,
    *,
    config: MoeConfig,
) -> Tensor:
    """Weights are uint8: w1 [E, 2 * inter_dim, model_dim/2], gate rows first, and w2 [E, model_dim, inter_dim/2]."""
    (tokens, topk), (experts, model_dim, half_inter), device = topk_ids.shape, w2.shape, hidden.device
    total, inter_dim, scaled = tokens * topk, 2 * half_inter, bool(config.DOT_SCALED)
    plan = _plan(tokens, topk, experts, (model_dim, inter_dim), (hidden_pad, intermediate_pad), config)

    blocks = sort_into_blocks(topk_ids, experts, config.block_m)
    quantised = quantise_activations(hidden, scaled, pad=hidden_pad)
    activated = activation_buffers(total, inter_dim, device, scaled)
    if plan.splits == 1:
        plan.gate_up(*quantised, w1, w1_scale, *activated, *blocks)
    else:
        partials = torch.empty((plan.splits, total, 2 * inter_dim), dtype=torch.float32, device=device)
        plan.gate_up(*quantised, w1, w1_scale, partials, activated[1], *blocks)
        plan.finish_gate_up(partials, *activated)
    outputs = torch.empty((total, model_dim), dtype=torch.bfloat16, device=device)
    plan.down(*activated, w2, w2_scale, outputs, *blocks)
    out = torch.empty((tokens, model_dim), dtype=torch.bfloat16, device=device)
    plan.weighted_sum(outputs, topk_weights, topk_ids, out)
    return out
