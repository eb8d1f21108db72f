"""The variables by which aiter chooses the format of the activations for MXFP4 weights."""

from tuner.aiter.tree import AiterTree
from tuner.ops.moe.formats import BF16, FP4, INTERLEAVE
from tuner.ops.moe.serving import SWIGLU_BOUND, activation_format
from tuner.ops.moe.shape import MoeShape

_NEVER = str(2**31)


def selecting_variables(shape: MoeShape) -> dict[str, str]:
    """Those under which aiter takes the shape's `q_dtype_a` at every token count."""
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
    """The same, or none where aiter takes that format by itself for some call that the row serves."""
    variables = selecting_variables(shape)
    if not variables or (gfx != "gfx950" and shape.q_dtype_a == BF16):
        return {}
    laid_out = shape.with_call({**shape.call_cells(), "gate_mode": shape.gate_mode})
    served = (laid_out.with_batch(tokens) for tokens in (shape.token // 2 + 1, shape.token))
    if any(activation_format(call, tree) == shape.q_dtype_a for call in served):
        return {}
    return {name: value for name, value in variables.items() if value != "0" or shape.activation != "Situv2"}


def is_selectable(shape: MoeShape, gfx: str, tree: AiterTree) -> bool:
    """Whether any call and variables make this aiter take the shape's `q_dtype_a`."""
    needs_layout = shape.q_dtype_w == FP4 and shape.gate_mode == INTERLEAVE and shape.activation != "Swiglu"
    needs = [*needed_variables(shape, gfx, tree), *(["gate_mode"] if needs_layout else [])]
    return set(needs) <= tree.capabilities.moe.switches | tree.capabilities.moe.options
