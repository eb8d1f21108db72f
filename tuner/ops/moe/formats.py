"""The number formats of aiter's MoE, as records. Any of them goes with any activation. This needs no torch."""

from collections.abc import Callable
from dataclasses import dataclass

from tuner.quant.sizes import MXFP4_BYTES, shuffled_scale_shape

FP4, INT4, BF16 = "torch.float4_e2m1fn_x2", "torch.int4", "torch.bfloat16"
FP8, FP8_FNUZ = "torch.float8_e4m3fn", "torch.float8_e4m3fnuz"  # gfx950's, and gfx942's
PER_32 = "QuantType.per_1x32"
ACTIVATIONS = ("Silu", "Gelu", "Swiglu", "Situv2")
SEPARATED, INTERLEAVE = "separated", "interleave"

Size = tuple[int, ...]


@dataclass(frozen=True)
class Storage:
    """Says how the experts' matrices are held.

    The values are [experts, rows, k], shuffled in tiles of 16 by 16 bytes.
    """

    name: str
    label: str
    multiple: int  # of which model_dim and inter_dim have to be
    bytes_each: float  # scales included
    per_byte: int = 1  # 2 where the values are packed, and so held as uint8
    scale_dtype: str = ""  # E8M0 is held as uint8
    scale_size: Callable[[int, int, int], Size] | None = None  # from experts, rows and k


def _e8m0_size(experts: int, rows: int, k: int) -> Size:
    return shuffled_scale_shape(experts * rows, k)


MXFP4 = Storage("mxfp4", "MXFP4", 64, MXFP4_BYTES, 2, "uint8", _e8m0_size)
MXFP8 = Storage("mxfp8", "MXFP8", 64, 33 / 32, 1, "uint8", _e8m0_size)
_INT4 = Storage("int4", "int4", 64, 9 / 16, 2, "bfloat16", lambda experts, rows, k: (experts * rows * k // 32,))
_BLOCKS = Storage(
    "blocks", "block FP8", 128, 1, 1, "float32", lambda experts, rows, k: (experts, rows // 128, k // 128)
)
_ROWS = Storage("rows", "FP8", 32, 1, 1, "float32", lambda experts, rows, k: (experts, rows, 1))
_WHOLE = Storage("whole", "FP8", 32, 1, 1, "float32", lambda experts, rows, k: (experts, 1))
_UNSCALED = Storage("unscaled", "bf16", 32, 2)


@dataclass(frozen=True)
class MoeFormat:
    """These are the cells `q_dtype_a`, `q_dtype_w` and `q_type` of a key, and what follows from them."""

    label: str
    q_dtype_a: str
    q_dtype_w: str
    q_type: str
    storage: Storage
    rules: tuple[str | None, ...]  # by which aiter's releases quantise activations, the usual one first
    max_rel_err: float
    gate_modes: tuple[str, ...] = (SEPARATED,)  # the layouts of w1 that it can have, the usual one first

    @property
    def activation_bits(self) -> int:
        return {FP4: 4, BF16: 16}.get(self.q_dtype_a, 8)


# Requantising turns rounding differences in stage 1 into whole steps of the format, so coarser formats get more room.
_FP4_ERR, _FP8_ERR, _BF16_ERR = 0.08, 0.06, 0.02
_EITHER = (SEPARATED, INTERLEAVE)
_MXFP8_RULES = ("mxfp8", "fp8_cast")

A4W4 = MoeFormat("FP4 x FP4", FP4, FP4, PER_32, MXFP4, ("triton", "hip_old", "hip"), _FP4_ERR, _EITHER)
A16W4 = MoeFormat("bf16 x FP4", BF16, FP4, PER_32, MXFP4, (None,), _BF16_ERR, _EITHER)
_FORMATS = (
    A4W4,
    A16W4,
    MoeFormat("bf16 x int4", BF16, INT4, PER_32, _INT4, (None,), _BF16_ERR),
    MoeFormat("bf16", BF16, BF16, "QuantType.No", _UNSCALED, (None,), _BF16_ERR),
    *(
        each
        for fp8 in (FP8, FP8_FNUZ)
        for each in (
            MoeFormat("FP8 x FP4", fp8, FP4, PER_32, MXFP4, _MXFP8_RULES, _FP8_ERR, (INTERLEAVE,)),
            MoeFormat("FP8 per_1x32", fp8, fp8, PER_32, MXFP8, _MXFP8_RULES, _FP8_ERR, (INTERLEAVE,)),
            MoeFormat("FP8 per_1x128", fp8, fp8, "QuantType.per_1x128", _BLOCKS, ("fp8_block",), _FP8_ERR),
            MoeFormat("FP8 per_Token", fp8, fp8, "QuantType.per_Token", _ROWS, ("fp8_token",), _FP8_ERR),
            MoeFormat("FP8 per_Tensor", fp8, fp8, "QuantType.per_Tensor", _WHOLE, ("fp8_tensor",), _FP8_ERR),
        )
    ),
)
FORMATS = {(each.q_dtype_a, each.q_dtype_w, each.q_type): each for each in _FORMATS}
