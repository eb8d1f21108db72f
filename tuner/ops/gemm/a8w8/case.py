"""The inputs and the reference of the 8-bit GEMMs."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tuner.ops.gemm import matrices
from tuner.ops.gemm.a8w8.tables import EightBitShape
from tuner.ops.gemm.product import Product, ProductCase, product_of
from tuner.quant import fp8
from tuner.quant.draw import Draw
from tuner.settings import Settings


class EightBitCase(ProductCase):
    """The matrices are bytes. A launcher's arithmetic names the type that it reads them as, so one case serves both
    kinds of FP8, and a kernel that takes one for the other is off by a factor of four."""

    def __init__(self, shape: EightBitShape, draw: Draw, settings: Settings) -> None:
        self._shape = shape
        x_block, w_block = _blocks(shape)
        drawn = matrices.activations(draw, shape.m, shape.k, shape.HAS_BLOCKS)
        x, x_scale = matrices.quantised_bytes(drawn, shape.is_int8, x_block)
        parts = [
            matrices.quantised_bytes(part, shape.is_int8, w_block)
            for part in matrices.weight_parts(draw, shape.n, shape.k, shape.HAS_BLOCKS, w_block[0] or 1)
        ]
        w, w_scale = (torch.cat(pieces) for pieces in zip(*parts, strict=True))
        if shape.IS_SHUFFLED:
            w = matrices.shuffled(w)
        if shape.IS_SHUFFLED and shape.HAS_BLOCKS:
            x_scale = fp8.to_column_major(x_scale)
        x_scale, w_scale = (scale.to(matrices.torch_dtype(shape.scale_dtype)) for scale in (x_scale, w_scale))
        super().__init__({"x": x, "w": w, "x_scale": x_scale, "w_scale": w_scale}, shape, draw, settings)

    def product(self, rule: str | None) -> Product:
        dtype = matrices.torch_dtype(rule)
        x, w, x_scale, w_scale = self.args
        return product_of(
            dequantised_activations(self._shape, x.view(dtype), x_scale),
            dequantised_weights(self._shape, w.view(dtype), w_scale),
        )


def dequantised_activations(shape: EightBitShape, x: Tensor, scales: Tensor) -> Tensor:
    if shape.IS_SHUFFLED and shape.HAS_BLOCKS:
        scales = fp8.from_column_major(scales)
    return fp8.dequantise(x, scales, _blocks(shape)[0])


def dequantised_weights(shape: EightBitShape, w: Tensor, scales: Tensor) -> Iterator[Tensor]:
    """Some rows at a time."""
    block, rows = _blocks(shape)[1], matrices.rows_per_part(shape.k)
    for part, part_scales in zip(w.split(rows), scales.split(rows // (block[0] or 1)), strict=True):
        yield fp8.dequantise(matrices.unshuffled(part) if shape.IS_SHUFFLED else part, part_scales, block)


def _blocks(shape: EightBitShape) -> tuple[fp8.Block, fp8.Block]:
    return (fp8.PER_1X128, fp8.PER_128X128) if shape.HAS_BLOCKS else (fp8.PER_ROW, fp8.PER_ROW)
