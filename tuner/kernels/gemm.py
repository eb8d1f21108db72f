"""Our MXFP4 GEMM on aiter's preshuffled weights."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tuner.kernels.launch import INTERPRETED, launch
from tuner.kernels.tiles import multiply, split_k, to_bf16


@dataclass(frozen=True)
class GemmConfig:
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    SPLIT_K: int
    FUSE_QUANT: int
    DOT_SCALED: int
    num_warps: int
    num_stages: int


@triton.jit(do_not_specialize=["M", "steps"])
def _gemm(
    a_ptr: tl.tensor,
    a_scales_ptr: tl.tensor,
    w_ptr: tl.tensor,
    w_scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    steps: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    QUANTISE: tl.constexpr,
    SCALED: tl.constexpr,
    BACKEND: tl.constexpr,
) -> None:
    # Neighbouring programs share their weights, which are the larger operand.
    row_tiles = tl.cdiv(M, BLOCK_M)
    rows = tl.program_id(0) % row_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(0) // row_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.program_id(1)
    a_rows, w_rows = tl.minimum(rows, M - 1), tl.minimum(columns, N - 1)
    acc = multiply(
        a_ptr, a_scales_ptr, a_rows, w_ptr, w_scales_ptr, w_rows, split, steps, K,
        BLOCK_K, EVEN_K, QUANTISE, SCALED, BACKEND,
    )  # fmt: skip
    if out_ptr.dtype.element_ty == tl.bfloat16:
        acc = to_bf16(acc, BACKEND)
    out_ptrs = out_ptr + (split * M + rows).to(tl.int64)[None, :] * N + columns[:, None]
    tl.store(out_ptrs, acc, mask=(rows < M)[None, :] & (columns < N)[:, None])


@triton.jit(do_not_specialize=["splits"])
def _sum_splits(
    partials_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: tl.tensor,
    splits: tl.tensor,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    BACKEND: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    split = tl.arange(0, SPLITS).to(tl.int64)[:, None]
    partials = tl.load(partials_ptr + split * size + offsets, mask=(split < splits) & (offsets < size), other=0)
    tl.store(out_ptr + offsets, to_bf16(tl.sum(partials, axis=0), BACKEND), mask=offsets < size)


def gemm(activations: Tensor | tuple[Tensor, Tensor], w: Tensor, w_scales: Tensor, config: GemmConfig) -> Tensor:
    """bf16 [M, N] from shuffled uint8 weights [N, K/2] and their scales.

    The activations are bf16 [M, K] with FUSE_QUANT, and else what `quantise_activations` made of them.
    """
    a, a_scales = activations if isinstance(activations, tuple) else (activations, activations)
    m, n, k = a.shape[0], w.shape[0], 2 * w.shape[1]
    splits, steps = split_k(k, config.BLOCK_K, config.SPLIT_K)
    out = torch.empty((m, n), dtype=torch.bfloat16, device=a.device)
    partials = out if splits == 1 else torch.empty((splits, m, n), dtype=torch.float32, device=a.device)
    launch(
        _gemm,
        (triton.cdiv(m, config.BLOCK_M) * triton.cdiv(n, config.BLOCK_N), splits),
        *(a, a_scales, w, w_scales, partials, m, n, k, steps),
        BLOCK_M=config.BLOCK_M,
        BLOCK_N=config.BLOCK_N,
        BLOCK_K=config.BLOCK_K,
        EVEN_K=splits * steps * config.BLOCK_K == k,
        QUANTISE=bool(config.FUSE_QUANT),
        SCALED=bool(config.DOT_SCALED),
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )
    if splits > 1:
        block = 8192 if INTERPRETED else 512
        grid = (triton.cdiv(m * n, block),)
        launch(_sum_splits, grid, partials, out, m * n, splits, BLOCK=block, SPLITS=triton.next_power_of_2(splits))
    return out
