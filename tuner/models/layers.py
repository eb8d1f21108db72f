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
    IS_ESSENTIAL: ClassVar[bool] = True

    model_dim: int
    inter_dim: int
    count: int
    topk: int
    activation: str = "Silu"


Layer = Linear | Experts


@dataclass(frozen=True)
class Model:
    layers: list[Layer]
    notes: list[str]
