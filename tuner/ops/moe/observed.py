"""The MoE's shapes from calls that were seen: in a running engine, or in a profiler trace."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tuner.aiter.tree import AiterTree
from tuner.ops.moe.formats import BF16, FP4, FP8, FP8_FNUZ
from tuner.ops.moe.serving import masked_topk
from tuner.ops.moe.shape import MoeShape
from tuner.ops.operation import TracedOp

_MOST_SHARED = 4
# aiter's enums, by number.
_ACTIVATIONS = ("Silu", "Gelu", "Swiglu", "Situv2")
_QUANT_TYPES = ("No", "per_Tensor", "per_Token", "per_1x32", "per_1x128", "per_1x128")


def from_lookup(args: Mapping[str, Any], call: Mapping[str, Any], tree: AiterTree | None) -> MoeShape:
    """Returns the shape of a call of `get_2stage_cfgs`, with the tokens that `fused_moe` had before it padded them."""
    tokens, choices = call["topk_ids"]["size"] if call else (args["token"], args["topk"])
    key = {**args, "act_type": args["activation"], "token": tokens}
    options = {name: call[name] for name in ("gate_mode", "swiglu_limit", "beta", "linear_beta") if call.get(name)}
    options |= {name: args.get(name, 0) for name in ("hidden_pad", "intermediate_pad")}
    options |= {"bias": bool(call.get("bias1") or call.get("bias2"))}
    if mask := call.get("expert_mask"):
        options |= _masked(args["expert"], mask["size"][0], choices)
    if args.get("is_ep"):
        key["topk"] = masked_topk(args["topk"], tree)
    shape = MoeShape.from_cells({column: str(key[column]) for column in MoeShape.COLUMNS})
    return shape.with_call({name: str(value).removeprefix("GateMode.") for name, value in options.items()})


def _masked(local: int, mask: int, choices: int) -> dict[str, object]:
    """The ranks share the routed experts evenly, each holds all the shared ones, and the mask may end in a spare."""
    for shared in range(min(_MOST_SHARED, local - 1) + 1):
        for spare in (0, 1):
            if (mask - shared - spare) % (local - shared) == 0:
                counts = {"global_experts": mask - spare, "shared_experts": shared, "choices": choices}
                return {**counts, "spare_slot": bool(spare and shared)}
    return {"global_experts": mask, "choices": choices}


def from_trace(op: TracedOp) -> MoeShape | None:
    """Returns the shape of `fused_moe_`, or of a CK stage where a trace shows only those."""
    if op.name == "aiter::fused_moe_":
        tokens, topk = op.sizes[4]
        activation, quant_type, weighs_input = _ACTIVATIONS[int(op.scalars[6])], int(op.scalars[7]), op.scalars[8]
    elif op.name in ("aiter::ck_moe_stage1", "aiter::ck_moe_stage2") and op.dtypes[1] == BF16:
        tokens, topk = op.sizes[6 if op.name.endswith("1") else 0][:2]
        activation, quant_type, weighs_input = "Silu", 0, "False"
    else:
        return None
    (experts, gate_and_up, packed_dim), (_, model_dim, packed_inter) = op.sizes[1:3]
    inter_dim, weights = packed_inter * (model_dim // packed_dim), op.dtypes[1]
    types = (activation, BF16, weights if weights in (FP4, FP8, FP8_FNUZ) else BF16, weights, _QUANT_TYPES[quant_type])
    values = (tokens, model_dim, inter_dim, experts, topk, *types, gate_and_up != inter_dim, weighs_input)
    shape = MoeShape.from_cells(dict(zip(MoeShape.COLUMNS, map(str, values), strict=True)))
    if op.name != "aiter::fused_moe_":
        return shape
    options = {"hidden_pad": op.scalars[17], "intermediate_pad": op.scalars[18], "bias": bool(op.sizes[19])}
    if op.sizes[5]:
        options |= _masked(experts, op.sizes[5][0], topk)
        shape = replace(shape, topk=topk - bool(options.get("spare_slot")))  # a call's topk is without it
    return shape.with_call({name: str(value) for name, value in options.items()})
