"""The two ops, with their arguments checked once for each kind of call."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tuner.aiter.tree import AiterTree
from tuner.ops.gemm.a4w4.case import gemm_shape
from tuner.ops.moe.case import MoeOptions, moe_shape
from tuner.ops.moe.operands import MoeTensors
from tuner.runtime.choices import choices, choose, left_to_aiter, router, variable

_plain_kinds: set[tuple[object, object]] = set()  # spellings of SiLU and per_1x32 that calls have used
_IS_AITER_INSTALLED = AiterTree.installed() is not None
_OUR_WORDS = {
    "activation": ("silu", "swiglu"),
    "quant_type": ("per_1x32",),
    "dtype": ("bfloat16",),
    "gate_mode": ("separated", "interleave"),
}


def gemm(a: Tensor, b_shuffled: Tensor, b_scale_shuffled: Tensor) -> Tensor:
    """Quantises bf16 [M, K] to MXFP4, multiplies it by packed [N, K/2] weights, and returns a new bf16 [M, N].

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
    """Does aiter's `fused_moe` on shuffled MXFP4 weights. `activation` defaults to SiLU and `quant_type` to per_1x32.

    It also takes Swiglu, `bias1` and `bias2`, `swiglu_limit`, `gate_mode` and `expert_mask`. A call with another type
    or option goes to aiter as it is.
    """
    compiling = is_compiling()
    is_usual = not (compiling or options or doweight_stage1) and expert_mask is None
    if is_usual and (activation, quant_type) in _plain_kinds and w1_scale is not None and w2_scale is not None:
        return _moe(hidden_states, w1, w2, w1_scale, w2_scale, topk_weight, topk_ids, hidden_pad, intermediate_pad)

    named = {"expert_mask": expert_mask, "activation": activation, "quant_type": quant_type, **options}
    given = {name: value for name, value in named.items() if value is not None}
    given["doweight_stage1"] = doweight_stage1
    beyond_us = [name for name, value in given.items() if not _is_ours(name, value)]
    if not beyond_us and w1_scale is not None and w2_scale is not None:
        extras = (given.get("bias1"), given.get("bias2"), expert_mask)
        chosen = MoeOptions(
            hidden_pad,
            intermediate_pad,
            _word(given.get("activation", "silu")).capitalize(),
            _word(given.get("gate_mode", "")) == "interleave",
            float(given.get("swiglu_limit", 0)),
        )
        is_plain = _is_plain(extras, chosen)
        weights, routing = (w1, w2, w1_scale, w2_scale), (topk_weight, topk_ids)
        if compiling and (is_plain or not _IS_AITER_INSTALLED):
            out: Tensor = _moe_op(hidden_states, *map(_traced_bytes, weights), *routing, *extras, *chosen)
            return out
        if is_plain:
            _plain_kinds.add((activation, quant_type))
            return _moe(hidden_states, *weights, *routing, hidden_pad, intermediate_pad)
        if not compiling:
            served, args = _choose_moe(MoeTensors(hidden_states, *weights, *routing, *extras), chosen)
            if served:
                return served(*args)
    given |= {"w1_scale": w1_scale, "w2_scale": w2_scale}
    given |= {"hidden_pad": hidden_pad, "intermediate_pad": intermediate_pad}
    return _through_aiter(beyond_us, hidden_states, w1, w2, topk_weight, topk_ids, **given)


def _word(value: Any) -> str:
    """Returns the last part of a name such as ActivationType.Silu, in lower case."""
    return str(getattr(value, "name", value)).rpartition(".")[2].lower()


def _is_ours(name: str, value: Any) -> bool:
    if name in _OUR_WORDS:
        return _word(value) in _OUR_WORDS[name]
    if name in ("doweight_stage1", "splitk", "moe_sorting_dispatch_policy"):
        return not value
    return name in ("bias1", "bias2", "expert_mask", "swiglu_limit")


def _is_plain(extras: tuple[Tensor | None, ...], options: MoeOptions) -> bool:
    has_options = options.activation != "Silu" or options.is_interleaved or options.swiglu_limit
    return not has_options and all(tensor is None for tensor in extras)


def _through_aiter(beyond_us: list[str], hidden_states: Tensor, *args: Tensor, **options: Any) -> Tensor:
    if not is_compiling() and not router(hidden_states.device).has_aiter:
        cause = f"{', '.join(beyond_us)} as given" if beyond_us else "a call without w1_scale and w2_scale"
        raise ValueError(f"{cause} needs aiter on an AMD GPU; our own MoE does SiLU and Swiglu on MXFP4 weights")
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
    """Makes a call without options. It is the commonest, so it looks at no more than it must."""
    weights = known_weights.get(id(w1))
    pointers = (w1.data_ptr(), w2.data_ptr(), w1_scale.data_ptr(), w2_scale.data_ptr())
    if weights is None or weights.pointers != pointers:
        weights = prepare_weights(w1, w2, w1_scale, w2_scale)
    w1, w2, w1_scale, w2_scale = weights.views
    sizes = (hidden.shape, topk_weight.shape, topk_ids.shape, hidden_pad, intermediate_pad)
    key = (sizes, hidden.dtype, topk_ids.dtype, hidden.get_device(), weights.layout, variable(b"AITER_CONFIG_FMOE"))
    served = choices.get(key)
    if served is None:
        tensors = MoeTensors(hidden, w1, w2, w1_scale, w2_scale, topk_weight, topk_ids, None, None, None)
        shape = moe_shape(tensors, MoeOptions(hidden_pad, intermediate_pad), None)
        if not shape.token:
            return torch.empty_like(hidden)
        served = choose(key, shape, hidden.device)
    return served(hidden.contiguous(), w1, w2, w1_scale, w2_scale, topk_weight.contiguous(), topk_ids.contiguous())


def _choose_moe(tensors: MoeTensors, options: MoeOptions) -> tuple[Callable[..., Tensor] | None, list[Tensor]]:
    """Returns what serves a call with options, and its arguments.

    None leaves the call to aiter as it was made. Where aiter runs, that holds unless our kernels were found faster.
    """
    given = [tensor for tensor in tensors if tensor is not None]
    kinds = [None if tensor is None else (tensor.shape, tensor.dtype, tensor.get_device()) for tensor in tensors]
    key, device = (*kinds, options, variable(b"AITER_CONFIG_FMOE")), tensors.hidden.device
    served = choices.get(key)
    if key in left_to_aiter or (not served and router(device).has_aiter and not _has_runtime_kernel(tensors, options)):
        left_to_aiter.add(key)
        return None, given
    weights = known_weights.get(id(tensors.w1))
    if weights is None or weights.pointers != tuple(map(Tensor.data_ptr, given[1:5])):
        weights = prepare_weights(*given[1:5])
    if served is None:
        shape = moe_shape(tensors, options, router(device).machine.aiter)
        served = choose(key, shape, device) if shape.token else lambda hidden, *rest: torch.empty_like(hidden)
    return served, [given[0].contiguous(), *weights.views, *(tensor.contiguous() for tensor in given[5:])]


def _has_runtime_kernel(tensors: MoeTensors, options: MoeOptions) -> bool:
    routes = router(tensors.hidden.device)
    try:
        shape = moe_shape(tensors, options, routes.machine.aiter)
    except ValueError:  # aiter has types that we lack, and its own checks
        return False
    is_mxfp4 = tensors.w1.dtype in (torch.uint8, torch.float4_e2m1fn_x2)
    return is_mxfp4 and bool(shape.token) and routes.tuned(shape)[0] is not None


def _compiled_moe(
    hidden: Tensor,
    w1: Tensor,
    w2: Tensor,
    w1_scale: Tensor,
    w2_scale: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    bias1: Tensor | None,
    bias2: Tensor | None,
    expert_mask: Tensor | None,
    hidden_pad: int,
    intermediate_pad: int,
    activation: str,
    is_interleaved: bool,
    swiglu_limit: float,
) -> Tensor:
    tensors = MoeTensors(hidden, w1, w2, w1_scale, w2_scale, topk_weight, topk_ids, bias1, bias2, expert_mask)
    options = MoeOptions(hidden_pad, intermediate_pad, activation, is_interleaved, swiglu_limit)
    if _is_plain(tensors[7:], options):
        return _moe(hidden, w1, w2, w1_scale, w2_scale, topk_weight, topk_ids, hidden_pad, intermediate_pad)
    served, args = _choose_moe(tensors, options)
    assert served
    return served(*args)


def _traced_bytes(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.uint8 else tensor.view(torch.uint8)


# To torch.compile each op is one opaque node, so the choice is made when the compiled program runs.
_gemm_op = torch.library.custom_op("aiter_tuner::gemm", gemm, mutates_args=())
_gemm_op.register_fake(lambda a, b, b_scale: a.new_empty((a.shape[0], b.shape[0])))
_moe_op = torch.library.custom_op("aiter_tuner::fused_moe", _compiled_moe, mutates_args=())
_moe_op.register_fake(lambda hidden, *rest: hidden.new_empty(hidden.shape))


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
