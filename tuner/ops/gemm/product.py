"""The reference of a GEMM, and the limits that a result has to keep to."""

from abc import abstractmethod
from collections.abc import Iterable
from math import sqrt
from typing import NamedTuple

import torch
from torch import Tensor

from tuner.core.settings import Settings
from tuner.ops.case import Accuracy, Case, mismatch_ratio, relative_error
from tuner.ops.family import Arithmetic
from tuner.ops.gemm.shape import GemmShape
from tuner.quant.draw import Draw

# Rounding a right result to bf16 alone gives 0.0017 overall, and at most 0.004 in one element.
_MAX_REL_ERR = 0.01
_MAX_ELEMENT_ERR = 0.03
# A native split-K kernel adds its slices of K into the 16-bit output with atomics. Every add rounds, so an output whose
# slices nearly cancel is off by far more than 1% of itself. aiter's errRatio counts just those outputs: a right kernel
# reaches 0.05 with 2 slices and 0.23 with 16.
_ATOMIC = "atomic adds: "
_ONE_ROUNDING = 0.00166  # the relative error of rounding to bf16
_MARGIN = 1.75  # admits kernels that truncate each slice, and the scatter of a small output


class ExactProduct(NamedTuple):
    value: Tensor
    spread: Tensor  # the size that each element's partial sums reach, and so the scale of its rounding error
    slices: int = 1  # that the kernel adds into its output with atomics


def product_of(x: Tensor, weight_parts: Iterable[Tensor]) -> ExactProduct:
    """Multiplies float32 activations by float32 weights that come some rows at a time."""
    values, squares = [], []
    for weights in weight_parts:
        values.append(x @ weights.T)
        squares.append(x.square() @ weights.square().T)
    return ExactProduct(torch.cat(values, 1), torch.cat(squares, 1).sqrt())


class ProductCase(Case[ExactProduct]):
    """This is a case whose reference is one matrix product."""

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
        self._products: dict[str | None, ExactProduct] = {}

    @abstractmethod
    def product(self, rule: str | None) -> ExactProduct:
        """Returns the exact result under the first entry of an arithmetic."""

    def reference(self, arithmetic: Arithmetic) -> ExactProduct:
        rule = arithmetic[0]
        if rule not in self._products:
            self._products[rule] = self.product(rule)
        return self._products[rule]._replace(slices=atomic_adds(arithmetic))

    def compare(self, out: Tensor, reference: ExactProduct) -> Accuracy:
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


def with_atomic_adds(arithmetic: Arithmetic, slices: int) -> Arithmetic:
    """Returns the same arithmetic, for a kernel that adds this many slices into its output."""
    return (*arithmetic, f"{_ATOMIC}{slices}") if slices > 1 else arithmetic


def atomic_adds(arithmetic: Arithmetic) -> int:
    """Says how many slices are added into the output; 1 for a kernel that rounds once."""
    return next((int(rule.removeprefix(_ATOMIC)) for rule in arithmetic if rule and rule.startswith(_ATOMIC)), 1)


def err_ratio_fault(err_ratio: float, rel_err: float, slices: int, settings: Settings) -> str:
    """Returns no fault where errRatio is within its limit, or where the atomic adds explain the whole error.

    A limit that the user gave binds either way.
    """
    if err_ratio <= settings.err_ratio:
        return ""
    fault = f"errRatio {err_ratio:.3f} is above {settings.err_ratio}"
    if slices == 1 or settings.err_ratio_binds:
        return fault
    # The slices round once each, which counts as one rounding of the result. The sum after j of them holds
    # j / slices of the result's variance, and rounds too.
    explained = _MARGIN * _ONE_ROUNDING * sqrt(1 + sum(range(2, slices + 1)) / slices)
    return "" if rel_err <= explained else f"{fault}, and {slices} atomic adds do not explain an error of {rel_err:.2g}"
