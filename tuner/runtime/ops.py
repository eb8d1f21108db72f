"""The two ops, with their arguments checked once for each kind of call."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tuner.kernels.derived import as_bytes
from tuner.runtime.operands import gemm_shape, moe_shape
from tuner.runtime.served import choices, choose, router, variable

_UINT8 = torch.uint8


def gemm(a: Tensor, b_shuffled: Tensor, b_scale_shuffled: Tensor) -> Tensor:
    """bf16 [M, K], quantised to MXFP4, times packed [N, K/2] weights, to a new bf16 [M, N].

    The weights and their scales are shuffled as aiter shuffles them, and are uint8 or FP4 and E8M0.
    """
    if is_compiling():
        out: Tensor = _gemm_op(a, _traced_bytes(b_shuffled), _traced_bytes(b_scale_shuffled))
        return out
    b = b_shuffled if b_shuffled.dtype is _UINT8 else as_bytes(b_shuffled)
    b_scale = b_scale_shuffled if b_scale_shuffled.dtype is _UINT8 else as_bytes(b_scale_shuffled)
    key = (a.shape, a.dtype, a.get_device(), b.shape, b_scale.numel(), variable(b"AITER_CONFIG_GEMM_A4W4"))
    served = choices.get(key)
    if served is None:
        shape = gemm_shape(a, b_shuffled, b_scale_shuffled)
        if not shape.m:
            return a.new_empty((0, shape.n))
        served = choose(key, shape, a.device)
    return served(a.contiguous(), b.contiguous(), b_scale.contiguous())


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
    beyond_us: list[str] = []
    given: dict[str, Any] = {}
    if options or doweight_stage1 or not (expert_mask is activation is quant_type is None):
        named = {"expert_mask": expert_mask, "activation": activation, "quant_type": quant_type, **options}
        given = {name: value for name, value in named.items() if value is not None} | {
            "doweight_stage1": doweight_stage1
        }
        beyond_us = [name for name, value in given.items() if not _is_plain(name, value)]
    if beyond_us or w1_scale is None or w2_scale is None:
        given |= {
            "w1_scale": w1_scale,
            "w2_scale": w2_scale,
            "hidden_pad": hidden_pad,
            "intermediate_pad": intermediate_pad,
        }
        return _through_aiter(beyond_us, hidden_states, w1, w2, topk_weight, topk_ids, **given)
    weights = (w1, w2, w1_scale, w2_scale)
    if is_compiling():
        out: Tensor = _moe_op(
            hidden_states, *map(_traced_bytes, weights), topk_weight, topk_ids, hidden_pad, intermediate_pad
        )
        return out
    return _moe(hidden_states, *weights, topk_weight, topk_ids, hidden_pad, intermediate_pad)


def _is_plain(name: str, value: Any) -> bool:
    plain = {"activation": "silu", "quant_type": "per_1x32", "dtype": "bfloat16", "gate_mode": "separated"}
    if name in plain:
        return str(getattr(value, "name", value)).rpartition(".")[2].lower() == plain[name]
    return name in ("doweight_stage1", "splitk", "moe_sorting_dispatch_policy") and not value


def _through_aiter(beyond_us: list[str], hidden_states: Tensor, *args: Tensor, **options: Any) -> Tensor:
    if not is_compiling() and not router(hidden_states.device).has_aiter:
        cause = f"{', '.join(beyond_us)} as given" if beyond_us else "a call without w1_scale and w2_scale"
        raise ValueError(
            f"{cause} needs aiter on a gfx950; our own MoE does SiLU on MXFP4 weights, with no options"
        )
    from tuner.aiter import moe_ops

    return moe_ops.fused_moe(hidden_states, *args, **options)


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
    weights = [(t if t.dtype is _UINT8 else as_bytes(t)).contiguous() for t in (w1, w2, w1_scale, w2_scale)]
    sizes = (
        hidden.shape,
        w1.shape,
        w2.shape,
        w1_scale.numel(),
        w2_scale.numel(),
        topk_weight.shape,
        topk_ids.shape,
    )
    key = (
        sizes,
        hidden.dtype,
        hidden.get_device(),
        hidden_pad,
        intermediate_pad,
        variable(b"AITER_CONFIG_FMOE"),
    )
    served = choices.get(key)
    if served is None:
        shape = moe_shape(
            hidden, w1, w2, w1_scale, w2_scale, topk_weight, topk_ids, hidden_pad, intermediate_pad
        )
        if not shape.token:
            return torch.empty_like(hidden)
        served = choose(key, shape, hidden.device)
    return served(
        hidden.contiguous(),
        *weights,
        topk_weight.contiguous(),
        topk_ids.contiguous(),
        hidden_pad,
        intermediate_pad,
    )


def _traced_bytes(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is _UINT8 else tensor.view(_UINT8)


# To torch.compile each op is one opaque node, so the choice is made when the compiled program runs.
_gemm_op = torch.library.custom_op("aiter_tuner::gemm", gemm, mutates_args=())
_gemm_op.register_fake(lambda a, b, b_scale: a.new_empty((a.shape[0], b.shape[0])))
_moe_op = torch.library.custom_op("aiter_tuner::fused_moe", _moe, mutates_args=())
_moe_op.register_fake(lambda hidden, *rest: hidden.new_empty(hidden.shape))
