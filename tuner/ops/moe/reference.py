"""The fused MoE in torch: in float32 as the reference, and in bf16 as a kernel that a graph can capture."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from tuner.ops.family import Arithmetic
from tuner.ops.moe.arithmetics import FUSED
from tuner.ops.moe.operands import MoeTensors
from tuner.ops.moe.shape import MoeCall, MoeShape
from tuner.ops.moe.weights import Matrices, split_gate_up
from tuner.quant import fp8, mxfp4

_FP8_BLOCKS = {"fp8_token": fp8.PER_ROW, "fp8_block": fp8.PER_1X128, "fp8_tensor": fp8.PER_TENSOR}
SKETCH_COLUMNS = 256
_FLOATS_AT_ONCE = (2**22, 2**28)  # of dequantised weights and their inputs: on a CPU, and on a GPU
_FEW_ROUTES = 128  # with more, single ties no longer show in the error
_TIES = 8  # for each route
_NUDGE = 0.02  # how far sums in bf16 can move a large activation
_NUDGED = 3  # the largest activations of each block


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
    """Returns it with zeros in its last `pad` columns."""
    return torch.nn.functional.pad(x[..., :-pad], (0, pad)) if pad else x


def quantised(shape: MoeShape, x: Tensor, rule: str | None) -> Tensor:
    """Returns the float32 values that the activations [rows, k] have after quantisation by one of the
    format's rules.
    """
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
    """Returns for each route its expert's place in the weights, or -1 where no expert here takes it."""
    ids, mask = tensors.topk_ids.long(), tensors.expert_mask
    count = len(tensors.w1 if mask is None else mask)
    is_known = (ids >= 0) & (ids < count)
    if mask is not None:
        places = torch.where(mask != 0, (mask != 0).cumsum(0) - 1, -1)
        ids = places[ids.clamp(0, count - 1)]
    return torch.where(is_known, ids, -1)


class Mixture(NamedTuple):
    value: Tensor  # [token, model_dim]
    parts: Tensor  # [token, choices, first columns]: what each chosen expert added
    # [token, n, model_dim]: how the value changes if an activation that is close to a tie rounds the other way
    ties: Tensor


class _Routes(NamedTuple):
    """These are all the routes to some experts, sorted by expert. A GPU would idle between single experts."""

    experts: Tensor
    counts: list[int]  # of each expert's routes
    places: tuple[Tensor, Tensor]  # the token and the choice of each

    def times(self, x: Tensor, matrices: Matrices) -> Tensor:
        """Returns each route's row of `x`, multiplied by its expert's matrix."""
        pairs = zip(x.split(self.counts), matrices.dequantised(self.experts).mT, strict=True)
        return torch.cat([rows @ matrix for rows, matrix in pairs])


def _routes(shape: MoeShape, ids: Tensor) -> list[_Routes]:
    chosen, order = ids.flatten().sort(stable=True)
    experts, counts = chosen[chosen >= 0].unique_consecutive(return_counts=True)
    most = _FLOATS_AT_ONCE[ids.is_cuda] // (shape.model_dim * (2 * shape.inter_dim + ids.numel() // shape.expert))
    sizes = [part.tolist() for part in counts.cpu().split(max(most, 1))]
    routes = order[chosen >= 0].split(list(map(sum, sizes)))
    parts = zip(experts.split(max(most, 1)), sizes, routes, strict=True)
    return [_Routes(some, size, (flat // ids.shape[1], flat % ids.shape[1])) for some, size, flat in parts if size]


def mixture(shape: MoeShape, tensors: MoeTensors, arithmetic: Arithmetic) -> Mixture:
    """Returns the result for the tensors' own token count. Padding counts as zero."""
    ids, hidden_pad = local_ids(tensors), shape.call.hidden_pad
    every = _routes(shape, ids)
    activated = _first_stage(shape, tensors, ids, every, arithmetic)
    rounded = quantised(shape, activated.flatten(0, 1), arithmetic[1]).view(activated.shape)
    has_ties = arithmetic[1] in mxfp4.RULES and sum(sum(routes.counts) for routes in every) <= _FEW_ROUTES
    flips = _flips(activated, rounded, arithmetic[1]) if has_ties else rounded[:, :, None][:, :, :0]

    w2 = Matrices(shape, tensors.w2, tensors.w2_scale)
    value = rounded.new_zeros(tensors.hidden.shape)
    parts = value.new_zeros((*ids.shape, min(SKETCH_COLUMNS, shape.model_dim)))
    ties = value.new_zeros((*flips.shape[:3], shape.model_dim))
    for routes in every:
        places = routes.places
        weights = value.new_ones((1, 1)) if shape.doweight_stage1 else tensors.topk_weights[places][:, None]
        part = routes.times(rounded[places], w2)
        if tensors.bias2 is not None:
            part += tensors.bias2[ids[places]]
        part = without_padding(part * weights, hidden_pad)
        value.index_add_(0, places[0], part)
        parts[places] = part[:, :SKETCH_COLUMNS]
        if has_ties:
            ties[places] = without_padding(routes.times(flips[places], w2) * weights[..., None], hidden_pad)
    return Mixture(value, parts, ties.flatten(1, 2))


def _first_stage(
    shape: MoeShape, tensors: MoeTensors, ids: Tensor, every: list[_Routes], arithmetic: Arithmetic
) -> Tensor:
    """Returns the activations [token, choices, inter_dim], which are zero for routes that go elsewhere."""
    x = quantised(shape, without_padding(tensors.hidden, shape.call.hidden_pad), arithmetic[0])
    w1 = Matrices(shape, tensors.w1, tensors.w1_scale)
    activated = x.new_zeros((*ids.shape, shape.inter_dim))
    for routes in every:
        places = routes.places
        sums = routes.times(x[places[0]], w1)
        if shape.doweight_stage1:
            sums *= tensors.topk_weights[places][:, None]
        gate, up = split_gate_up(shape, sums)
        if tensors.bias1 is not None:
            gate_bias, up_bias = tensors.bias1[ids[places]].chunk(2, 1)
            gate, up = gate + gate_bias, up + up_bias
        product = activate(shape, gate, up)
        activated[places] = product if FUSED in arithmetic else product.bfloat16().float()
    return activated


def _flips(activated: Tensor, rounded: Tensor, rule: str | None) -> Tensor:
    """Returns [token, choices, _TIES, inter_dim]: the largest changes that nudging one activation makes to its FP4
    block.
    """
    blocks = activated.unflatten(2, (-1, mxfp4.BLOCK))
    largest = torch.nn.functional.one_hot(blocks.abs().topk(_NUDGED).indices, mxfp4.BLOCK).movedim(3, 2)
    nudged = blocks[:, :, None] * (1 + _NUDGE * torch.cat([largest, -largest], 2))
    changes = mxfp4.round_trip(nudged, rule) - rounded.view(blocks.shape)[:, :, None]
    chosen = changes.square().sum(-1).flatten(2).topk(_TIES).indices
    picked = changes.flatten(2, 3).gather(2, chosen[..., None].expand(-1, -1, -1, mxfp4.BLOCK))
    places = torch.nn.functional.one_hot(chosen % blocks.shape[2], blocks.shape[2])
    return (places[..., None] * picked[:, :, :, None]).flatten(3)


def moe_in_torch(shape: MoeShape, tensors: MoeTensors, at_once: int) -> Tensor:
    """Dequantises `at_once` experts at a time."""
    w1, w2 = Matrices(shape, tensors.w1, tensors.w1_scale), Matrices(shape, tensors.w2, tensors.w2_scale)
    ids, weights, rule = local_ids(tensors), tensors.topk_weights[..., None], shape.format.rules[0]
    is_local, firsts = (ids >= 0)[..., None], range(0, shape.expert, at_once)

    x = quantised(shape, without_padding(tensors.hidden, shape.call.hidden_pad), rule).bfloat16()
    tokens = torch.arange(len(x), device=x.device)[:, None]
    sums = x.new_zeros((*ids.shape, 2 * shape.inter_dim))
    for first in firsts:
        products = x @ w1.dequantised(slice(first, first + at_once)).bfloat16().mT
        place = (ids - first).clamp(0, len(products) - 1)
        sums = torch.where((place == ids - first)[..., None], products[place, tokens], sums)
    gate, up = split_gate_up(shape, sums * weights if shape.doweight_stage1 else sums.float())
    if tensors.bias1 is not None:
        gate_bias, up_bias = tensors.bias1[ids].chunk(2, -1)
        gate, up = gate + gate_bias, up + up_bias
    activated = torch.where(is_local, activate(shape, gate, up), 0).bfloat16()
    activated = quantised(shape, activated.flatten(0, 1), rule).view(activated.shape)

    weights = torch.where(is_local, 1.0 if shape.doweight_stage1 else weights, 0.0)
    out = torch.zeros_like(x, dtype=torch.float32)
    for first in firsts:
        matrices = w2.dequantised(slice(first, first + at_once)).bfloat16()
        # [tokens, choices, experts]: how much of each route goes to each of these experts
        shares = weights * (ids[..., None] == torch.arange(first, first + len(matrices), device=x.device))
        out += ((shares.mT @ activated).transpose(0, 1).bfloat16() @ matrices.mT).sum(0, dtype=torch.float32)
        if tensors.bias2 is not None:
            out += shares.sum(1) @ tensors.bias2[first : first + at_once]
    return without_padding(out, shape.call.hidden_pad).bfloat16()
