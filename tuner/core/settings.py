from dataclasses import dataclass
from enum import Enum


class Routing(str, Enum):
    SOFTMAX = "softmax"
    SKEWED = "skewed"


@dataclass(frozen=True)
class Settings:
    """Says how trials are measured."""

    seed: int = 0
    routing: Routing = Routing.SOFTMAX
    shared_experts: int | None = None  # None: one where the expert count is odd
    err_ratio: float = 0.05
    warmup: int = 1
    iters: int = 15
    timeout_s: float = 120.0
    err_ratio_binds: bool = False  # the user gave the limit, so it holds even where a right kernel cannot meet it
