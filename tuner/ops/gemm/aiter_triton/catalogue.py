"""One of aiter's Triton GEMMs, and the JSON files that hold its configurations."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.aiter.tree import TRITON_CONFIGS, AiterTree
from tuner.candidate import Candidate, Value
from tuner.ops.gemm.shape import GemmShape

KEYS = (
    *("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages"),
    *("waves_per_eu", "matrix_instr_nonkdim", "cache_modifier", "NUM_KSPLIT"),
)
BOUNDS = tuple(2**power for power in range(2, 14))  # of M, which every release knows
BORROWED_GFX = "gfx950"  # whose files aiter reads on a GPU for which it has none

Config = dict[str, Any]


@dataclass(frozen=True)
class TritonOp:
    """A function of aiter's that takes a configuration, or else looks for one in the files of `config_name`."""

    module: str
    function: str
    config_name: str

    def bounds(self, tree: AiterTree) -> Sequence[int]:
        """The values of M that a file may name. aiter ignores any other."""
        return BOUNDS

    def fitted(self, config: Config, m: int) -> Config:
        """A copy that aiter accepts at this M."""
        return dict(config)

    def file_for(self, tree: AiterTree, n: int, k: int, gfx: str = BORROWED_GFX) -> str:
        """Where this aiter looks for the layer's file, under its configs directory."""
        stem = self._default_file(tree, gfx).removesuffix(".json").replace("DEFAULT", self.config_name)
        return f"{stem}-N={n}-K={k}.json"

    def _default_file(self, tree: AiterTree, gfx: str) -> str:
        nested = f"{gfx}/triton/gemm/{self.config_name.lower().replace('-', '_')}/DEFAULT.json"
        return nested if tree.path(f"{TRITON_CONFIGS}/{nested}").is_file() else f"gemm/{gfx}-{self.config_name}.json"

    def installed_config(self, tree: AiterTree, shape: GemmShape, gfx: str = BORROWED_GFX) -> Config | None:
        """What aiter uses when it is given no configuration."""
        return self._installed(tree, shape.m, shape.n, shape.k, gfx)

    def _installed(self, tree: AiterTree, m: int, n: int, k: int, gfx: str) -> Config | None:
        for name in (self.file_for(tree, n, k, gfx), self._default_file(tree, gfx)):
            if config := _look_up(tree.path(f"{TRITON_CONFIGS}/{name}"), m, (1, *self.bounds(tree))):
                return config
        return None

    def layer_file(self, tree: AiterTree, n: int, k: int, tuned: Mapping[int, Config], gfx: str = BORROWED_GFX) -> str:
        """A layer's file replaces the default wholly, so untuned ranges of M get what they have now."""
        configs, below = {}, 0
        for bound in (*self.bounds(tree), None):
            inside = [m for m in tuned if m > below and (bound is None or m <= bound)]
            config = tuned[max(inside)] if inside else self._installed(tree, bound or 2 * below, n, k, gfx)
            config = config or tuned[max(tuned)]
            configs[f"M_LEQ_{bound}" if bound else "any"] = self.fitted(config, bound or 2 * below)
            below = bound or below
        return json.dumps(configs, indent=4) + "\n"


def _look_up(path: Path, m: int, bounds: Sequence[int]) -> Config | None:
    configs: dict[str, Config] = json.loads(path.read_text()) if path.is_file() else {}
    keys = (
        *(f"M_LEQ_{bound}" for bound in bounds if m <= bound),
        *(f"M_GEQ_{bound}" for bound in reversed(bounds) if m >= bound),
        "any",
    )
    return next((configs[key] for key in keys if key in configs), None)


def to_config(candidate: Candidate, keys: Sequence[str]) -> Config:
    values = candidate.values()
    return {key: None if values[key] == "none" else values[key] for key in keys}


def to_params(config: Config, keys: Sequence[str]) -> dict[str, Value]:
    return {key: "none" if config[key] is None else config[key] for key in keys}
