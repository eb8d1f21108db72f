"""aiter's Triton GEMMs whose values take whole bytes: bf16, FP8 and int8."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import product
from typing import Any

from tuner.aiter.capabilities import TRITON_CONFIG_READER
from tuner.aiter.imported import module_name
from tuner.aiter.tree import TRITON_CONFIGS, AiterTree
from tuner.core.candidate import Candidate
from tuner.core.shape import Shape
from tuner.ops import triton_limits as limits
from tuner.ops.family import Space
from tuner.ops.gemm.aiter_triton_family import ALLOWED, BOUNDS, KEYS, AiterTriton, Config, TritonOp, import_function
from tuner.ops.gemm.shape import FP8_FNUZ, Gemm, GemmShape

AMD_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")  # Triton refuses them for any other GPU
_LATER_KEYS = ("NUM_KSPLIT", "cache_modifier")  # which the oldest gemm_a8w8 refuses
_MOST_WAVES = 8  # of blocks that a split may make; by then the device is long full


@dataclass(frozen=True)
class UnpackedOp(TritonOp):
    def bounds(self, tree: AiterTree) -> Sequence[int]:
        return (1, *BOUNDS) if tree.capabilities.triton.has_bound_of_one else BOUNDS

    def lacks(self, tree: AiterTree) -> list[str]:
        """Returns the keys that this release's kernel does not take."""
        return [key for key in _LATER_KEYS if key not in tree.capabilities.triton.keys.get(self.module, ())]

    @property
    def files(self) -> tuple[str, ...]:
        """Returns patterns of what is read of it in aiter's tree."""
        return (
            TRITON_CONFIG_READER,
            f"aiter/ops/triton/**/{self.folder.rpartition('/')[2]}/{self.module}.py",
            f"{TRITON_CONFIGS}/gemm/gfx9*-{self.config_name}.json",
            f"{TRITON_CONFIGS}/gemm/gfx9*-{self.config_name}-N=*.json",
            f"{TRITON_CONFIGS}/gfx9*/triton/gemm/{self.config_name.lower().replace('-', '_')}/*.json",
        )


class UnpackedTriton(AiterTriton[Gemm]):
    devices = ("gfx950", "gfx942")
    parameters = (*KEYS, "kpack")
    allowed: Space = {**ALLOWED, "BLOCK_SIZE_K": (32, 64, *ALLOWED["BLOCK_SIZE_K"]), "kpack": (1, 2)}
    implied: Config = {
        "NUM_KSPLIT": 1,
        "cache_modifier": None,
        "kpack": 1,
        "waves_per_eu": 0,
        "matrix_instr_nonkdim": 0,
    }
    triton_op: UnpackedOp

    def does(self, shape: Shape) -> bool:
        device = self.machine.device
        if not (isinstance(shape, GemmShape) and super().does(shape)):
            return False
        return device.is_amd or shape.dtype_on(device.gfx) != FP8_FNUZ  # NVIDIA has no units for it

    def refusal(self, shape: Gemm) -> str | None:
        return shape.refusal_on(self.machine.device)

    def takes(self, shape: Gemm) -> bool:
        return True

    def candidates(self, shape: Gemm, space: Space) -> list[Candidate]:
        if not self.takes(shape):
            return []
        space = {**space, **{key: [self.implied[key] or "none"] for key in self.triton_op.lacks(self.tree)}}
        found: dict[Candidate, None] = {}
        for tile in self._tiles(shape, space):
            # Groups reorder the rows of tiles, which a split does not do.
            has_groups = shape.m > tile["BLOCK_SIZE_M"] and tile["NUM_KSPLIT"] == 1
            rest = {key: values for key, values in space.items() if key not in tile}
            if not has_groups:
                rest["GROUP_SIZE_M"] = [1]
            for values in product(*rest.values()):
                found[Candidate.of(self.name, {**tile, **dict(zip(rest, values, strict=True))})] = None
        return list(found)

    def _tiles(self, shape: Gemm, space: Space) -> Iterator[dict[str, int]]:
        """Yields the tiles, splits, warps and stages that fit the shape and the device."""
        device = self.machine.device
        tiles_k = sorted(map(int, space["BLOCK_SIZE_K"]))
        choices = {
            "BLOCK_SIZE_M": limits.useful_tiles(space["BLOCK_SIZE_M"], shape.m),
            "BLOCK_SIZE_N": limits.useful_tiles(space["BLOCK_SIZE_N"], shape.n),
            "BLOCK_SIZE_K": [tile for tile in tiles_k if tile <= shape.k] or tiles_k[:1],  # aiter shrinks larger ones
            **{key: list(map(int, space[key])) for key in ("NUM_KSPLIT", "num_warps", "num_stages")},
        }
        for values in product(*choices.values()):
            block_m, block_n, block_k, splits, warps, stages = values
            blocks = -(-shape.m // block_m) * -(-shape.n // block_n)
            # Releases round uneven slices differently, and the block-scaled kernels read past the last of them.
            is_even = shape.k % (splits * block_k) == 0
            is_worth_it = blocks * splits <= _MOST_WAVES * device.cu_num
            if splits > 1 and not (
                is_even and is_worth_it and limits.partials_are_affordable(shape.m * shape.n, splits)
            ):
                continue
            tile_bytes = (block_m + block_n) * block_k * shape.element_bytes[0]
            if limits.fits_plainly(device, block_m * block_n, tile_bytes, warps, stages):
                yield dict(zip(choices, values, strict=True))

    @classmethod
    def config_of(cls, candidate: Candidate, tree: AiterTree) -> Config:
        config, lacking = super().config_of(candidate, tree), cls.triton_op.lacks(tree)
        return {key: value for key, value in config.items() if key not in lacking and (key, value) != ("kpack", 1)}

    def configured_call(self, shape: Gemm, candidate: Candidate) -> Callable[..., Any]:
        """Returns aiter's function, with the configuration as its own lookup would pass it on."""
        device, config = self.machine.device, self.config_of(candidate, self.tree)
        function = import_function(self.triton_op, device)
        if not device.is_amd:
            config = {key: value for key, value in config.items() if key not in AMD_OPTIONS}
        if derive := self.tree.capabilities.triton.derive_split.get(self.triton_op.module):
            reader = import_module(module_name(TRITON_CONFIG_READER))
            config = getattr(reader, derive)(config, shape.k)
        return partial(_with_a_copy, function, config)


def _with_a_copy(function: Callable[..., Any], config: Config, *args: Any, **options: Any) -> Any:
    return function(*args, **options, config=dict(config))  # some of them write to it
