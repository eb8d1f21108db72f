from typing import NamedTuple

import torch
from torch import Tensor

from tuner.ops.case import Accuracy, Case, mismatch_ratio, relative_error
from tuner.ops.family import Arithmetic
from tuner.ops.gemm.a4w4.table import A4w4Shape
from tuner.ops.gemm.split_k import atomic_adds, err_ratio_fault
from tuner.quant import mxfp4
from tuner.quant.draw import Draw, rows_per_chunk
from tuner.settings import Settings

# Rounding a right result to bf16 alone gives 0.0017 overall, and at most 0.004 in one element.
_MAX_REL_ERR = 0.01
_MAX_ELEMENT_ERR = 0.03


class Product(NamedTuple):
    value: Tensor
    spread: Tensor  # the size that each element's partial sums reach, and so the scale of its rounding error
    slices: int = 1  # that the kernel adds into its output with atomics


class A4w4Case(Case[Product]):
    def __init__(self, shape: A4w4Shape, draw: Draw, settings: Settings) -> None:
        b, b_scale = draw.weights(8, shape.n, shape.k, 1.0)
        super().__init__({"a": draw.activations(shape.m, shape.k), "b": b, "b_scale": b_scale}, (shape.m, shape.n))
        self._is_wide, self._settings = draw.wide, settings
        self._products: dict[str | None, Product] = {}

    def reference(self, arithmetic: Arithmetic) -> Product:
        rule = arithmetic[0]
        if rule not in self._products:
            self._products[rule] = self._product(rule)
        return self._products[rule]._replace(slices=atomic_adds(arithmetic))

    def _product(self, rule: str | None) -> Product:
        a, b, b_scale = self.args
        a = mxfp4.round_trip(a, rule)
        step = rows_per_chunk(a.shape[1])
        scales = mxfp4.unshuffle_scales(b_scale, len(b), a.shape[1])
        values, squares = [], []
        for part, part_scales in zip(b.split(step), scales.split(step), strict=True):
            weights = mxfp4.dequantise(mxfp4.unshuffle_weights(part), part_scales)
            values.append(a @ weights.T)
            squares.append(a.square() @ weights.square().T)
        return Product(torch.cat(values, 1), torch.cat(squares, 1).sqrt())

    def compare(self, out: Tensor, reference: Product) -> Accuracy:
        value, spread, slices = reference
        rel_err, err_ratio = relative_error(out, value), mismatch_ratio(out, value)
        fault = ""
        if rel_err > _MAX_REL_ERR:
            fault = f"relative error {rel_err:.2g}"
        elif stray := int(((out - value).abs() > _MAX_ELEMENT_ERR * (value.abs() + spread)).sum()):
            fault = f"{stray} outputs are far off"
        elif not self._is_wide:  # aiter's measure has an absolute tolerance, so it needs aiter's kind of data
            fault = err_ratio_fault(err_ratio, rel_err, slices, self._settings)
        return Accuracy(rel_err, err_ratio, fault)
