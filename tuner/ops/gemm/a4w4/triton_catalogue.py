"""How aiter's MXFP4 Triton GEMMs read a configuration."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

from tuner.aiter.capabilities import TRITON_GEMMS
from tuner.aiter.definitions import load_definitions
from tuner.aiter.tree import AiterTree
from tuner.ops.gemm.aiter_triton.catalogue import BOUNDS, Config, TritonOp
from tuner.padding import next_power_of_two


@dataclass(frozen=True)
class Fp4Op(TritonOp):
    preshuffled: bool
    quantises: bool = False  # whether it takes bf16 activations

    @property
    def switches_at_32(self) -> bool:
        """Whether it wants plain scales and 16-row tiles below M = 32, and shuffled scales and larger tiles above."""
        return self.preshuffled and not self.quantises

    def normalise(self, tree: AiterTree, k: int, block_k: int, splits: int) -> tuple[int, int]:
        """The K tile and split count that aiter really launches."""
        if splits > 1:
            in_elements = self.switches_at_32 and self.module in tree.capabilities.triton.split_by_elements
            _, block_k, splits = _get_splitk(tree)(k if in_elements else k // 2, block_k, splits)
        return (next_power_of_two(k), 1) if block_k >= k else (block_k, splits)

    def bounds(self, tree: AiterTree) -> Sequence[int]:
        return sorted({*BOUNDS, 31}) if self.switches_at_32 else BOUNDS

    def fitted(self, config: Config, m: int) -> Config:
        """A copy that aiter accepts at this M."""
        if not self.switches_at_32:
            return dict(config)
        block_m = config["BLOCK_SIZE_M"]
        return {**config, "BLOCK_SIZE_M": min(block_m, 16) if m < 32 else max(block_m, 32)}


@cache
def _get_splitk(tree: AiterTree) -> Callable[[int, int, int], tuple[int, int, int]]:
    triton = SimpleNamespace(cdiv=lambda a, b: -(-a // b))
    found = load_definitions(tree.path(f"{TRITON_GEMMS}/gemm_afp4wfp4.py"), ["get_splitk"], {"triton": triton})
    get_splitk: Callable[[int, int, int], tuple[int, int, int]] = found["get_splitk"]
    return get_splitk
