"""Our MXFP4 GEMM on aiter's preshuffled weights."""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tuner.kernels import decoded, scaled
from tuner.kernels.grid import program_ids, split_k
from tuner.kernels.launch import INTERPRETED, Hints, Launch
from tuner.kernels.tiles import to_bf16


class GemmConfig(NamedTuple):
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    SPLIT_K: int
    FUSE_QUANT: int
    DOT_SCALED: int
    num_warps: int
    num_stages: int
    hints: Hints = Hints()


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
    CACHE: tl.constexpr,
    NUM_XCDS: tl.constexpr,
    BACKEND: tl.constexpr,
) -> None:
    # Neighbouring programs share their weights, which are the larger operand.
    tile_m, tile_n, split = program_ids(NUM_XCDS)
    rows = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    if SCALED:
        a_strips = None
        if BLOCK_M >= 32:
            a_strips = tl.minimum(tile_m * (BLOCK_M // 32) + tl.arange(0, BLOCK_M // 32), (M - 1) // 32)
        w_strips = tile_n * (BLOCK_N // 32) + tl.arange(0, BLOCK_N // 32)
        acc = scaled.multiply(
            a_ptr, a_scales_ptr, tl.minimum(rows, M - 1), a_strips, w_ptr, w_scales_ptr, w_strips, N, split, steps, K,
            BLOCK_K, EVEN_K, QUANTISE, CACHE, BACKEND,
        )  # fmt: skip
    else:
        a_rows, w_rows = tl.where(rows < M, rows, -1), tl.minimum(columns, N - 1)
        acc = decoded.multiply(
            a_ptr, a_rows, w_ptr, w_scales_ptr, w_rows, split, steps, K, BLOCK_K, EVEN_K, QUANTISE, CACHE, BACKEND
        )
    if out_ptr.dtype.element_ty == tl.bfloat16:
        acc = to_bf16(acc, BACKEND)
    # The decoded product is transposed.
    rows, columns = (rows[:, None], columns[None, :]) if SCALED else (rows[None, :], columns[:, None])
    tl.store(out_ptr + (split * M + rows).to(tl.int64) * N + columns, acc, mask=(rows < M) & (columns < N))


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


@lru_cache(maxsize=4096)
def _plan(m: int, n: int, k: int, config: GemmConfig) -> tuple[int, Launch, Launch]:
    splits, steps = split_k(k, config.BLOCK_K, config.SPLIT_K)
    block_n = max(config.BLOCK_N, 32) if config.DOT_SCALED else config.BLOCK_N  # at least one strip
    product = Launch(
        _gemm,
        (triton.cdiv(m, config.BLOCK_M), triton.cdiv(n, block_n), splits),
        *(m, n, k, steps),
        BLOCK_M=config.BLOCK_M,
        BLOCK_N=block_n,
        BLOCK_K=config.BLOCK_K,
        EVEN_K=splits * steps * config.BLOCK_K == k,
        QUANTISE=bool(config.FUSE_QUANT),
        SCALED=bool(config.DOT_SCALED),
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **config.hints.options(),
    )
    block, padded = 8192 if INTERPRETED else 512, triton.next_power_of_2(splits)
    return (
        splits,
        product,
        Launch(_sum_splits, (triton.cdiv(m * n, block),), m * n, splits, BLOCK=block, SPLITS=padded),
    )


def gemm(activations: Tensor | tuple[Tensor, Tensor], w: Tensor, w_scales: Tensor, config: GemmConfig) -> Tensor:
    """Returns bf16 [M, N] from shuffled uint8 weights [N, K/2] and their scales.

    The activations are bf16 [M, K] with FUSE_QUANT, and else what `quantise_activations` made of them.
    """
    a, a_scales = activations if isinstance(activations, tuple) else (activations, activations)
    m, (n, half_k), device = a.shape[0], w.shape, a.device
    splits, product, sum_splits = _plan(m, n, 2 * half_k, config)
    out = torch.empty((m, n), dtype=torch.bfloat16, device=device)
    if splits == 1:
        product(a, a_scales, w, w_scales, out)
    else:
        # From torch's caching allocator: a workspace that we kept would be shared by threads and streams.
        partials = torch.empty((splits, m, n), dtype=torch.float32, device=device)
        product(a, a_scales, w, w_scales, partials)
        sum_splits(partials, out)
    return out
