"""MXFP4 and aiter's shuffled layouts in plain PyTorch. This is what the kernels are checked against.

Each byte holds two E2M1 values, the even element in the low nibble. Every 32 elements along the last
dimension share a scale of 2 ** (byte - 127).
"""

from functools import cache

import torch
from torch import Tensor

from tuner.quant.sizes import shuffled_scale_shape

BLOCK = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

# A block whose largest magnitude is m * 2**e gets the scale 2**(e - 2), doubled when m is large. Adding
# one of these to the float32 bits carries into the exponent in just that case.
RULES = {
    "triton": 0x200000,  # m >= 1.75: aiter's Triton kernels, and ours
    "hip_old": 0x400000,  # m >= 1.5: aiter's HIP and torch quantisers until v0.1.15
    "hip": 0x3FFFFF,  # m > 1.5: the same from v0.1.16
}


def quantise(x: Tensor, rule: str = "triton") -> tuple[Tensor, Tensor]:
    """Turns [..., K] floats into uint8 values [..., K/2] and uint8 scales [..., K/32]."""
    blocks = x.float().unflatten(-1, (-1, BLOCK))
    largest = blocks.abs().amax(-1)
    exponents = (largest.view(torch.int32) + RULES[rule]) >> 23
    scales = torch.where(exponents >= 255, 254, (exponents - 2).clamp(min=0)).to(torch.uint8)
    scales.masked_fill_(largest.isnan(), 255)  # E2M1 has no NaN, and E8M0 has
    magnitudes = blocks.abs() / scale_values(scales)[..., None]
    codes = torch.signbit(blocks).to(torch.uint8) << 3
    for code in range(1, len(_MAGNITUDES)):
        midpoint = (_MAGNITUDES[code - 1] + _MAGNITUDES[code]) / 2
        codes += magnitudes > midpoint if code % 2 else magnitudes >= midpoint  # ties go to the even code
    codes = codes.flatten(-2)
    return codes[..., 0::2] | codes[..., 1::2] << 4, scales


def dequantise(values: Tensor, scales: Tensor) -> Tensor:
    blocks: Tensor = _pairs(values.device)[values.int()].flatten(-2).unflatten(-1, (-1, BLOCK))
    return (blocks * scale_values(scales)[..., None]).flatten(-2)


@cache  # a graph cannot capture the copy to the device
def _pairs(device: torch.device) -> Tensor:
    signed = (*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES))
    return torch.tensor([(low, high) for high in signed for low in signed], device=device)


def round_trip(x: Tensor, rule: str | None) -> Tensor:
    """Returns the float32 values that `x` has after quantisation by `rule`; None leaves them as they are."""
    return dequantise(*quantise(x, rule)) if rule else x.float()


def scale_values(scales: Tensor) -> Tensor:
    """Returns E8M0 bytes as float32."""
    bits = scales.int() << 23
    return torch.where(scales == 255, torch.nan, bits.clamp(min=1 << 22).view(torch.float32))


def shuffle_weights(values: Tensor) -> Tensor:
    """Does aiter's `shuffle_weight(w, (16, 16))`: tiles of 16 rows by 16 bytes become contiguous."""
    return values.reshape(-1, 16, values.shape[-1] // 16, 16).transpose(1, 2).reshape(values.shape)


def unshuffle_weights(shuffled: Tensor) -> Tensor:
    return shuffled.reshape(-1, shuffled.shape[-1] // 16, 16, 16).transpose(1, 2).reshape(shuffled.shape)


def shuffle_scales(scales: Tensor, padding: int = 127) -> Tensor:
    """Does aiter's `e8m0_shuffle` of [rows, K/32]. aiter leaves the padding uninitialised."""
    rows, columns = scales.shape
    padded = scales.new_full(shuffled_scale_shape(rows, columns * BLOCK), padding)
    padded[:rows, :columns] = scales
    tiles = padded.view(-1, 2, 16, padded.shape[1] // 8, 2, 4)
    return tiles.permute(0, 3, 5, 2, 4, 1).reshape(padded.shape)


def unshuffle_scales(shuffled: Tensor, rows: int, k: int) -> Tensor:
    columns = shuffled_scale_shape(rows, k)[1]
    tiles = shuffled.reshape(-1, columns // 8, 4, 16, 2, 2)
    return tiles.permute(0, 5, 3, 1, 4, 2).reshape(-1, columns)[:rows, : k // BLOCK]
