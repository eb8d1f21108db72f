"""The inputs and the reference of `bf16`, and the launchers that give those inputs their types."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuner.core.settings import Settings
from tuner.kernels.tensor_cache import TensorCache
from tuner.ops.family import Launcher
from tuner.ops.gemm import matrices
from tuner.ops.gemm.bf16.table import Bf16Shape
from tuner.ops.gemm.matrices import torch_dtype, unshuffled
from tuner.ops.gemm.product import ExactProduct, ProductCase, product_of
from tuner.quant import fp8
from tuner.quant.draw import Draw

_plain_weights = TensorCache(unshuffled, copies=True)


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

    def product(self, rule: str | None) -> ExactProduct:
        shape, operands = self._shape, self.operands
        dtype, w = matrices.torch_dtype(shape.dtype), operands["w"]
        parts = (matrices.unshuffled(w) if shape.shuffled else w).split(matrices.rows_per_part(shape.k))
        value, spread, _ = product_of(
            operands["x"].view(dtype).float() * operands.get("x_scale", 1),
            (part.view(dtype).float() * operands.get("w_scale", 1) for part in parts),
        )
        if shape.bias:
            return ExactProduct(value + operands["bias"], spread + operands["bias"].abs())
        return ExactProduct(value, spread)


def _per_tensor(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    values, scale = fp8.quantise(x, dtype, fp8.PER_TENSOR)
    return values.view(torch.uint8), scale.view(1)


class Bf16Arguments(NamedTuple):
    """These are the arguments of aiter's `tgemm.mm`, in its order."""

    x: Tensor
    w: Tensor
    bias: Tensor | None
    otype: torch.dtype
    x_scale: Tensor | None
    w_scale: Tensor | None


def launcher(shape: Bf16Shape, run: Callable[[Bf16Arguments], Any]) -> Launcher:
    """Gives `run` the operands in their types. Shuffled weights are marked, as aiter tells them by that."""
    dtype, otype = torch_dtype(shape.dtype), torch_dtype(shape.outdtype)

    def typed(x: Tensor, w: Tensor, *rest: Tensor) -> Any:
        x_scale, w_scale = rest[:2] if shape.scaled else (None, None)
        w = w.view(dtype)
        if shape.shuffled:
            w.is_shuffled = True  # type: ignore[attr-defined]
        return run(Bf16Arguments(x.view(dtype), w, rest[-1] if shape.bias else None, otype, x_scale, w_scale))

    return Launcher(typed, ((None,),))


def torch_launcher(shape: Bf16Shape) -> Launcher:
    """Returns what aiter runs for the library type `torch`.

    It has none for shuffled weights, which are put back first.
    """
    plain = launcher(shape, _scaled_product if shape.is_fp8 else _linear)
    if not shape.shuffled:
        return plain
    return Launcher(lambda x, w, *rest: plain(x, _plain_weights(w), *rest), plain.arithmetics)


def _linear(call: Bf16Arguments) -> Tensor:
    return torch.nn.functional.linear(call.x, call.w, call.bias).to(call.otype)


def _scaled_product(call: Bf16Arguments) -> Tensor:
    assert call.x_scale is not None and call.w_scale is not None
    try:
        return torch._scaled_mm(call.x, call.w.T, call.x_scale, call.w_scale, call.bias, out_dtype=call.otype)
    except RuntimeError:  # it takes only some sizes and types, and aiter then does the same
        out = (call.x.float() @ call.w.float().T * call.x_scale * call.w_scale).to(call.otype)
        return out if call.bias is None else out + call.bias
