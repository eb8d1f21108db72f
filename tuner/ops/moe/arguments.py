"""The shape of a call to `tuner.runtime`, or a ValueError that says what does not fit."""

from torch import Tensor

from tuner.ops.arguments import require_activations, require_scales
from tuner.ops.moe.shape import MoeShape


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
    require_activations("hidden_states", hidden, w1, w2, w1_scale, w2_scale, topk_weight, topk_ids)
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
    require_scales("w1", w1_scale, shape.expert * 2 * shape.inter_dim, model_dim)
    require_scales("w2", w2_scale, shape.expert * model_dim, shape.inter_dim)
    return shape
