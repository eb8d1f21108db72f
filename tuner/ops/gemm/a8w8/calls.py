"""Turns the operands of the 8-bit GEMMs into what their kernels take, and multiplies them with torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuner.kernels.tensor_cache import TensorCache
from tuner.ops.family import Launcher, Unsupported
from tuner.ops.gemm.a8w8.case import dequantised_activations, dequantised_weights
from tuner.ops.gemm.a8w8.tables import EightBitShape
from tuner.ops.gemm.matrices import torch_dtype, unshuffled

_plain_weights = TensorCache(unshuffled, copies=True)
float_scales = TensorCache(Tensor.float, copies=True)


def launcher(dtype_name: str, run: Callable[[Tensor, Tensor, Tensor, Tensor], Any]) -> Launcher:
    """Gives `run` x, w, x_scale and w_scale with the matrices in this type, and has its result judged in it."""
    dtype = torch_dtype(dtype_name)
    return Launcher(
        lambda x, w, x_scale, w_scale: run(x.view(dtype), w.view(dtype), x_scale, w_scale), ((dtype_name,),)
    )


def torch_launcher(shape: EightBitShape, dtype_name: str, method: str) -> Launcher:
    if method == "dequantise":
        return launcher(dtype_name, partial(_dequantised_product, shape))
    plain = launcher(dtype_name, _scaled_product)
    if not shape.IS_SHUFFLED:
        return plain
    return Launcher(lambda x, w, *scales: plain(x, _plain_weights(w), *scales), plain.arithmetics)


def _dequantised_product(shape: EightBitShape, x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    x = dequantised_activations(shape, x, x_scale)
    return torch.cat([(x @ part.T).bfloat16() for part in dequantised_weights(shape, w, w_scale)], 1)


def _scaled_product(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    try:
        return torch._scaled_mm(x, w.T, x_scale, w_scale.view(1, -1), out_dtype=torch.bfloat16)
    except RuntimeError as error:  # which devices, types and sizes it takes differs between torch's releases
        raise Unsupported(str(error)) from error
