"""Quantises activations in one launch."""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from tuner.kernels.launch import INTERPRETED, Launch, launch_options
from tuner.kernels.tiles import store_activations
from tuner.quant.sizes import shuffled_scale_shape


@triton.jit(do_not_specialize=["M"])
def _quantise(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    M: tl.tensor,
    K: tl.tensor,
    width: tl.tensor,
    BLOCK_M: tl.constexpr,
    SCALED: tl.constexpr,
    SHUFFLED: tl.constexpr,
    ROUND: tl.constexpr,
    BACKEND: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    k0 = tl.program_id(1) * 256
    columns = k0 + tl.arange(0, 256)
    mask = (rows < M)[:, None] & (columns < width)[None, :]
    x = tl.load(x_ptr + rows.to(tl.int64)[:, None] * K + columns[None, :], mask=mask, other=0)
    store_activations(x, values_ptr, scales_ptr, rows, rows < M, k0, K, SCALED, SHUFFLED, ROUND, BACKEND)


def activation_buffers(
    rows: int, k: int, device: torch.device, scaled: bool, shuffled: bool = True
) -> tuple[Tensor, Tensor]:
    """Returns room for what `store_activations` writes. Decoded values carry their scales in them."""
    if not scaled:
        values = torch.empty((rows, k), dtype=torch.bfloat16, device=device)
        return values, values
    return (
        torch.empty((rows, k // 2), dtype=torch.uint8, device=device),
        torch.empty(shuffled_scale_shape(rows, k) if shuffled else (rows, k // 32), dtype=torch.uint8, device=device),
    )


@lru_cache(maxsize=4096)
def _plan(m: int, k: int, scaled: bool, shuffled: bool, pad: int, rounds: bool) -> Launch:
    fewest = 8 if launch_options()["BACKEND"] == "hip" else 4  # rows that give each thread a load of 16 bytes
    block_m = 64 if INTERPRETED else fewest if m <= 1024 else 32
    grid = (triton.cdiv(m, block_m), triton.cdiv(k, 256))
    return Launch(_quantise, grid, m, k, k - pad, BLOCK_M=block_m, SCALED=scaled, SHUFFLED=shuffled, ROUND=rounds)


def quantise_activations(
    x: Tensor, scaled: bool = True, shuffled: bool = True, pad: int = 0, rounds: bool = True
) -> tuple[Tensor, Tensor]:
    """Contiguous bf16 [M, K] to MXFP4 bytes [M, K/2] and their scales, by aiter's Triton rule.

    The last `pad` columns count as zero. Without `rounds`, and so without `scaled`, the values are only reordered.
    """
    m, k = x.shape
    values, scales = activation_buffers(m, k, x.device, scaled, shuffled)
    _plan(m, k, scaled, shuffled, pad, rounds)(x, values, scales)
    return values, scales
