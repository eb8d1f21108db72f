"""From a shape that was asked for, and how the model is served, to the keys that aiter looks up and their calls."""

import os
from dataclasses import replace

from tuner.aiter.tree import AiterTree
from tuner.core.layers import CallOptions, Experts, Quant
from tuner.ops.moe.formats import BF16, FP4, FP8, INT4, INTERLEAVE, MXFP4, PER_32
from tuner.ops.moe.shape import OPTIONS, PLAIN, MoeCall, MoeShape, pad_tokens
from tuner.support.errors import InputError

SWIGLU_BOUND = "GPTOSS_SWIGLU_MXFP4_BF16_BOUND"  # aiter reads this one at import
_BF16_BOUND = 256  # tokens below which a current aiter leaves activations in bf16, where it chooses by the count
_FP8_SCALES = {
    Quant.FP8: "QuantType.per_1x128",
    Quant.FP8_CHANNEL: "QuantType.per_Token",
    Quant.FP8_TENSOR: "QuantType.per_Tensor",
    Quant.MXFP8: PER_32,
}
_NEVER = str(2**31)


def layer_shape(layer: Experts) -> MoeShape:
    """Returns the call for one token, with the model's own topk."""
    beta, linear_beta = layer.betas or (PLAIN.beta, PLAIN.linear_beta)
    call = MoeCall(
        gate_mode=INTERLEAVE if layer.is_interleaved else PLAIN.gate_mode,
        bias=layer.bias,
        swiglu_limit=layer.limit,
        beta=beta,
        linear_beta=linear_beta,
        hidden_pad=layer.model_pad,
        intermediate_pad=layer.inter_pad,
        shared_experts=layer.shared,
        spare_slot=layer.spare_slot,
    )
    fp8 = f"torch.{layer.fp8}"
    formats = {
        Quant.BF16: (BF16, BF16, "QuantType.No"),
        Quant.INT4: (BF16, INT4, PER_32),
        Quant.MXFP4: (FP4, FP4, PER_32),
        Quant.MXFP4_WEIGHTS: (FP4, FP4, PER_32),  # until `settled` knows the token count
        Quant.MXFP4_FP8: (fp8, FP4, PER_32),
        **{quant: (fp8, fp8, scales) for quant, scales in _FP8_SCALES.items()},
    }
    sizes = (layer.model_dim, layer.inter_dim, layer.count, layer.topk)
    types = (f"ActivationType.{layer.activation}", BF16, *formats[layer.quant])
    return MoeShape(1, *sizes, *types, int(layer.is_gated), int(layer.weighs_input), call)


def settled(shape: MoeShape, options: CallOptions, is_model: bool, tree: AiterTree | None) -> list[MoeShape]:
    """Returns the keys, each with its call. A log or a list gives the key itself, and a model gives the call."""
    if shape.q_type == "QuantType.per_128x128":
        shape = replace(shape, q_type="QuantType.per_1x128")  # as aiter looks it up
    if shape.unsupported():
        return [shape]
    shape = _with_mask(replace(shape, call=_given(shape.call, options)), options, is_model, tree)
    if shape.format.storage is not MXFP4:
        return [replace(shape, call=replace(shape.call, gate_mode=PLAIN.gate_mode))]
    if shape.activation == "Swiglu" and tree and "gate_mode" not in tree.capabilities.moe.options:
        shape = replace(shape, call=replace(shape.call, gate_mode=INTERLEAVE))  # the only layout that it knows
    if not is_model:
        return [_as_looked_up(shape)]
    if shape.q_dtype_a != FP4:  # a model with FP8 activations: aiter goes by the layout and its switches alone
        shape = replace(shape, call=replace(shape.call, gate_mode=shape.gate_mode))
    # The real token count chooses the format, so the calls that pad to one count can have two keys.
    fewest = shape.token // 2 + 1 if pad_tokens(shape.token, tree) == shape.token else shape.token
    formats = (activation_format(shape.with_batch(tokens), tree) for tokens in (fewest, shape.token))
    return [replace(shape, q_dtype_a=each) for each in dict.fromkeys(formats)]


def _as_looked_up(key: MoeShape) -> MoeShape:
    """Interleaved weights never lead aiter to FP4 activations, but with Situv2."""
    if key.q_dtype_a == FP4 and key.activation != "Situv2":
        return replace(key, call=replace(key.call, gate_mode=PLAIN.gate_mode))
    return key


def _given(call: MoeCall, options: CallOptions) -> MoeCall:
    given = dict(options.call)
    if unknown := given.keys() - OPTIONS:
        raise InputError(f"a MoE call has no option {min(unknown)[:40]}; it has {', '.join(OPTIONS)}")
    try:
        return call.updated(given)
    except ValueError as error:
        raise InputError(str(error)) from None


def _with_mask(shape: MoeShape, options: CallOptions, is_model: bool, tree: AiterTree | None) -> MoeShape:
    call = shape.call
    if options.ep == 1 and not call.global_experts:
        return replace(shape, call=replace(call, shared_experts=0, choices=0, spare_slot=False))
    is_known = is_model or call.choices or "shared_experts" in dict(options.call)
    shared = call.shared_experts if is_known else int(shape.expert % 2 == 1 and min(shape.expert, shape.topk) > 1)
    if is_model:
        choices = shape.topk + int(call.spare_slot)
        shape = replace(shape, topk=masked_topk(choices, tree))
    else:
        choices = shape.topk + int(_lowers_topk(tree))
    everywhere = call.global_experts or (shape.expert - shared) * options.ep + shared
    return replace(shape, call=replace(call, global_experts=everywhere, shared_experts=shared, choices=choices))


def masked_topk(choices: int, tree: AiterTree | None) -> int:
    """Returns the key's topk for a masked call with this many columns of ids."""
    return choices - int(_lowers_topk(tree))


def _lowers_topk(tree: AiterTree | None) -> bool:
    return bool(tree and tree.capabilities.moe.lowers_masked_topk)


def activation_format(shape: MoeShape, tree: AiterTree | None) -> str:
    """Returns the `q_dtype_a` that aiter on a gfx950 chooses for MXFP4 weights, under this process's variables."""

    def switch(name: str, default: int) -> int:
        value = os.environ.get(name, "").strip()
        return int(value) if value.isdecimal() and (not tree or name in tree.capabilities.moe.switches) else default

    if shape.activation == "Situv2":
        return FP8 if switch("AITER_SITUV2_A8W4", 0) == 1 else FP4 if switch("AITER_SITUV2_A4W4", 0) == 1 else BF16
    is_interleaved = shape.call.gate_mode == INTERLEAVE
    if shape.activation != "Swiglu" and not is_interleaved:
        return FP4
    bound = (tree and tree.capabilities.moe.bf16_bound) or _BF16_BOUND
    if shape.token < switch("AITER_BF16_FP8_MOE_BOUND" if is_interleaved else SWIGLU_BOUND, bound):
        return BF16
    return FP8 if is_interleaved else FP4


def call_remarks(shape: MoeShape, options: CallOptions, is_model: bool) -> list[str]:
    """Says where the call may not be the server's. Raises InputError for an option that no call has."""
    call, given, remarks = _given(shape.call, options), dict(options.call), []
    is_masked = options.ep > 1 or bool(call.global_experts)
    if is_model and is_masked:
        remarks.append(
            "under an expert mask, the key's topk depends on the aiter release (see --aiter) and is one more where "
            "the server adds a spare slot (--call spare_slot=1); the server's log has the key that counts"
        )
    if not is_model and not is_masked and looks_parallel(shape):
        remarks.append(
            f"{shape.expert} experts with topk = {shape.topk} look like one rank's share under expert parallelism; "
            "if so, tune with --ep, or the load is overstated and the winner may raise under the mask"
        )
    if not is_model and "gate_mode" in given and not shape.unsupported():
        layout = _as_looked_up(replace(shape, call=call)).gate_mode
        if layout != call.gate_mode:
            kind = f"{shape.activation} experts in {shape.format.label}"
            remarks.append(f"aiter looks up {kind} only with gate mode {layout}, so they are tuned with that")
    if not is_model and shape.activation == "Swiglu" and "bias" not in given:
        remarks.append(
            "no key says whether a Swiglu call has biases, and some kernels drop them; unless its config.json is "
            "among the sources, gpt-oss needs --bias, and under vLLM --gate-mode interleave"
        )
    return remarks


def looks_parallel(shape: MoeShape) -> bool:
    """Models have even counts, or both odd with a shared expert, and many experts for each one that is chosen."""
    is_lowered = shape.topk >= 3 and shape.expert % 2 != shape.topk % 2
    return is_lowered or (shape.topk >= 6 and shape.expert <= 5 * shape.topk)


def selecting_variables(shape: MoeShape) -> dict[str, str]:
    """Returns those under which aiter takes the shape's `q_dtype_a` at every token count."""
    if shape.q_dtype_w != FP4:
        return {}
    is_bf16, is_fp4 = shape.q_dtype_a == BF16, shape.q_dtype_a == FP4
    if shape.activation == "Situv2":
        return {"AITER_SITUV2_A8W4": str(int(not is_bf16 and not is_fp4)), "AITER_SITUV2_A4W4": str(int(is_fp4))}
    bound = _NEVER if is_bf16 else "0"  # the token count from which it quantises
    if shape.gate_mode == INTERLEAVE:
        return {"AITER_BF16_FP8_MOE_BOUND": bound}
    return {SWIGLU_BOUND: bound} if shape.activation == "Swiglu" else {}


def needed_variables(shape: MoeShape, gfx: str, tree: AiterTree | None) -> dict[str, str]:
    """Returns the same, or none where aiter takes that format by itself for some call that the row serves."""
    variables = selecting_variables(shape)
    if not variables or (gfx != "gfx950" and shape.q_dtype_a == BF16):
        return {}
    laid_out = shape.with_call({**shape.call_cells(), "gate_mode": shape.gate_mode})
    served = (laid_out.with_batch(tokens) for tokens in (shape.token // 2 + 1, shape.token))
    if any(activation_format(call, tree) == shape.q_dtype_a for call in served):
        return {}
    return {name: value for name, value in variables.items() if value != "0" or shape.activation != "Situv2"}


def is_selectable(shape: MoeShape, gfx: str, tree: AiterTree) -> bool:
    """Tells whether any call and variables make this aiter take the shape's `q_dtype_a`."""
    needs_layout = shape.q_dtype_w == FP4 and shape.gate_mode == INTERLEAVE and shape.activation != "Swiglu"
    needs = [*needed_variables(shape, gfx, tree), *(["gate_mode"] if needs_layout else [])]
    return set(needs) <= tree.capabilities.moe.switches | tree.capabilities.moe.options
