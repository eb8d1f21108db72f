"""Our tensors, typed and marked as aiter's ops want them."""

from functools import cache

import torch
from torch import Tensor

from tuner.kernels.tensor_cache import TensorCache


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
as_scales = TensorCache(lambda scales: scales.view(torch.float8_e8m0fnu))
