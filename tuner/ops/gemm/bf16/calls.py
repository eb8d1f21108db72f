"""Turns the operands of `bf16` into what its kernels take, and multiplies them with torch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuner.kernels.tensor_cache import TensorCache
from tuner.ops.family import Launcher
from tuner.ops.gemm.bf16.table import Bf16Shape
from tuner.ops.gemm.matrices import torch_dtype, unshuffled

_plain_weights = TensorCache(unshuffled, copies=True)


class Call(NamedTuple):
    """The arguments of aiter's `tgemm.mm`, in its order."""

    x: Tensor
    w: Tensor
    bias: Tensor | None
    otype: torch.dtype
    x_scale: Tensor | None
    w_scale: Tensor | None


def launcher(shape: Bf16Shape, run: Callable[[Call], Any]) -> Launcher:
    """Gives `run` the operands in their types. Shuffled weights are marked, as aiter tells them by that."""
    dtype, otype = torch_dtype(shape.dtype), torch_dtype(shape.outdtype)

    def typed(x: Tensor, w: Tensor, *rest: Tensor) -> Any:
        x_scale, w_scale = rest[:2] if shape.scaled else (None, None)
        w = w.view(dtype)
        if shape.shuffled:
            w.is_shuffled = True  # type: ignore[attr-defined]
        return run(Call(x.view(dtype), w, rest[-1] if shape.bias else None, otype, x_scale, w_scale))

    return Launcher(typed, ((None,),))


def torch_launcher(shape: Bf16Shape) -> Launcher:
    """What aiter runs for the library type `torch`. It has none for shuffled weights, which are put back first."""
    plain = launcher(shape, _scaled_product if shape.is_fp8 else _linear)
    if not shape.shuffled:
        return plain
    return Launcher(lambda x, w, *rest: plain(x, _plain_weights(w), *rest), plain.arithmetics)


def _linear(call: Call) -> Tensor:
    return torch.nn.functional.linear(call.x, call.w, call.bias).to(call.otype)


def _scaled_product(call: Call) -> Tensor:
    assert call.x_scale is not None and call.w_scale is not None
    try:
        return torch._scaled_mm(call.x, call.w.T, call.x_scale, call.w_scale, call.bias, out_dtype=call.otype)
    except RuntimeError:  # it takes only some sizes and types, and aiter then does the same
        out = (call.x.float() @ call.w.float().T * call.x_scale * call.w_scale).to(call.otype)
        return out if call.bias is None else out + call.bias
