"""A tiny shape of each format. Between them they have every activation and every option of a call."""

from tuner.ops.moe.call import MoeCall
from tuner.ops.moe.shape import MoeShape

_GPT_OSS = MoeCall(bias=True, swiglu_limit=7.0, intermediate_pad=64)


def _example(q_dtype_a: str, q_dtype_w: str, q_type: str = "per_1x32", **cells: str) -> MoeShape:
    sizes = dict(zip(MoeShape.SIZES, ("4", "256", "256", "3", "2"), strict=True))
    return MoeShape.from_cells({**sizes, "q_dtype_a": q_dtype_a, "q_dtype_w": q_dtype_w, "q_type": q_type, **cells})


EXAMPLES = (
    _example("fp4", "fp4"),
    _example("bf16", "fp4", act_type="Swiglu").with_call(_GPT_OSS.cells()),
    _example("fp8", "fp4", act_type="Situv2"),
    _example("fp8", "fp8"),
    _example("fp8", "fp8", "per_1x128").with_call(MoeCall(global_experts=6, choices=2).cells()),
    _example("fp8", "fp8", "per_Token", doweight_stage1="1"),
    _example("fp8_fnuz", "fp8_fnuz", "per_Tensor"),
    _example("bf16", "int4"),
    _example("bf16", "bf16", "No", act_type="Gelu"),
)
