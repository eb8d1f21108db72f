"""The steps of a MoE beside its two products, as aiter defines them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from tuner.ops.moe.call import MoeCall
from tuner.ops.moe.operands import MoeTensors
from tuner.ops.moe.shape import MoeShape
from tuner.quant import fp8, mxfp4

_FP8_BLOCKS = {"fp8_token": fp8.PER_ROW, "fp8_block": fp8.PER_1X128, "fp8_tensor": fp8.PER_TENSOR}


def _situv2(gate: Tensor, up: Tensor, call: MoeCall) -> Tensor:
    return call.beta * (gate / call.beta).tanh() * gate.sigmoid() * call.linear_beta * (up / call.linear_beta).tanh()


_ACTIVATIONS: dict[str, Callable[[Tensor, Tensor, MoeCall], Tensor]] = {
    "Silu": lambda gate, up, _: silu(gate) * up,
    "Gelu": lambda gate, up, _: gelu(gate) * up,
    "Swiglu": lambda gate, up, _: gate * (1.702 * gate).sigmoid() * (up + 1),
    "Situv2": _situv2,
}


def activate(shape: MoeShape, gate: Tensor, up: Tensor) -> Tensor:
    if limit := shape.clamp:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return without_padding(_ACTIVATIONS[shape.activation](gate, up, shape.call), shape.call.intermediate_pad)


def without_padding(x: Tensor, pad: int) -> Tensor:
    """With zeros in its last `pad` columns."""
    return torch.nn.functional.pad(x[..., :-pad], (0, pad)) if pad else x


def quantised(shape: MoeShape, x: Tensor, rule: str | None) -> Tensor:
    """The float32 values that the activations [rows, k] have after quantisation by one of the format's rules."""
    if rule is None or rule in mxfp4.RULES:
        return mxfp4.round_trip(x, rule)
    dtype = getattr(torch, shape.q_dtype_a.removeprefix("torch."))
    if rule in _FP8_BLOCKS:
        return fp8.round_trip(x, dtype, _FP8_BLOCKS[rule])
    blocks, most = x.float().reshape(len(x), -1, 32), fp8.MAXIMUM[dtype]
    scales = blocks.new_ones(())  # fp8_cast, of the releases before MXFP8 activations had scales
    if rule == "mxfp8":
        scales = (blocks.abs().amax(-1, keepdim=True) / most).clamp(min=2.0**-126).log2().ceil().exp2()
    return ((blocks / scales).clamp(-most, most).to(dtype).float() * scales).flatten(-2)


def local_ids(tensors: MoeTensors) -> Tensor:
    """For each route its expert's place in the weights, or -1 where no expert here takes it."""
    ids, mask = tensors.topk_ids.long(), tensors.expert_mask
    count = len(tensors.w1 if mask is None else mask)
    is_known = (ids >= 0) & (ids < count)
    if mask is not None:
        places = torch.where(mask != 0, (mask != 0).cumsum(0) - 1, -1)
        ids = places[ids.clamp(0, count - 1)]
    return torch.where(is_known, ids, -1)
