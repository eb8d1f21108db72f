"""FlyDSL kernels. The name spells out the kernel, which is compiled when it is first launched."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

from tuner.aiter.definitions import load_definitions
from tuner.aiter.tree import AiterTree
from tuner.aiter.whole_file import run_file
from tuner.csv_files import Cells
from tuner.ops.gemm.a8w8.tables import EightBitShape
from tuner.ops.gemm.bf16.table import Bf16Shape
from tuner.ops.gemm.native.library import LDS_BYTES, Kernel, Library, Target, Unreadable, output_tiles
from tuner.ops.gemm.shape import BF16
from tuner.padding import round_up

HGEMM = "aiter/ops/flydsl/gemm_kernels.py"
PRESHUFFLE = "aiter/ops/flydsl/gemm_tune/flydsl_gemm_a8w8_bpreshuffle_common.py"
EIGHT_WAVES = "aiter/ops/flydsl/gemm_a8w8_bpreshuffle_8wave.py"
_SPLIT_IN_NAME = re.compile(r"_split_k(\d{1,3})_")
_OLD_PRESHUFFLE_OPTIONS = re.compile(r"_(\d)x\dx(\dx\dx\d)_")
_MOST_SPLIT_TILES = 128  # the oldest kernels have no more counters, and aiter's tuner still stops there
# What aiter's check of a tiling takes, by the names in a kernel's description.
_TILING = ("tile_m", "tile_n", "tile_k", "stages", "split_k", "block_m_warps", "block_n_warps", "block_k_warps")


def _device(gfx: str) -> dict[str, Any]:
    """In place of what aiter's catalogues ask the device."""
    return {
        "get_gfx": lambda: gfx,
        "get_rocm_arch": lambda: gfx,
        "SMEM_CAPACITY_MAP": LDS_BYTES,
        "get_shared_memory_per_block": lambda *_, **__: LDS_BYTES[gfx],
    }


class Flydsl(Library):
    """aiter launches these only where FlyDSL is installed."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Hgemm(Flydsl):
    """The bf16 kernels. splitK repeats the number of slices in the name, and aiter reads only the name."""

    SPLITS: ClassVar[range] = range(1, 17)
    UNKNOWN_KERNEL: ClassVar[str] = "aiter passes the row over"

    def takes(self, shape: Bf16Shape) -> bool:
        return not shape.scaled and not shape.is_fp8

    def read(self, tree: AiterTree, gfx: str) -> list[Kernel]:
        listed = _hgemm(tree, gfx)["get_flydsl_splitk_hgemm_kernels"]("bf16", "bf16")
        return [Kernel(index, name, listed[name]) for index, name in enumerate(sorted(listed))]

    def splits(self, kernel: Kernel, shape: Bf16Shape, target: Target) -> Collection[int]:
        traits = kernel.traits
        tile_m, tile_n, split = traits["tile_m"], traits["tile_n"], traits["split_k"]
        if shape.k % (split * traits["tile_k"]) or shape.n % tile_n or tile_m > max(round_up(shape.m, 16), 32):
            return ()
        if shape.dtype != BF16 or traits["b_preshuffle"] != shape.shuffled:
            return ()
        if split > 1 and output_tiles(shape, tile_m, tile_n) > _MOST_SPLIT_TILES:
            return ()
        allows = _hgemm(target.tree, target.gfx).get("selection_filter")
        if allows and not allows(shape.m, shape.n, shape.k, {field.upper(): traits[field] for field in _TILING}):
            return ()
        return (split,)

    def slices(self, name: str, split: int, target: Target) -> int:
        return max(split, 1)

    def split(self, cells: Cells, tree: AiterTree) -> int:
        found = _SPLIT_IN_NAME.search(cells.get("kernelName", ""))
        return int(found[1]) if found else 1

    def has(self, cells: Cells, target: Target) -> bool:
        return self._described(cells.get("kernelName", ""), target) is not None

    def _described(self, name: str, target: Target) -> Any:
        """aiter takes any name that it can parse, where it has a parser."""
        try:
            parse = _hgemm_parser(target.tree, target.gfx)
        except Exception as error:
            raise Unreadable(f"{type(error).__name__}: {error}") from None
        if parse:
            return parse(name)
        kernel = self.kernels(target).get(name)
        return kernel and kernel.traits

    def faults(self, cells: Cells, shape: Bf16Shape, target: Target) -> Iterator[str]:
        traits = self._described(cells["kernelName"], target)
        step = traits["split_k"] * traits["tile_k"]
        if not step or not traits["tile_n"] or shape.n % traits["tile_n"] or shape.k % step:
            yield f"this FlyDSL kernel needs N to be a multiple of {traits['tile_n']} and K of {step}"


@cache
def _hgemm(tree: AiterTree, gfx: str) -> dict[str, Any]:
    names = ("get_flydsl_splitk_hgemm_kernels", "_parse_hgemm_kernel_params", "selection_filter")
    return load_definitions(tree.path(HGEMM), names, _device(gfx))


@cache
def _hgemm_parser(tree: AiterTree, gfx: str) -> Any:
    parse = _hgemm(tree, gfx).get("_parse_hgemm_kernel_params")
    return parse and cache(parse)


@dataclass(frozen=True, eq=False, kw_only=True)
class Preshuffle(Flydsl):
    """The FP8 kernels of the bpreshuffle table, with four waves or eight. None of them splits K."""

    UNKNOWN_KERNEL: ClassVar[str] = "aiter silently runs a CK kernel"

    def takes(self, shape: EightBitShape) -> bool:
        return not shape.is_int8

    def read(self, tree: AiterTree, gfx: str) -> list[Kernel]:
        """A kernel's traits are aiter's description of it, and the test of whether it fits a shape."""
        given = _device(gfx)
        if tree.path(EIGHT_WAVES).is_file():
            eight = load_definitions(tree.path(EIGHT_WAVES), ("BLOCK_K", "MIN_K", "lds_bytes"))
            given |= {
                "BLOCK_K_8WAVE": eight["BLOCK_K"],
                "MIN_K_8WAVE": eight["MIN_K"],
                "_lds_bytes_8wave": eight["lds_bytes"],
            }
        defined = run_file(tree.path(PRESHUFFLE), given)
        if "PIPELINES" in defined:
            lists = [(pipeline.kernels_list, pipeline.fits) for pipeline in defined["PIPELINES"]]
        else:
            lds = defined["kernel_instance_estimated_lds_bytes"]
            lists = [({i: k for i, k in defined["kernels_list"].items() if lds(k) <= LDS_BYTES[gfx]}, _tiles_evenly)]
        return [Kernel(index, k.name, (k, fits)) for listed, fits in lists for index, k in listed.items()]

    def splits(self, kernel: Kernel, shape: EightBitShape, target: Target) -> Collection[int]:
        instance, fits = kernel.traits
        return (0,) if fits(instance, shape.m, shape.n, shape.k) else ()

    def renamed(self, name: str) -> str:
        """The LDS stages moved to the end, and the choice of epilogue is gone."""
        return _OLD_PRESHUFFLE_OPTIONS.sub(r"_\2x\1_", name)

    def has(self, cells: Cells, target: Target) -> bool:
        """aiter also takes names that it no longer lists, as long as it can parse them."""
        name = cells["kernelName"]
        return name in self.kernels(target) or _preshuffle_parser(target.tree, self.table.loader)(name) is not None


def _tiles_evenly(instance: Any, m: int, n: int, k: int) -> bool:
    return not (n % instance.tile_n or k % instance.tile_k or round_up(m, 16) % instance.tile_m)


@cache
def _preshuffle_parser(tree: AiterTree, loader: str) -> Any:
    name = "_parse_flydsl_kernel_name"
    return load_definitions(tree.path(loader), [name]).get(name, lambda _: None)
