"""Checks on the tensors that a caller passes. Each raises a ValueError that says what does not fit."""

import torch
from torch import Tensor

from tuner.quant.sizes import shuffled_scale_shape


def require_activations(name: str, x: Tensor, *others: Tensor) -> None:
    if x.dim() != 2 or x.dtype != torch.bfloat16:
        raise ValueError(f"{name} must be a bf16 matrix, not {x.dtype} {list(x.shape)}")
    if any(other.device != x.device for other in others):
        raise ValueError(f"every tensor must be on {x.device}, as {name} is")


def require_scales(name: str, scales: Tensor, rows: int, k: int) -> None:
    padded_rows, columns = shuffled_scale_shape(rows, k)
    if scales.numel() < -(-rows // 32) * 32 * columns:
        raise ValueError(
            f"the scales of {name} must be shuffled and padded to [{padded_rows}, {columns}], not {list(scales.shape)}"
        )
