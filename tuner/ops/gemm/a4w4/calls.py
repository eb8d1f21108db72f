"""Calls into aiter's a4w4 GEMM kernels, made as its public `gemm_a4w4` makes them."""

from collections.abc import Callable

import aiter
import torch
from torch import Tensor

from tuner.core.shape import Shape
from tuner.kernels.quantise import quantise_activations
from tuner.ops.family import Launcher
from tuner.ops.gemm.product import with_atomic_adds
from tuner.ops.tensors import as_scales, as_weights

Quantised = tuple[Tensor, Tensor]


def quantise(a: Tensor) -> Quantised:
    values, scales = quantise_activations(a)
    return values.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)


def _operands(a: Quantised, b: Tensor, b_scale: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return a[0], as_weights(b), a[1], as_scales(b_scale)


def _output(a: Quantised, b: Tensor) -> Tensor:
    return torch.empty((-(-len(a[0]) // 32) * 32, len(b)), dtype=torch.bfloat16, device=b.device)


def asm_gemm(a: Quantised, b: Tensor, b_scale: Tensor, name: str, log2_splits: int) -> Tensor:
    """An empty name leaves the choice to aiter's heuristic."""
    out = _output(a, b)
    aiter.gemm_a4w4_asm(*_operands(a, b, b_scale), out, name, bpreshuffle=True, log2_k_split=log2_splits)
    return out[: len(a[0])]


def ck_gemm(a: Quantised, b: Tensor, b_scale: Tensor, kernel_id: int, log2_splits: int) -> Tensor:
    """Goes through aiter's tuning module, the only one that is built with every CK kernel."""
    out = _output(a, b)
    aiter.gemm_a4w4_blockscale_tune(*_operands(a, b, b_scale), out, kernel_id, log2_splits)
    return out[: len(a[0])]


def public_gemm(a: Quantised, b: Tensor, b_scale: Tensor) -> Tensor:
    """Runs whatever aiter's active table chooses."""
    out: Tensor = aiter.gemm_a4w4(*_operands(a, b, b_scale), dtype=torch.bfloat16, bpreshuffle=True)
    return out


def launcher(run: Callable[..., Tensor], log2_splits: int) -> Launcher:
    return Launcher(run, (with_atomic_adds(("triton",), 2**log2_splits),), quantise)


def public(shape: Shape) -> Launcher:
    return launcher(public_gemm, 4)  # its table may choose any split
