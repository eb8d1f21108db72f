"""A call's operands: its weights as bytes, and its shape or a ValueError that says what does not fit."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from tuner.quant.mxfp4 import shuffled_scale_shape
from tuner.shapes import GemmShape, MoeShape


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


def gemm_shape(a: Tensor, b: Tensor, b_scale: Tensor) -> GemmShape:
    _require_activations("a", a, b, b_scale)
    if b.dim() != 2 or 2 * b.shape[1] != a.shape[1]:
        raise ValueError(f"for a of {list(a.shape)}, b_shuffled must be [N, {a.shape[1] // 2}], not {list(b.shape)}")
    shape = GemmShape(len(a), len(b), a.shape[1])
    if fault := shape.fault():
        raise ValueError(fault)
    _require_scales("b", b_scale, shape.n, shape.k)
    return shape


def moe_shape(
    hidden: Tensor,
    w1: Tensor,
    w2: Tensor,
    w1_scale: Tensor,
    w2_scale: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    hidden_pad: int,
    intermediate_pad: int,
) -> MoeShape:
    _require_activations("hidden_states", hidden, w1, w2, w1_scale, w2_scale, topk_weight, topk_ids)
    tokens, model_dim = hidden.shape
    if w2.dim() != 3 or w2.shape[1] != model_dim or w1.shape != (len(w2), 4 * w2.shape[2], model_dim // 2):
        raise ValueError(
            f"w1 must be [E, 2 * inter_dim, {model_dim // 2}] and w2 [E, {model_dim}, inter_dim / 2], "
            f"not {list(w1.shape)} and {list(w2.shape)}"
        )
    if topk_ids.dim() != 2 or len(topk_ids) != tokens or topk_weight.shape != topk_ids.shape:
        raise ValueError(f"topk_weight and topk_ids must both be [{tokens}, topk]")
    shape = MoeShape(tokens, model_dim, 2 * w2.shape[2], len(w2), topk_ids.shape[1])
    if fault := shape.fault():
        raise ValueError(fault)
    if not (0 <= hidden_pad < model_dim and 0 <= intermediate_pad < shape.inter_dim):
        raise ValueError("hidden_pad and intermediate_pad must be smaller than the sizes that they pad")
    _require_scales("w1", w1_scale, shape.expert * 2 * shape.inter_dim, model_dim)
    _require_scales("w2", w2_scale, shape.expert * model_dim, shape.inter_dim)
    return shape


def _require_activations(name: str, x: Tensor, *others: Tensor) -> None:
    if x.dim() != 2 or x.dtype != torch.bfloat16:
        raise ValueError(f"{name} must be a bf16 matrix, not {x.dtype} {list(x.shape)}")
    if any(other.device != x.device for other in others):
        raise ValueError(f"every tensor must be on {x.device}, as {name} is")


def _require_scales(name: str, scales: Tensor, rows: int, k: int) -> None:
    padded_rows, columns = shuffled_scale_shape(rows, k)
    if scales.numel() < -(-rows // 32) * 32 * columns:
        raise ValueError(
            f"the scales of {name} must be shuffled and padded to [{padded_rows}, {columns}], not {list(scales.shape)}"
        )
