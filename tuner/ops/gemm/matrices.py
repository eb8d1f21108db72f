"""Seeded matrices for the bf16 and 8-bit GEMMs.

Their values are signed, and sized so that outputs are near 1, where aiter's errRatio means something. In wide data
each row of activations and each channel or block of weights has a power of two of its own, so a scale in the wrong
place shows. The blocks of K are shifted in opposite directions in the two, so that every block still counts.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tuner.quant import fp8, mxfp4
from tuner.quant.draw import Draw, rows_per_chunk
from tuner.quant.sizes import SCALE_BLOCK

_ROW_SPAN, _K_SPAN = 3, 4  # in powers of two, which keeps everything within float16


def activations(draw: Draw, m: int, k: int, shifts_k: bool) -> Tensor:
    x = torch.randn((m, k), generator=draw.generator(1), device=draw.device) * _factors(draw, 2, m, _ROW_SPAN)[:, None]
    return x * _k_factors(draw, k) if shifts_k else x


def weight_parts(draw: Draw, n: int, k: int, shifts_k: bool, rows_alike: int = 1) -> Iterator[Tensor]:
    """Yields float32 weights [n, k], some whole blocks of rows at a time.

    `rows_alike` rows share their power of two.
    """
    generator, columns = draw.generator(8), k**-0.5 / (_k_factors(draw, k) if shifts_k else 1)
    for rows in _factors(draw, 9, n, _ROW_SPAN, rows_alike).split(rows_per_part(k)):
        yield torch.randn((len(rows), k), generator=generator, device=draw.device) * rows[:, None] * columns


def bias(draw: Draw, n: int) -> Tensor:
    return torch.randn(n, generator=draw.generator(10), device=draw.device) * _factors(draw, 9, n, _ROW_SPAN)


def rows_per_part(k: int) -> int:
    return -(-rows_per_chunk(k) // SCALE_BLOCK) * SCALE_BLOCK


def quantised_bytes(x: Tensor, is_int8: bool, block: fp8.Block) -> tuple[Tensor, Tensor]:
    """Returns uint8 values and their scales. FP8 bytes are sound both as fn and as fnuz."""
    values, scales = fp8.quantise(x, torch.int8 if is_int8 else torch.float8_e4m3fn, block)
    return values.view(torch.uint8) if is_int8 else fp8.portable_bytes(values), scales


def shuffled(weights: Tensor) -> Tensor:
    """Does aiter's `shuffle_weight(w, (16, 16))`, which moves bytes alike whatever their type."""
    return mxfp4.shuffle_weights(weights.view(torch.uint8)).view(weights.dtype)


def unshuffled(weights: Tensor) -> Tensor:
    return mxfp4.unshuffle_weights(weights.view(torch.uint8)).view(weights.dtype)


def torch_dtype(name: str | None) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, str(name).removeprefix("torch."))
    return dtype


def _k_factors(draw: Draw, k: int) -> Tensor:
    return _factors(draw, 0, k, _K_SPAN, SCALE_BLOCK)


def _factors(draw: Draw, stream: int, size: int, span: int, run: int = 1) -> Tensor:
    """Returns a power of two for each run of places; all are 1 unless the data is wide.

    No two neighbouring runs are alike.
    """
    if not draw.wide:
        return torch.ones(size, device=draw.device)
    choices = 2 * span + 1
    steps = torch.randint(1, choices, (-(-size // run),), generator=draw.generator(stream), device=draw.device)
    return torch.exp2(steps.cumsum(0) % choices - float(span)).repeat_interleave(run)[:size]
