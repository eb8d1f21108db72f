"""The tensors of an a4w4 GEMM: seeded ones with their reference, and the shape of a caller's."""

from torch import Tensor

from tuner.core.settings import Settings
from tuner.ops.gemm.a4w4.table import A4w4Shape
from tuner.ops.gemm.product import ExactProduct, ProductCase, product_of
from tuner.ops.tensors import require_activations, require_scales
from tuner.quant import mxfp4
from tuner.quant.draw import Draw, rows_per_chunk


class A4w4Case(ProductCase):
    def __init__(self, shape: A4w4Shape, draw: Draw, settings: Settings) -> None:
        b, b_scale = draw.weights(8, shape.n, shape.k, 1.0)
        super().__init__({"a": draw.activations(shape.m, shape.k), "b": b, "b_scale": b_scale}, shape, draw, settings)

    def product(self, rule: str | None) -> ExactProduct:
        a, b, b_scale = self.args
        step = rows_per_chunk(a.shape[1])
        parts = zip(b.split(step), mxfp4.unshuffle_scales(b_scale, len(b), a.shape[1]).split(step), strict=True)
        weights = (mxfp4.dequantise(mxfp4.unshuffle_weights(part), scales) for part, scales in parts)
        return product_of(mxfp4.round_trip(a, rule), weights)


def gemm_shape(a: Tensor, b: Tensor, b_scale: Tensor) -> A4w4Shape:
    require_activations("a", a, b, b_scale)
    if b.dim() != 2 or 2 * b.shape[1] != a.shape[1]:
        raise ValueError(f"for a of {list(a.shape)}, b_shuffled must be [N, {a.shape[1] // 2}], not {list(b.shape)}")
    shape = A4w4Shape(len(a), len(b), a.shape[1])
    if fault := shape.fault():
        raise ValueError(fault)
    require_scales("b", b_scale, shape.n, shape.k)
    return shape
