"""The inputs and the reference of a batched GEMM."""

from dataclasses import replace

import torch

from tuner.core.settings import Settings
from tuner.ops.gemm.batched.shape import FP8, BatchedShape
from tuner.ops.gemm.product import ExactProduct, ProductCase
from tuner.ops.tensors import device_fp8
from tuner.quant import fp8, mxfp4
from tuner.quant.draw import Draw
from tuner.quant.sizes import SCALE_BLOCK


class BatchedCase(ProductCase):
    """Its activations survive quantisation unchanged, so that the reference need not round ties as a kernel does."""

    def __init__(self, shape: BatchedShape, draw: Draw, settings: Settings) -> None:
        x = replace(draw, span=0).activations(shape.m * shape.heads, shape.k)
        size = shape.heads * shape.n, shape.k
        w = torch.randn(size, generator=draw.generator(8), device=draw.device) * shape.k**-0.5
        if shape.weights == FP8:
            dtype = device_fp8()
            values, scales = fp8.quantise(x.view(-1, SCALE_BLOCK), dtype, fp8.PER_ROW)
            x = (values.float() * scales.log2().round().exp2()).bfloat16()
            w, w_scale = fp8.quantise(w, dtype, fp8.PER_TENSOR)
            self._weights, w, w_scale = w.float() * w_scale, w.view(torch.uint8), w_scale.view(())
        else:
            x, (w, w_scale) = mxfp4.round_trip(x, "triton").bfloat16(), mxfp4.quantise(w)
            self._weights, w_scale = mxfp4.dequantise(w, w_scale), w_scale.view(shape.heads, shape.n, -1)
        operands = {"x": x.view(shape.m, shape.heads, -1), "w": w.view(shape.heads, shape.n, -1), "w_scale": w_scale}
        super().__init__(operands, replace(shape, n=shape.heads * shape.n), draw, settings)

    def product(self, rule: str | None) -> ExactProduct:
        x = self.operands["x"].float()
        w = self._weights.view(x.shape[1], -1, x.shape[2])
        value, squares = (torch.einsum("mhk,hnk->mhn", a, b).flatten(1) for a, b in ((x, w), (x.square(), w.square())))
        return ExactProduct(value, squares.sqrt())
