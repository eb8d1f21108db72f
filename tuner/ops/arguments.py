"""Checks on the tensors that a caller passes. Each raises a ValueError that says what does not fit."""

import torch
from torch import Tensor

from tuner.quant.sizes import shuffled_scale_shape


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
