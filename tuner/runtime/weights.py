"""A call's weights as bytes, prepared once for each layer."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor


class Weights(NamedTuple):
    pointers: tuple[int, ...]  # they cannot be reused while `views` holds the memory
    views: tuple[Tensor, ...]  # as uint8
    layout: str  # devices and sizes, as text because text keeps its hash


known_weights: dict[int, Weights] = {}  # by the id of the first tensor, for as long as it lives


def prepare_weights(*tensors: Tensor) -> Weights:
    if any(tensor.element_size() != 1 for tensor in tensors):
        raise ValueError(f"weights and scales must be packed MXFP4 bytes, not {[t.dtype for t in tensors]}")
    # Detached, since a view of the tensor itself would keep it alive for ever.
    views = tuple(tensor.detach().view(torch.uint8).contiguous() for tensor in tensors)
    weights = Weights(tuple(map(Tensor.data_ptr, views)), views, str([(v.device, v.shape) for v in views]))
    if (identity := id(tensors[0])) not in known_weights:
        weakref.finalize(tensors[0], known_weights.pop, identity, None)
    known_weights[identity] = weights
    return weights
