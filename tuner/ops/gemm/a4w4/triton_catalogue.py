"""aiter's Triton GEMMs: how they read a configuration, and the JSON files that hold them."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tuner.aiter.definitions import load_definitions
from tuner.aiter.tree import TRITON_CONFIGS, AiterTree
from tuner.candidate import Candidate, Value
from tuner.ops.gemm.a4w4.table import A4w4Shape
from tuner.padding import next_power_of_two

WRAPPERS = "aiter/ops/triton/gemm/basic"
KEYS = (
    *("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages"),
    *("waves_per_eu", "matrix_instr_nonkdim", "cache_modifier", "NUM_KSPLIT"),
)
_BOUNDS = tuple(2**power for power in range(2, 14))

Config = dict[str, Any]


@dataclass(frozen=True)
class TritonOp:
    module: str
    function: str
    config_name: str
    preshuffled: bool
    quantises: bool = False  # whether it takes bf16 activations

    @property
    def switches_at_32(self) -> bool:
        """Whether it wants plain scales and 16-row tiles below M = 32, and shuffled scales and larger tiles above."""
        return self.preshuffled and not self.quantises

    def is_in(self, tree: AiterTree) -> bool:
        return tree.mentions(f"{WRAPPERS}/{self.module}.py", rf"def {self.function}\(")

    def normalise(self, tree: AiterTree, k: int, block_k: int, splits: int) -> tuple[int, int]:
        """The K tile and split count that aiter really launches."""
        if splits > 1:
            in_elements = self.switches_at_32 and tree.mentions(
                f"{WRAPPERS}/{self.module}.py", r"get_splitk\(\s*K_elems"
            )
            _, block_k, splits = _get_splitk(tree)(k if in_elements else k // 2, block_k, splits)
        return (next_power_of_two(k), 1) if block_k >= k else (block_k, splits)

    def file_for(self, tree: AiterTree, n: int, k: int) -> str:
        """Where this aiter looks for the layer's file, under its configs directory."""
        default = self._default_file(tree)
        stem = default.removesuffix(".json").replace("DEFAULT", self.config_name)
        return f"{stem}-N={n}-K={k}.json"

    def _default_file(self, tree: AiterTree) -> str:
        nested = f"gfx950/triton/gemm/{self.config_name.lower().replace('-', '_')}/DEFAULT.json"
        return nested if tree.path(f"{TRITON_CONFIGS}/{nested}").is_file() else f"gemm/gfx950-{self.config_name}.json"

    def installed_config(self, tree: AiterTree, shape: A4w4Shape) -> Config | None:
        """What aiter uses when it is given no configuration."""
        for name in (self.file_for(tree, shape.n, shape.k), self._default_file(tree)):
            if config := self._look_up(tree.path(f"{TRITON_CONFIGS}/{name}"), shape.m):
                return config
        return None

    def _look_up(self, path: Path, m: int) -> Config | None:
        configs: dict[str, Config] = json.loads(path.read_text()) if path.is_file() else {}
        bounds = (1, *self._bounds)
        keys = (
            *(f"M_LEQ_{bound}" for bound in bounds if m <= bound),
            *(f"M_GEQ_{bound}" for bound in reversed(bounds) if m >= bound),
            "any",
        )
        return next((configs[key] for key in keys if key in configs), None)

    @property
    def _bounds(self) -> list[int]:
        return sorted({*_BOUNDS, 31} if self.switches_at_32 else _BOUNDS)

    def layer_file(self, tree: AiterTree, n: int, k: int, tuned: Mapping[int, Config]) -> str:
        """A layer's file replaces the default wholly, so untuned ranges of M get what they have now."""
        configs, below = {}, 0
        for bound in (*self._bounds, None):
            inside = [m for m in tuned if m > below and (bound is None or m <= bound)]
            config = tuned[max(inside)] if inside else self.installed_config(tree, A4w4Shape(bound or 2 * below, n, k))
            config = config or tuned[max(tuned)]
            configs[f"M_LEQ_{bound}" if bound else "any"] = self.fitted(config, bound or 2 * below)
            below = bound or below
        return json.dumps(configs, indent=4) + "\n"

    def fitted(self, config: Config, m: int) -> Config:
        """A copy that aiter accepts at this M."""
        if not self.switches_at_32:
            return dict(config)
        block_m = config["BLOCK_SIZE_M"]
        return {**config, "BLOCK_SIZE_M": min(block_m, 16) if m < 32 else max(block_m, 32)}


def to_config(candidate: Candidate) -> Config:
    values = candidate.values()
    return {key: None if values[key] == "none" else values[key] for key in KEYS}


def to_params(config: Config) -> dict[str, Value]:
    return {key: "none" if config[key] is None else config[key] for key in KEYS}


@cache
def _get_splitk(tree: AiterTree) -> Callable[[int, int, int], tuple[int, int, int]]:
    triton = SimpleNamespace(cdiv=lambda a, b: -(-a // b))
    found = load_definitions(tree.path(f"{WRAPPERS}/gemm_afp4wfp4.py"), ["get_splitk"], {"triton": triton})
    get_splitk: Callable[[int, int, int], tuple[int, int, int]] = found["get_splitk"]
    return get_splitk
