"""Our fused MoE on aiter's shuffled weights: sort, gate and up with SiLU, requantise, down, weighted sum."""

from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from tuner.kernels import moe_stages
from tuner.kernels.launch import INTERPRETED, launch
from tuner.kernels.moe_sort import Blocks, sort_into_blocks
from tuner.kernels.quantise import activation_buffers, quantise_activations
from tuner.kernels.tiles import split_k


@dataclass(frozen=True)
class MoeConfig:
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
    DOT_SCALED: int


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
    (tokens, model_dim), experts = hidden.shape, w1.shape[0]
    blocks = sort_into_blocks(topk_ids, experts, config.block_m)
    quantised = quantise_activations(hidden, bool(config.DOT_SCALED), hidden_pad)
    activated = _gate_up(quantised, w1, w1_scale, blocks, topk_ids.shape[1], intermediate_pad, config)
    outputs = _down(activated, w2, w2_scale, blocks, config)

    out = torch.empty((tokens, model_dim), dtype=torch.bfloat16, device=hidden.device)
    rows = 32 if INTERPRETED else 1
    launch(
        moe_stages.weighted_sum,
        (triton.cdiv(tokens, rows), triton.cdiv(model_dim, 1024)),
        *(outputs, topk_weights, topk_ids, out, tokens, experts, model_dim, model_dim - hidden_pad),
        TOPK=topk_ids.shape[1],
        ROWS=rows,
    )
    return out


def _gate_up(
    a: tuple[Tensor, Tensor], w: Tensor, w_scale: Tensor, blocks: Blocks, topk: int, pad: int, config: MoeConfig
) -> tuple[Tensor, Tensor]:
    total, inter_dim, model_dim = a[0].shape[0] * topk, w.shape[1] // 2, 2 * w.shape[2]
    scaled = bool(config.DOT_SCALED)
    splits, steps = split_k(model_dim, config.BLOCK_K1, config.ksplit)
    values, scales = activation_buffers(total, inter_dim, w.device, scaled)
    out = values if splits == 1 else torch.empty((splits, total, 2 * inter_dim), dtype=torch.float32, device=w.device)
    launch(
        moe_stages.gate_up,
        (len(blocks.experts) * triton.cdiv(2 * inter_dim, config.BLOCK_N1), splits),
        *(*a, w, w_scale, out, scales, *blocks, total, topk, model_dim, inter_dim, inter_dim - pad, steps),
        BLOCK_M=config.block_m,
        BLOCK_N=config.BLOCK_N1,
        BLOCK_K=config.BLOCK_K1,
        EVEN_K=splits * steps * config.BLOCK_K1 == model_dim,
        SCALED=scaled,
        num_warps=config.num_warps1,
        num_stages=config.num_stages1,
    )
    if splits > 1:
        rows = 64 if INTERPRETED else 4
        launch(
            moe_stages.finish_gate_up,
            (triton.cdiv(total, rows), triton.cdiv(inter_dim, 128)),
            *(out, values, scales, total, inter_dim, inter_dim - pad, splits),
            ROWS=rows,
            SCALED=scaled,
        )
    return values, scales


def _down(a: tuple[Tensor, Tensor], w: Tensor, w_scale: Tensor, blocks: Blocks, config: MoeConfig) -> Tensor:
    model_dim, inter_dim = w.shape[1], 2 * w.shape[2]
    outputs = torch.empty((a[0].shape[0], model_dim), dtype=torch.bfloat16, device=w.device)
    launch(
        moe_stages.down,
        (len(blocks.experts) * triton.cdiv(model_dim, config.BLOCK_N2),),
        *(*a, w, w_scale, outputs, *blocks, model_dim, inter_dim, triton.cdiv(inter_dim, config.BLOCK_K2)),
        BLOCK_M=config.block_m,
        BLOCK_N=config.BLOCK_N2,
        BLOCK_K=config.BLOCK_K2,
        EVEN_K=inter_dim % config.BLOCK_K2 == 0,
        SCALED=bool(config.DOT_SCALED),
        num_warps=config.num_warps2,
        num_stages=config.num_stages2,
    )
    return outputs
