"""Our uint8 MXFP4 tensors, typed and marked as aiter's ops want them."""

import torch
from torch import Tensor

from tuner.kernels.tensor_cache import TensorCache


def _shuffled_fp4(weights: Tensor) -> Tensor:
    view = weights.view(torch.float4_e2m1fn_x2)
    view.is_shuffled = True  # type: ignore[attr-defined]  # without it, aiter dispatches as for plain weights
    return view


as_weights = TensorCache(_shuffled_fp4)
as_scales = TensorCache(lambda scales: scales.view(torch.float8_e8m0fnu))
