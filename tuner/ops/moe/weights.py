"""The experts' matrices in each of aiter's layouts: drawing them, and reading them back."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tuner.ops.moe.formats import INTERLEAVE, MXFP4, MXFP8, Storage
from tuner.ops.moe.shape import MoeShape
from tuner.quant import mxfp4
from tuner.quant.draw import NAN_SCALE, Draw, rows_per_chunk
from tuner.quant.sizes import shuffled_scale_shape

_FP8_STD, _INT4_STD = 32.0, 2.5  # of the stored values


@dataclass(frozen=True)
class Matrices:
    """This is w1 or w2 of a shape, with its scales."""

    shape: MoeShape
    values: Tensor
    scales: Tensor | None

    def dequantised(self, experts: slice | Tensor) -> Tensor:
        """Returns float32 [experts, rows, k], in the stored order of rows."""
        values = self.values.view(torch.uint8)[experts].view(self.values.dtype)  # torch cannot index every FP8 type
        if self.scales is None:
            return _unshuffled(values).float()
        scales = _by_expert(self.scales, self.values, self.shape.format.storage)[experts]
        return _READERS[self.shape.format.storage.name](values, scales)


def _by_expert(scales: Tensor, values: Tensor, storage: Storage) -> Tensor:
    """Returns [experts, all scales of one expert]."""
    experts, rows, width = values.shape
    if storage in (MXFP4, MXFP8):  # rows of padding follow the last expert's
        columns = shuffled_scale_shape(rows, width * storage.per_byte)[1]
        scales = scales.view(-1, columns)[: experts * rows]
    return scales.view(experts, -1)


def _unshuffled(values: Tensor) -> Tensor:
    return mxfp4.unshuffle_weights(values.view(torch.uint8)).view(values.dtype)


def _e8m0(scales: Tensor, count: int, rows: int, k: int) -> Tensor:
    return mxfp4.unshuffle_scales(scales, count * rows, k).reshape(count, rows, -1)


def _read_mxfp4(values: Tensor, scales: Tensor) -> Tensor:
    count, rows, half = values.shape
    return mxfp4.dequantise(_unshuffled(values), _e8m0(scales, count, rows, 2 * half))


def _read_mxfp8(values: Tensor, scales: Tensor) -> Tensor:
    blocks: Tensor = _unshuffled(values).float().unflatten(2, (-1, 32))
    return (blocks * mxfp4.scale_values(_e8m0(scales, *values.shape))[..., None]).flatten(2)


def _read_int4(values: Tensor, scales: Tensor) -> Tensor:
    """The values were shuffled as int8, and then each eight were packed as (0, 4), (1, 5), (2, 6), (3, 7)."""
    count, rows, _ = values.shape
    quads = values.unflatten(2, (-1, 4))
    codes = _unshuffled(torch.cat([quads & 15, quads >> 4], 3).flatten(2))
    blocks: Tensor = ((codes ^ 8).float() - 8).unflatten(2, (-1, 32))
    return (blocks * scales.view(count, -1, rows, 2).transpose(1, 2).flatten(2).float()[..., None]).flatten(2)


def _read_blocks(values: Tensor, scales: Tensor) -> Tensor:
    count, rows, k = values.shape
    blocks = _unshuffled(values).float().view(count, rows // 128, 128, k // 128, 128)
    return (blocks * scales.view(count, rows // 128, 1, k // 128, 1)).view(values.shape)


def _read_rows(values: Tensor, scales: Tensor) -> Tensor:
    """There is a scale for each row, or one for all of them."""
    return _unshuffled(values).float() * scales[..., None]


_READERS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mxfp4": _read_mxfp4,
    "mxfp8": _read_mxfp8,
    "int4": _read_int4,
    "blocks": _read_blocks,
    "rows": _read_rows,
    "whole": _read_rows,
}


def split_gate_up(shape: MoeShape, sums: Tensor) -> tuple[Tensor, Tensor]:
    """Returns gate and up, from [..., 2 * inter_dim] in the order of w1's rows."""
    rows = 16 if shape.gate_mode == INTERLEAVE else shape.inter_dim
    gate, up = sums.unflatten(-1, (-1, 2, rows)).unbind(-2)
    return gate.flatten(-2), up.flatten(-2)


def join_gate_up(shape: MoeShape, gate: Tensor, up: Tensor) -> Tensor:
    """Is the inverse of `split_gate_up`."""
    rows = 16 if shape.gate_mode == INTERLEAVE else shape.inter_dim
    return torch.stack([gate.unflatten(-1, (-1, rows)), up.unflatten(-1, (-1, rows))], -2).flatten(-3)


def draw_matrices(
    shape: MoeShape, draw: Draw, stream: int, used: tuple[Tensor, Tensor], row_shifts: Tensor | None = None
) -> Matrices:
    """Returns Gaussian matrices that keep the size of their input.

    `used` marks the rows and columns before the padding.
    """
    storage, (rows, k) = shape.format.storage, map(len, used)
    pads = (shape.call.hidden_pad, shape.call.intermediate_pad)
    if any(pads):
        draw = replace(draw, variant=(*pads, shape.gate_mode, shape.expert))
    scales: Tensor | None
    if storage is MXFP4:
        flat, scales = draw.weights(stream, shape.expert * rows, k, k**-0.5, row_shifts)
    else:
        key = (stream, shape.q_dtype_w, shape.expert * rows, k)
        flat = draw.shared(key, lambda: _draw_values(shape, draw, stream, shape.expert * rows, k))
        scales = _draw_scales(shape, draw, stream + 1, rows, k)
    values = flat.unflatten(0, (shape.expert, rows))
    if any(pads):
        _zero_padding(shape, values, *used)
    return Matrices(shape, values, scales)


def _draw_values(shape: MoeShape, draw: Draw, stream: int, rows: int, k: int) -> Tensor:
    """Returns independent values, which therefore need no shuffling."""
    storage, generator = shape.format.storage, draw.generator(stream)
    dtype = torch.uint8 if storage.per_byte > 1 else getattr(torch, shape.q_dtype_w.removeprefix("torch."))
    values = torch.empty((rows, k // storage.per_byte), dtype=dtype, device=draw.device)
    for part in values.split(rows_per_chunk(k)):
        normal = torch.randn((len(part), k), generator=generator, device=draw.device)
        if storage.per_byte > 1:
            codes = (normal * _INT4_STD).round().clamp(-7, 7).to(torch.int8).view(torch.uint8) & 15
            part.copy_(codes[:, 0::2] | codes[:, 1::2] << 4)
        else:
            part.copy_((normal * (_FP8_STD if storage.scale_size else k**-0.5)).clamp(-240, 240))
    return values


def _draw_scales(shape: MoeShape, draw: Draw, stream: int, rows: int, k: int) -> Tensor | None:
    """Neighbours differ, so that a kernel which reads the wrong one is found out."""
    storage, generator = shape.format.storage, draw.generator(stream)
    if not storage.scale_size:
        return None
    typical = k**-0.5 / (_INT4_STD if storage.per_byte > 1 else _FP8_STD)
    if storage is MXFP8:
        exponents = draw.jitter((shape.expert * rows, k // 32), generator) + 127 + int(torch.tensor(typical).log2())
        return mxfp4.shuffle_scales(exponents.byte(), NAN_SCALE)
    size = storage.scale_size(shape.expert, rows, k)
    spread = torch.rand(size, generator=generator, device=draw.device) - 0.5 + draw.jitter(size, generator)
    return spread.exp2().mul(typical).to(getattr(torch, storage.scale_dtype))


def _zero_padding(shape: MoeShape, values: Tensor, rows: Tensor, columns: Tensor) -> None:
    bits = (rows[:, None] & columns).byte() * 255
    if shape.format.storage is MXFP4:
        mask = mxfp4.shuffle_weights(bits[:, 0::2] & 15 | bits[:, 1::2] << 4)
    elif shape.format.storage.per_byte > 1:
        low, high = mxfp4.shuffle_weights(bits).unflatten(1, (-1, 2, 4)).unbind(2)
        mask = (low & 15 | high << 4).flatten(1)
    else:
        mask = mxfp4.shuffle_weights(bits.repeat_interleave(values.element_size(), 1))
    values.view(torch.uint8).bitwise_and_(mask)
