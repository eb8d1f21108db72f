"""A set of inputs, and the judgement of what a kernel made of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import torch
from torch import Tensor

from tuner.ops.family import Arithmetic

Reference = TypeVar("Reference")
_LARGEST_ERROR = 1e30  # the squares of a wrong output can overflow


@dataclass(frozen=True)
class Accuracy:
    rel_err: float | None
    err_ratio: float = 0.0
    fault: str = ""  # empty for a pass


class Case(ABC, Generic[Reference]):
    """These are the tensors that `Operation.operands` lists, by name and in that order, with their references."""

    def __init__(
        self,
        operands: dict[str, Tensor],
        out_shape: tuple[int, int],
        out_dtype: torch.dtype = torch.bfloat16,
        reroute: Callable[[], Sequence[dict[str, Tensor]]] = tuple,
    ) -> None:
        self.operands, self._reroute = operands, reroute
        self._out_shape, self._out_dtype = out_shape, out_dtype
        self._references: dict[Arithmetic, Reference] = {}

    @property
    def args(self) -> tuple[Tensor, ...]:
        """Returns the operands as a launcher takes them."""
        return tuple(self.operands.values())

    @cached_property
    def further_routings(self) -> Sequence[dict[str, Tensor]]:
        """Returns other values, by name, of the operands on which its time depends. They are timed and not checked."""
        return self._reroute()

    @abstractmethod
    def reference(self, arithmetic: Arithmetic) -> Reference: ...

    @abstractmethod
    def compare(self, out: Tensor, reference: Reference) -> Accuracy: ...

    def expected(self, arithmetic: Arithmetic) -> Reference:
        """Returns the reference, which is worked out once."""
        if arithmetic not in self._references:
            self._references[arithmetic] = self.reference(arithmetic)
        return self._references[arithmetic]

    def judge(self, out: object, arithmetics: Sequence[Arithmetic]) -> Accuracy:
        """Passes an output that is right in any of the arithmetics."""
        if not isinstance(out, Tensor) or out.shape != self._out_shape or out.dtype != self._out_dtype:
            kind = "bf16" if self._out_dtype == torch.bfloat16 else self._out_dtype
            return Accuracy(None, fault=f"the output is not {kind} {list(self._out_shape)}")
        if not out.sum(dtype=torch.float32).isfinite() and (bad := int((~out.isfinite()).sum())):
            return Accuracy(None, fault=f"{bad} of {out.numel()} outputs are NaN, infinite or unwritten")
        misses = []
        for arithmetic in sorted(arithmetics, key=lambda arithmetic: arithmetic not in self._references):
            accuracy = self.compare(out.float(), self.expected(arithmetic))
            if not accuracy.fault:
                return accuracy
            misses.append(accuracy)
        return min(misses, key=lambda accuracy: accuracy.rel_err or 0)


def relative_error(out: Tensor, expected: Tensor) -> float:
    error, size = (matrix.norm(dim=-1).double().norm() for matrix in (out - expected, expected))
    return min(float(error / size.clamp(min=1e-300)), _LARGEST_ERROR)


def mismatch_ratio(out: Tensor, expected: Tensor) -> float:
    """Returns aiter's errRatio."""
    return float((~torch.isclose(out, expected.bfloat16().float(), rtol=0.01, atol=0.01)).float().mean())
