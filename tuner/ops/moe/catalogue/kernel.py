"""What every part of the catalogue speaks of: the types of a MoE, and a kernel."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tuner.ops.moe.shape import MoeShape

FP8_OF = {"gfx950": "torch.float8_e4m3fn", "gfx942": "torch.float8_e4m3fnuz"}
_FORMATS = {"torch.bfloat16": "bf16", "torch.float4_e2m1fn_x2": "fp4", "torch.int4": "int4", "torch.int8": "int8"}
REFUSALS = (NotImplementedError, ValueError, AssertionError)  # how aiter says that a kernel does not apply
WHOLE = 0  # the stage of a kernel that does both


class MoeTypes(NamedTuple):
    """This is the part of a key that decides which kernels there are, in the words of aiter's kernel names."""

    gfx: str
    activation: str  # silu, gelu, swiglu or situv2
    a: str  # the format of the activations: bf16, fp8, fp4 or int8
    w: str  # of the weights: those, or int4
    quant: str  # No, per_Tensor, per_Token, per_1x32 or per_1x128
    weighs_first: bool  # doweight_stage1

    @classmethod
    def of(cls, gfx: str, shape: MoeShape) -> "MoeTypes | None":
        """Returns none for another GPU, another output than bf16, experts without a gate, and formats unknown there."""
        if gfx not in FP8_OF or shape.dtype != "torch.bfloat16" or not shape.use_g1u1:
            return None
        formats = {**_FORMATS, FP8_OF[gfx]: "fp8"}
        if shape.q_dtype_a not in formats or shape.q_dtype_w not in formats:
            return None
        activation, quant = (name.rpartition(".")[2] for name in (shape.act_type, shape.q_type))
        a, w = formats[shape.q_dtype_a], formats[shape.q_dtype_w]
        return cls(gfx, activation.lower(), a, w, quant, bool(shape.doweight_stage1))

    @property
    def is_mx(self) -> bool:
        return self.quant == "per_1x32"


@dataclass(frozen=True)
class MoeKernel:
    name: str
    stage: int  # 1, 2 or WHOLE
    kind: str  # ck, cktile, asm, flydsl, flydsl_layout, mxmoe, opus or opus_layout
    block_m: int  # the only block_m that it may run with
    model_multiple: int = 1
    inter_multiple: int = 1
    requantises: bool = False  # a first stage whose output is quantised already
    splits: bool = False  # a first stage that splits K over workgroups
    xbf16: int = 0  # a whole kernel that quantises its own input
    flat: int = 0  # a whole kernel that takes the routing unsorted
    # Raises where aiter's own test refuses the kernel for a shape.
    require: Callable[[MoeShape], None] | None = field(default=None, compare=False)

    def divides(self, shape: MoeShape) -> bool:
        return shape.model_dim % self.model_multiple == 0 and shape.inter_dim % self.inter_multiple == 0

    def objection(self, shape: MoeShape) -> str | None:
        """Says why aiter raises on it, or drops its row, for this shape."""
        try:
            if self.require:
                self.require(shape)
        except REFUSALS as error:
            return str(error)
        return None

    @property
    def is_flydsl(self) -> bool:
        return self.name.startswith("flydsl_")
