"""The inputs and the reference of the 8-bit GEMMs, and the launchers that give those inputs their types."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuner.core.settings import Settings
from tuner.kernels.tensor_cache import TensorCache
from tuner.ops.family import Launcher, Unsupported
from tuner.ops.gemm import matrices
from tuner.ops.gemm.a8w8.tables import EightBitShape
from tuner.ops.gemm.matrices import torch_dtype, unshuffled
from tuner.ops.gemm.product import ExactProduct, ProductCase, product_of
from tuner.quant import fp8
from tuner.quant.draw import Draw

_plain_weights = TensorCache(unshuffled, copies=True)
float_scales = TensorCache(Tensor.float, copies=True)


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

    def product(self, rule: str | None) -> ExactProduct:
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
    """Yields the weights some rows at a time."""
    block, rows = _blocks(shape)[1], matrices.rows_per_part(shape.k)
    for part, part_scales in zip(w.split(rows), scales.split(rows // (block[0] or 1)), strict=True):
        yield fp8.dequantise(matrices.unshuffled(part) if shape.IS_SHUFFLED else part, part_scales, block)


def _blocks(shape: EightBitShape) -> tuple[fp8.Block, fp8.Block]:
    return (fp8.PER_1X128, fp8.PER_128X128) if shape.HAS_BLOCKS else (fp8.PER_ROW, fp8.PER_ROW)


def launcher(dtype_name: str, run: Callable[[Tensor, Tensor, Tensor, Tensor], Any]) -> Launcher:
    """Gives `run` x, w, x_scale and w_scale with the matrices in this type, and has its result judged in it."""
    dtype = torch_dtype(dtype_name)
    return Launcher(
        lambda x, w, x_scale, w_scale: run(x.view(dtype), w.view(dtype), x_scale, w_scale), ((dtype_name,),)
    )


def torch_launcher(shape: EightBitShape, dtype_name: str, method: str) -> Launcher:
    if method == "dequantise":
        return launcher(dtype_name, partial(_dequantised_product, shape))
    plain = launcher(dtype_name, _scaled_product)
    if not shape.IS_SHUFFLED:
        return plain
    return Launcher(lambda x, w, *scales: plain(x, _plain_weights(w), *scales), plain.arithmetics)


def _dequantised_product(shape: EightBitShape, x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    x = dequantised_activations(shape, x, x_scale)
    return torch.cat([(x @ part.T).bfloat16() for part in dequantised_weights(shape, w, w_scale)], 1)


def _scaled_product(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    try:
        return torch._scaled_mm(x, w.T, x_scale, w_scale.view(1, -1), out_dtype=torch.bfloat16)
    except RuntimeError as error:  # which devices, types and sizes it takes differs between torch's releases
        raise Unsupported(str(error)) from error
