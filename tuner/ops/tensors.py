"""Checks the tensors that a caller passes, and types and marks ours as aiter's ops want them."""

from functools import cache

import torch
from torch import Tensor

from tuner.kernels.device import detect_device
from tuner.kernels.tensor_cache import TensorCache
from tuner.quant.sizes import fp8_of, shuffled_scale_shape

as_scales = TensorCache(lambda scales: scales.view(torch.float8_e8m0fnu))


@cache
def device_fp8() -> torch.dtype:
    dtype: torch.dtype = getattr(torch, fp8_of(detect_device().gfx))
    return dtype


@cache
def shuffled_as(dtype_name: str) -> TensorCache:
    """Gives views of weights in this type, such as "torch.int4" for packed bytes."""
    dtype = getattr(torch, dtype_name.removeprefix("torch."))

    def marked(weights: Tensor) -> Tensor:
        view = weights.view(dtype)
        view.is_shuffled = True  # type: ignore[attr-defined]  # without it, aiter dispatches as for plain weights
        return view

    return TensorCache(marked)


as_weights = shuffled_as("torch.float4_e2m1fn_x2")


def require_activations(name: str, x: Tensor, *others: Tensor) -> None:
    if x.dim() != 2 or x.dtype != torch.bfloat16:
        raise ValueError(f"{name} must be a bf16 matrix, not {x.dtype} {list(x.shape)}")
    if any(other.device != x.device for other in others):
        raise ValueError(f"every tensor must be on {x.device}, as {name} is")


def require_scales(name: str, scales: Tensor, rows: int, k: int, experts: int = 0) -> None:
    """Passes the shapes in which aiter and its servers hold the shuffled scales of [rows, k].

    A MoE's may lack the rows of padding, and may have the experts as a dimension of their own.
    """
    padded, columns = shuffled_scale_shape(rows, k)
    shapes: list[tuple[int, ...]] = [(padded, columns), (padded * columns,)]
    shapes += [(strips, 32 * columns) for strips in (padded // 32, -(-rows // 32))]  # as aiter's Triton GEMMs take them
    if experts:
        shapes += [(rows, columns), (experts, rows // experts, columns), (experts, rows // experts * columns)]
    if scales.shape not in shapes:
        raise ValueError(
            f"the scales of {name} must be shuffled and padded to [{padded}, {columns}], not {list(scales.shape)}"
        )
