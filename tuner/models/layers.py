"""The layers of a model, as one rank of a server holds them."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Linear:
    """A weight matrix of [n, k]."""

    IS_ESSENTIAL: ClassVar[bool] = False  # models have small odd ones, which servers leave unquantised

    n: int
    k: int


@dataclass(frozen=True)
class Experts:
    """One rank's experts. The sizes include their padding, and the counts the shared experts."""

    IS_ESSENTIAL: ClassVar[bool] = True

    model_dim: int
    inter_dim: int
    count: int
    topk: int
    activation: str = "Silu"
    shared: int = 0
    bias: bool = False
    limit: float = 0.0  # on gate and up
    model_pad: int = 0
    inter_pad: int = 0


Layer = Linear | Experts


@dataclass(frozen=True)
class Model:
    layers: list[Layer]
    notes: list[str]
