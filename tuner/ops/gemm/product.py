"""The reference of a GEMM, and the limits that a result has to keep to."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from tuner.ops.case import Accuracy, Case, mismatch_ratio, relative_error
from tuner.ops.family import Arithmetic
from tuner.ops.gemm.shape import GemmShape
from tuner.ops.gemm.split_k import atomic_adds, err_ratio_fault
from tuner.quant.draw import Draw
from tuner.settings import Settings

# Rounding a right result to bf16 alone gives 0.0017 overall, and at most 0.004 in one element.
_MAX_REL_ERR = 0.01
_MAX_ELEMENT_ERR = 0.03


class Product(NamedTuple):
    value: Tensor
    spread: Tensor  # the size that each element's partial sums reach, and so the scale of its rounding error
    slices: int = 1  # that the kernel adds into its output with atomics


def product_of(x: Tensor, weight_parts: Iterable[Tensor]) -> Product:
    """Of float32 activations, and float32 weights that come some rows at a time."""
    values, squares = [], []
    for weights in weight_parts:
        values.append(x @ weights.T)
        squares.append(x.square() @ weights.square().T)
    return Product(torch.cat(values, 1), torch.cat(squares, 1).sqrt())


class ProductCase(Case[Product]):
    """A case whose reference is one matrix product."""

    def __init__(
        self,
        operands: dict[str, Tensor],
        shape: GemmShape,
        draw: Draw,
        settings: Settings,
        out_dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        super().__init__(operands, (shape.m, shape.n), out_dtype)
        self._is_wide, self._settings = draw.wide, settings
        self._products: dict[str | None, Product] = {}

    @abstractmethod
    def product(self, rule: str | None) -> Product:
        """The exact result under the first entry of an arithmetic."""

    def reference(self, arithmetic: Arithmetic) -> Product:
        rule = arithmetic[0]
        if rule not in self._products:
            self._products[rule] = self.product(rule)
        return self._products[rule]._replace(slices=atomic_adds(arithmetic))

    def compare(self, out: Tensor, reference: Product) -> Accuracy:
        value, spread, slices = reference
        rel_err = relative_error(out, value)
        # aiter's measure has an absolute tolerance, so it needs aiter's kind of data.
        err_ratio = 0.0 if self._is_wide else mismatch_ratio(out, value)
        if rel_err > _MAX_REL_ERR:
            fault = f"relative error {rel_err:.2g}"
        elif stray := int(((out - value).abs() > _MAX_ELEMENT_ERR * (value.abs() + spread)).sum()):
            fault = f"{stray} outputs are far off"
        else:
            fault = err_ratio_fault(err_ratio, rel_err, slices, self._settings)
        return Accuracy(rel_err, err_ratio, fault)
