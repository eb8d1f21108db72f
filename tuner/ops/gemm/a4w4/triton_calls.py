"""Calls aiter's Triton GEMMs with our operands."""

import inspect
from functools import partial
from typing import Any

from torch import Tensor

from tuner.core.machine import Device
from tuner.kernels.quantise import quantise_activations
from tuner.kernels.tensor_cache import TensorCache
from tuner.ops.family import Launcher
from tuner.ops.gemm.aiter_triton_family import Config, Fp4Op, import_function
from tuner.quant import mxfp4

_tiled_weights = TensorCache(lambda b: b.view(len(b) // 16, -1))
_tiled_scales = TensorCache(lambda scales, n, k: scales.view(-1, k)[: n // 32])
_plain_weights = TensorCache(mxfp4.unshuffle_weights, copies=True)
_plain_scales = TensorCache(lambda scales, n, k: mxfp4.unshuffle_scales(scales, n, k).contiguous(), copies=True)


def triton_launcher(op: Fp4Op, config: Config, device: Device) -> Launcher:
    function = import_function(op, device)
    if "use_aot" in inspect.signature(function).parameters:
        function = partial(function, use_aot=False)  # else it loads a compiled kernel, whatever the configuration
    weights, scales = (_tiled_weights, _tiled_scales) if op.preshuffled else (_plain_weights, _plain_scales)

    def quantise(a: Tensor) -> tuple[Tensor, Tensor]:
        shuffled = op.switches_at_32 and len(a) >= 32
        values, a_scales = quantise_activations(a, shuffled=shuffled)
        return values, a_scales.view(-1, a.shape[1]) if shuffled else a_scales

    def run(a: Any, b: Tensor, b_scale: Tensor) -> Any:
        x, *x_scales = (a,) if op.quantises else a
        w_scales = scales(b_scale, len(b), 2 * b.shape[1])
        return function(x, weights(b), *x_scales, w_scales, config=op.fitted(config, len(x)))

    return Launcher(run, (("triton",),), None if op.quantises else quantise)
