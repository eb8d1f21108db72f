"""The inputs and the reference of the operation `bf16`."""

import torch
from torch import Tensor

from tuner.ops.gemm import matrices
from tuner.ops.gemm.bf16.table import Bf16Shape
from tuner.ops.gemm.product import Product, ProductCase, product_of
from tuner.quant import fp8
from tuner.quant.draw import Draw
from tuner.settings import Settings


class Bf16Case(ProductCase):
    def __init__(self, shape: Bf16Shape, draw: Draw, settings: Settings) -> None:
        self._shape, dtype = shape, matrices.torch_dtype(shape.dtype)
        x = matrices.activations(draw, shape.m, shape.k, shifts_k=not shape.is_fp8)
        parts = matrices.weight_parts(draw, shape.n, shape.k, shifts_k=not shape.is_fp8)
        scales = {}
        if shape.is_fp8:
            x, scales["x_scale"] = _per_tensor(x, dtype)
            w, scales["w_scale"] = _per_tensor(torch.cat(list(parts)), dtype)
        else:
            x, w = x.to(dtype), torch.cat([part.to(dtype) for part in parts])
        operands = {"x": x, "w": matrices.shuffled(w) if shape.shuffled else w, **scales}
        if shape.bias:
            operands["bias"] = matrices.bias(draw, shape.n).to(matrices.torch_dtype(shape.bias_dtype))
        super().__init__(operands, shape, draw, settings, matrices.torch_dtype(shape.outdtype))

    def product(self, rule: str | None) -> Product:
        shape, operands = self._shape, self.operands
        dtype, w = matrices.torch_dtype(shape.dtype), operands["w"]
        parts = (matrices.unshuffled(w) if shape.shuffled else w).split(matrices.rows_per_part(shape.k))
        value, spread, _ = product_of(
            operands["x"].view(dtype).float() * operands.get("x_scale", 1),
            (part.view(dtype).float() * operands.get("w_scale", 1) for part in parts),
        )
        if shape.bias:
            return Product(value + operands["bias"], spread + operands["bias"].abs())
        return Product(value, spread)


def _per_tensor(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    values, scale = fp8.quantise(x, dtype, fp8.PER_TENSOR)
    return values.view(torch.uint8), scale.view(1)
