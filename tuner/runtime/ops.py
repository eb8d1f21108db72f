"""The two ops, with their arguments checked once for each kind of call."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tuner.ops.gemm.a4w4.arguments import gemm_shape
from tuner.ops.moe.arguments import moe_shape
from tuner.runtime.choices import choices, choose, router, variable
from tuner.runtime.weights import known_weights, prepare_weights

_plain_kinds: set[tuple[object, object]] = set()  # spellings of SiLU and per_1x32 that calls have used


def gemm(a: Tensor, b_shuffled: Tensor, b_scale_shuffled: Tensor) -> Tensor:
    """bf16 [M, K], quantised to MXFP4, times packed [N, K/2] weights, to a new bf16 [M, N].

    The weights and their scales are shuffled as aiter shuffles them, and are uint8 or FP4 and E8M0.
    """
    if is_compiling():
        out: Tensor = _gemm_op(a, _traced_bytes(b_shuffled), _traced_bytes(b_scale_shuffled))
        return out
    weights = known_weights.get(id(b_shuffled))
    if weights is None or weights.pointers != (b_shuffled.data_ptr(), b_scale_shuffled.data_ptr()):
        weights = prepare_weights(b_shuffled, b_scale_shuffled)
    b, b_scale = weights.views
    key = (a.shape, a.dtype, a.get_device(), weights.layout, variable(b"AITER_CONFIG_GEMM_A4W4"))
    served = choices.get(key)
    if served is None:
        shape = gemm_shape(a, b, b_scale)
        if not shape.m:
            return a.new_empty((0, shape.n))
        served = choose(key, shape, a.device)
    return served(a.contiguous(), b, b_scale)


def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    expert_mask: Tensor | None = None,
    activation: Any = None,
    quant_type: Any = None,
    doweight_stage1: bool = False,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    *,
    hidden_pad: int = 0,
    intermediate_pad: int = 0,
    **options: Any,
) -> Tensor:
    """aiter's `fused_moe` on shuffled MXFP4 weights. `activation` defaults to SiLU and `quant_type` to per_1x32.

    A call with another type, or with an option such as `expert_mask` or `bias1`, goes to aiter as it is.
    """
    compiling = is_compiling()
    is_usual = not (compiling or options or doweight_stage1) and expert_mask is None
    if not (is_usual and (activation, quant_type) in _plain_kinds) or w1_scale is None or w2_scale is None:
        named = {"expert_mask": expert_mask, "activation": activation, "quant_type": quant_type, **options}
        given = {name: value for name, value in named.items() if value is not None}
        given["doweight_stage1"] = doweight_stage1
        beyond_us = [name for name, value in given.items() if not _is_plain(name, value)]
        if beyond_us or w1_scale is None or w2_scale is None:
            given |= {"w1_scale": w1_scale, "w2_scale": w2_scale}
            given |= {"hidden_pad": hidden_pad, "intermediate_pad": intermediate_pad}
            return _through_aiter(beyond_us, hidden_states, w1, w2, topk_weight, topk_ids, **given)
        if compiling:
            weights = map(_traced_bytes, (w1, w2, w1_scale, w2_scale))
            out: Tensor = _moe_op(hidden_states, *weights, topk_weight, topk_ids, hidden_pad, intermediate_pad)
            return out
        _plain_kinds.add((activation, quant_type))
    return _moe(hidden_states, w1, w2, w1_scale, w2_scale, topk_weight, topk_ids, hidden_pad, intermediate_pad)


def _is_plain(name: str, value: Any) -> bool:
    plain = {"activation": "silu", "quant_type": "per_1x32", "dtype": "bfloat16", "gate_mode": "separated"}
    if name in plain:
        return str(getattr(value, "name", value)).rpartition(".")[2].lower() == plain[name]
    return name in ("doweight_stage1", "splitk", "moe_sorting_dispatch_policy") and not value


def _through_aiter(beyond_us: list[str], hidden_states: Tensor, *args: Tensor, **options: Any) -> Tensor:
    if not is_compiling() and not router(hidden_states.device).has_aiter:
        cause = f"{', '.join(beyond_us)} as given" if beyond_us else "a call without w1_scale and w2_scale"
        raise ValueError(f"{cause} needs aiter on a gfx950; our own MoE does SiLU on MXFP4 weights, with no options")
    from tuner.ops.moe import calls

    return calls.fused_moe(hidden_states, *args, **options)


def _moe(
    hidden: Tensor,
    w1: Tensor,
    w2: Tensor,
    w1_scale: Tensor,
    w2_scale: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    hidden_pad: int,
    intermediate_pad: int,
) -> Tensor:
    weights = known_weights.get(id(w1))
    pointers = (w1.data_ptr(), w2.data_ptr(), w1_scale.data_ptr(), w2_scale.data_ptr())
    if weights is None or weights.pointers != pointers:
        weights = prepare_weights(w1, w2, w1_scale, w2_scale)
    w1, w2, w1_scale, w2_scale = weights.views
    sizes = (hidden.shape, topk_weight.shape, topk_ids.shape, hidden_pad, intermediate_pad)
    key = (sizes, hidden.dtype, hidden.get_device(), weights.layout, variable(b"AITER_CONFIG_FMOE"))
    served = choices.get(key)
    if served is None:
        shape = moe_shape(hidden, w1, w2, w1_scale, w2_scale, topk_weight, topk_ids, hidden_pad, intermediate_pad)
        if not shape.token:
            return torch.empty_like(hidden)
        served = choose(key, shape, hidden.device)
    hidden, topk_weight, topk_ids = hidden.contiguous(), topk_weight.contiguous(), topk_ids.contiguous()
    return served(hidden, w1, w2, w1_scale, w2_scale, topk_weight, topk_ids, hidden_pad, intermediate_pad)


def _traced_bytes(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.uint8 else tensor.view(torch.uint8)


# To torch.compile each op is one opaque node, so the choice is made when the compiled program runs.
_gemm_op = torch.library.custom_op("aiter_tuner::gemm", gemm, mutates_args=())
_gemm_op.register_fake(lambda a, b, b_scale: a.new_empty((a.shape[0], b.shape[0])))
_moe_op = torch.library.custom_op("aiter_tuner::fused_moe", _moe, mutates_args=())
_moe_op.register_fake(lambda hidden, *rest: hidden.new_empty(hidden.shape))
