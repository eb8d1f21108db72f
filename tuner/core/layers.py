"""The layers of a model, as one rank of a server holds them."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple


class Quant(str, Enum):
    """These are the number formats of a layer's weights and activations."""

    BF16 = "bf16"
    FP8 = "fp8"  # in blocks of 128 x 128
    FP8_CHANNEL = "fp8-channel"  # a scale for each channel and each token
    FP8_TENSOR = "fp8-tensor"
    MXFP8 = "mxfp8"
    MXFP4 = "mxfp4"  # activations too
    MXFP4_FP8 = "mxfp4-fp8"  # with FP8 activations
    MXFP4_WEIGHTS = "mxfp4-weights"  # aiter chooses the format of the activations
    INT8 = "int8"
    INT4 = "int4"  # weights only, in groups of 32


MXFP4_KINDS = (Quant.MXFP4, Quant.MXFP4_FP8, Quant.MXFP4_WEIGHTS)


class Phase(Enum):
    """These are the steps in which a layer sees the whole batch."""

    ALL = "all"
    PREFILL = "prefill"
    DECODE = "decode"


@dataclass(frozen=True)
class Linear:
    """This is a weight matrix of [n, k]. An engine's rules fill in the fields after `dtype`, for one batch size."""

    name: str
    n: int
    k: int
    quant: Quant = Quant.BF16
    bias: bool = False
    phase: Phase = Phase.ALL
    dtype: str = "bfloat16"  # of both operands, as torch names it, where a table's key has a place for that
    op: str = ""  # the operation whose table or Triton GEMM it goes to
    via_triton: bool = False
    triton_family: str = ""  # which of aiter's Triton GEMMs, where the operation has several
    reason: str = ""  # why it goes to neither


@dataclass(frozen=True)
class Experts:
    """These are one rank's experts. The sizes include their padding, and the counts the shared experts."""

    name: str
    model_dim: int
    inter_dim: int
    count: int
    topk: int
    quant: Quant = Quant.MXFP4
    activation: str = "Silu"
    is_gated: bool = True
    shared: int = 0
    bias: bool = False
    limit: float = 0.0  # on gate and up
    betas: tuple[float, ...] = ()  # Situv2's two, where the model gives them
    model_pad: int = 0
    inter_pad: int = 0
    is_interleaved: bool = False  # gate and up rows
    spare_slot: bool = False  # a further column of ids under expert parallelism, always masked
    weighs_input: bool = False  # by the router's weight, in place of the output
    fp8: str = "float8_e4m3fn"  # the device's
    reason: str = ""  # why the engine reads no table for it


Layer = Linear | Experts


class CallOptions(NamedTuple):
    """Holds what the user says of a server's calls, beyond what a key or a layer holds."""

    ep: int = 1  # expert-parallel ranks
    call: tuple[tuple[str, str], ...] = ()  # by their names in `Shape.call_cells`
