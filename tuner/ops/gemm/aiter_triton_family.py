"""What aiter's Triton GEMMs share, whatever their types. They read JSON files, and no table."""

import json
import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from tuner.aiter.capabilities import TRITON_GEMMS
from tuner.aiter.imported import module_name
from tuner.aiter.tree import TRITON_CONFIGS, AiterTree
from tuner.core.candidate import Candidate, Value
from tuner.core.machine import Device
from tuner.core.shape import Shape, next_power_of_two
from tuner.ops import triton_limits as limits
from tuner.ops.family import FileFamily, Space
from tuner.ops.gemm.shape import Gemm, GemmShape
from tuner.quant.sizes import fp8_of

KEYS = (
    *("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages"),
    *("waves_per_eu", "matrix_instr_nonkdim", "cache_modifier", "NUM_KSPLIT"),
)
BOUNDS = tuple(2**power for power in range(2, 14))  # of M, which every release knows
BORROWED_GFX = "gfx950"  # whose files aiter reads on a GPU for which it has none
Config = dict[str, Any]
ALLOWED: Space = {
    "BLOCK_SIZE_M": (4, 8, *limits.TILES_M),
    "BLOCK_SIZE_N": limits.TILES_N,
    "BLOCK_SIZE_K": (128, *limits.TILES_K),
    "GROUP_SIZE_M": range(1, 65),
    "num_warps": limits.WARPS,
    "num_stages": limits.STAGES,
    "waves_per_eu": range(9),
    "matrix_instr_nonkdim": (16, 32),
    "cache_modifier": ("none", ".cg"),
    "NUM_KSPLIT": limits.SPLITS,
}


@dataclass(frozen=True)
class TritonOp:
    """This is a function of aiter's that takes a configuration, or else looks for one in the files of `config_name`."""

    module: str
    function: str
    config_name: str
    folder: str = field(default=TRITON_GEMMS, kw_only=True)

    def is_in(self, tree: AiterTree) -> bool:
        return self.function in tree.capabilities.triton.functions

    def bounds(self, tree: AiterTree) -> Sequence[int]:
        """Returns the values of M that a file may name. aiter ignores any other."""
        return BOUNDS

    def fitted(self, config: Config, m: int) -> Config:
        """Returns a copy that aiter accepts at this M."""
        return dict(config)

    def file_for(self, tree: AiterTree, n: int, k: int, gfx: str = BORROWED_GFX) -> str:
        """Says where this aiter looks for the layer's file, under its configs directory."""
        stem = self._default_file(tree, gfx).removesuffix(".json").replace("DEFAULT", self.config_name)
        return f"{stem}-N={n}-K={k}.json"

    def _default_file(self, tree: AiterTree, gfx: str) -> str:
        nested = f"{gfx}/triton/gemm/{self.config_name.lower().replace('-', '_')}/DEFAULT.json"
        return nested if tree.path(f"{TRITON_CONFIGS}/{nested}").is_file() else f"gemm/{gfx}-{self.config_name}.json"

    def installed_config(self, tree: AiterTree, shape: GemmShape, gfx: str = BORROWED_GFX) -> Config | None:
        """Returns what aiter uses when it is given no configuration."""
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


class AiterTriton(FileFamily[Gemm]):
    """A candidate is a configuration. It reaches a server through a JSON file, since no row can hold one."""

    allowed = ALLOWED
    compiles = True
    triton_op: TritonOp
    implied: Config = {}  # what a key that a file leaves out comes to

    def unavailable(self) -> str | None:
        gfx = self.machine.device.gfx
        if gfx not in self.devices and not gfx.startswith("sm"):
            return f"needs a {', '.join(self.devices)} or NVIDIA GPU, and this is {gfx}"
        if fault := self._aiter_fault():
            return fault
        if not self.triton_op.is_in(self.tree):
            return f"this aiter has no {self.triton_op.function}"
        if self.is_opt_in and not self.tree.capabilities.triton.imports_without_rocm:
            return "this aiter is too old to import without ROCm"
        return None

    @property
    def is_opt_in(self) -> bool:
        return not self.machine.device.is_amd

    @abstractmethod
    def takes(self, shape: Gemm) -> bool:
        """Tells whether the kernel is right for these sizes in any configuration."""

    def configured(self, shape: Gemm) -> Candidate | None:
        """aiter has no files for NVIDIA, where those of gfx950 stand for its stock."""
        device = self.machine.device
        if not self.does(shape) or not self.takes(shape):
            return None
        config = self.triton_op.installed_config(self.tree, shape, device.gfx if device.is_amd else BORROWED_GFX)
        if not config or set(self.parameters) - {*self.implied, *config}:
            return None
        return Candidate.of(self.name, to_params(self.implied | config, self.parameters))

    @classmethod
    def config_of(cls, candidate: Candidate, tree: AiterTree) -> Config:
        """Returns the configuration as this aiter's files hold it."""
        return to_config(candidate, cls.parameters)

    @classmethod
    def looked_up_as(cls) -> str:
        return cls.triton_op.config_name

    @classmethod
    def called_shape(cls, call: Mapping[str, Any], gfx: str) -> Shape:
        cells = {name: str(call["args"][name]) for name in "MNK"} | {"q_dtype_w": fp8_of(gfx)}
        return cls.table.shape_type.from_cells(cells)

    @classmethod
    def config_name(cls, shape: Gemm, tree: AiterTree, gfx: str) -> str:
        return cls.triton_op.file_for(tree, shape.n, shape.k, gfx)

    @classmethod
    def config_files(cls, tuned: Mapping[Gemm, Candidate], tree: AiterTree, gfx: str = BORROWED_GFX) -> dict[str, str]:
        layers: dict[tuple[int, int], dict[int, Config]] = {}
        for shape, candidate in tuned.items():
            layers.setdefault((shape.n, shape.k), {})[shape.m] = cls.config_of(candidate, tree)
        op = cls.triton_op
        return {
            op.file_for(tree, n, k, gfx): op.layer_file(tree, n, k, configs, gfx) for (n, k), configs in layers.items()
        }


def import_function(op: TritonOp, device: Device) -> Any:
    if not device.is_amd:
        os.environ.setdefault("AITER_TRITON_ONLY", "1")
        vars(import_module("aiter.ops.triton.utils._triton.arch_info"))["_CACHED_ARCH"] = BORROWED_GFX
    return getattr(import_module(module_name(f"{op.folder}/{op.module}")), op.function)


@dataclass(frozen=True)
class Fp4Op(TritonOp):
    preshuffled: bool
    quantises: bool = False  # whether it takes bf16 activations

    @property
    def switches_at_32(self) -> bool:
        """Tells whether it wants plain scales and 16-row tiles below M = 32, and shuffled scales and larger tiles
        above.
        """
        return self.preshuffled and not self.quantises

    def normalise(self, tree: AiterTree, k: int, block_k: int, splits: int) -> tuple[int, int]:
        """Returns the K tile and split count that aiter really launches."""
        triton = tree.capabilities.triton
        if not triton.split_rule:
            splits = 1
        elif splits > 1:
            in_elements = self.switches_at_32 and self.module in triton.split_by_elements
            _, block_k, splits = triton.split_rule(k if in_elements else k // 2, block_k, splits)
        return (next_power_of_two(k), 1) if block_k >= k else (block_k, splits)

    def bounds(self, tree: AiterTree) -> Sequence[int]:
        return sorted({*BOUNDS, 31}) if self.switches_at_32 else BOUNDS

    def fitted(self, config: Config, m: int) -> Config:
        """Returns a copy that aiter accepts at this M."""
        if not self.switches_at_32:
            return dict(config)
        block_m = config["BLOCK_SIZE_M"]
        return {**config, "BLOCK_SIZE_M": min(block_m, 16) if m < 32 else max(block_m, 32)}
