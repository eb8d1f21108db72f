from tuner.ops.gemm.a4w4.table import A4w4Shape
from tuner.ops.gemm.product import Product, ProductCase, product_of
from tuner.quant import mxfp4
from tuner.quant.draw import Draw, rows_per_chunk
from tuner.settings import Settings


class A4w4Case(ProductCase):
    def __init__(self, shape: A4w4Shape, draw: Draw, settings: Settings) -> None:
        b, b_scale = draw.weights(8, shape.n, shape.k, 1.0)
        super().__init__({"a": draw.activations(shape.m, shape.k), "b": b, "b_scale": b_scale}, shape, draw, settings)

    def product(self, rule: str | None) -> Product:
        a, b, b_scale = self.args
        step = rows_per_chunk(a.shape[1])
        parts = zip(b.split(step), mxfp4.unshuffle_scales(b_scale, len(b), a.shape[1]).split(step), strict=True)
        weights = (mxfp4.dequantise(mxfp4.unshuffle_weights(part), scales) for part, scales in parts)
        return product_of(mxfp4.round_trip(a, rule), weights)
