"""The 8-bit formats in plain PyTorch: FP8 (fn and fnuz) and int8, with one float32 scale for each block of values.

Every function takes [..., rows, columns], and scales are [..., blocks down, blocks across]. A block at the edge may be
smaller than the others.
"""

import torch
from torch import Tensor

Block = tuple[int | None, int | None]  # rows and columns that share a scale; None stands for all

PER_TENSOR: Block = (None, None)
PER_ROW: Block = (1, None)  # per token of activations, per channel of weights
PER_1X128: Block = (1, 128)
PER_128X128: Block = (128, 128)

MAXIMUM = {torch.float8_e4m3fn: 448.0, torch.float8_e4m3fnuz: 240.0, torch.int8: 127.0}
_NEGATIVE_ZERO = 0x80  # in fn; fnuz has its only NaN there


def quantise(x: Tensor, dtype: torch.dtype, block: Block) -> tuple[Tensor, Tensor]:
    """Values of `dtype`, and scales of amax / MAXIMUM as aiter's dynamic quantisers choose them."""
    x, maximum = x.float(), MAXIMUM[dtype]
    rows, columns = _block_size(x, block)
    padded = torch.nn.functional.pad(x.abs(), (0, -x.shape[-1] % columns, 0, -x.shape[-2] % rows))
    amax = padded.unflatten(-1, (-1, columns)).amax(-1).unflatten(-2, (-1, rows)).amax(-2)
    scales = torch.where(amax > 0, amax / maximum, 1.0)
    scaled = (x / _spread(scales, x, block)).clamp(-maximum, maximum)
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype), scales


def dequantise(values: Tensor, scales: Tensor, block: Block) -> Tensor:
    return values.float() * _spread(scales, values, block)


def round_trip(x: Tensor, dtype: torch.dtype, block: Block) -> Tensor:
    """Returns the float32 values that `x` has after quantisation."""
    return dequantise(*quantise(x, dtype, block), block)


def portable_bytes(values: Tensor) -> Tensor:
    """Returns the bytes of fn values without negative zeros. Read as fnuz, they are then exactly half as large."""
    raw = values.view(torch.uint8)
    return raw.masked_fill(raw == _NEGATIVE_ZERO, 0)


def to_column_major(scales: Tensor) -> Tensor:
    """Returns the same size and strides, with the elements stored column by column: aiter's `transpose_scale`."""
    return scales.T.contiguous().view(scales.shape)


def from_column_major(stored: Tensor) -> Tensor:
    return stored.view(stored.shape[1], stored.shape[0]).T


def _block_size(x: Tensor, block: Block) -> tuple[int, int]:
    return block[0] or x.shape[-2], block[1] or x.shape[-1]


def _spread(scales: Tensor, x: Tensor, block: Block) -> Tensor:
    """Returns the scales, repeated so that they broadcast against `x`."""
    for dim, size in zip((-2, -1), block, strict=True):
        if size and size > 1:
            scales = scales.repeat_interleave(size, dim).narrow(dim, 0, x.shape[dim])
    return scales
