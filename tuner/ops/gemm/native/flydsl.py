"""FlyDSL kernels. The name spells out the kernel, which is compiled when it is first launched."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any

from tuner.aiter.definitions import load_definitions, run_file
from tuner.aiter.imported import module_name
from tuner.aiter.syntax import parameters
from tuner.core.candidate import Candidate
from tuner.core.shape import Shape, round_up
from tuner.ops.catalogue import Catalogue, Source
from tuner.ops.family import Screen, ShapeType, Space, matches
from tuner.ops.finding import RETUNE, Finding
from tuner.ops.flydsl_compiler import compile_row
from tuner.ops.gemm.a8w8.tables import BPRESHUFFLE_TABLE, BpreshuffleShape, EightBitShape
from tuner.ops.gemm.bf16.table import BF16_TABLE, Bf16Shape
from tuner.ops.gemm.family import GemmKernel, choice_of, output_tiles
from tuner.ops.gemm.native.family import LibraryFamily, row_error
from tuner.ops.gemm.shape import BF16
from tuner.ops.triton_limits import LDS_BYTES
from tuner.support.csv_files import Cells

HGEMM = "aiter/ops/flydsl/gemm_kernels.py"
PRESHUFFLE = "aiter/ops/flydsl/gemm_tune/flydsl_gemm_a8w8_bpreshuffle_common.py"
EIGHT_WAVES = "aiter/ops/flydsl/gemm_a8w8_bpreshuffle_8wave.py"
POLICY = "aiter/ops/flydsl/gemm_a16w16_policy.py"  # where later releases list the bf16 kernels for a shape and a GPU
_SPLIT_IN_NAME = re.compile(r"_(?:split_k|ks)(\d{1,3})_")
_OLD_PRESHUFFLE_OPTIONS = re.compile(r"_(\d)x\dx(\dx\dx\d)_")
_MOST_SPLIT_TILES = 128  # the oldest kernels have no more counters, and aiter's tuner still stops there
_LOAD_ELEMENTS, _MOST_LOADS = 64 * 8, 63  # of one load by a wave; in flight
# What aiter's check of a tiling takes, by the names in a kernel's description.
_TILING = ("tile_m", "tile_n", "tile_k", "stages", "split_k", "block_m_warps", "block_n_warps", "block_k_warps")


def _device(gfx: str) -> dict[str, Any]:
    """Stands in for what aiter's catalogues ask the device."""
    return {
        "get_gfx": lambda: gfx,
        "get_rocm_arch": lambda: gfx,
        "SMEM_CAPACITY_MAP": LDS_BYTES,
        "get_shared_memory_per_block": lambda *_, **__: LDS_BYTES[gfx],
    }


@cache
def _hgemm(source: Source, name: str) -> Any:
    return load_definitions(source.tree.path(HGEMM), [name], _device(source.gfx), source.tree.root)[name]


def _hgemm_kernels(source: Source) -> list[GemmKernel]:
    if source.tree.path(POLICY).is_file():
        return []
    listed = _hgemm(source, "get_flydsl_splitk_hgemm_kernels")("bf16", "bf16")
    return [GemmKernel(index, name, listed[name]) for index, name in enumerate(sorted(listed))]


@cache
def _hgemm_kernel_named(source: Source, name: str) -> GemmKernel | None:
    kind = "" if source.tree.path(POLICY).is_file() else "splitk_"
    traits = _hgemm(source, f"get_flydsl_{kind}hgemm_kernel_params")(name)
    return None if traits is None else GemmKernel(-1, name, traits)


@cache
def _tiling_test(source: Source) -> Callable[..., bool] | None:
    """Returns the function that takes M, N, K and a tiling, in the releases that have one."""
    functions = source.tree.capabilities.code(HGEMM).functions.items()
    tests = (name for name, f in functions if parameters(f)[:3] == ["m", "n", "k"] and len(parameters(f)) == 4)
    name = next((name for name in tests if "STAGES" in source.tree.capabilities.code(HGEMM).function(name).strings), "")
    return _hgemm(source, name) if name else None


def _has_sound_pipeline(traits: Mapping[str, int], k: int) -> bool:
    """Tells whether a bf16 kernel compiles: it needs work for each wave and stage, and can await only so many loads."""
    stages, tile_m, tile_n, tile_k = (traits[field] for field in ("stages", "tile_m", "tile_n", "tile_k"))
    per_load = _LOAD_ELEMENTS * traits["block_m_warps"] * traits["block_n_warps"] * traits["block_k_warps"]
    tiles = (tile_m * tile_k, tile_n * tile_k)
    if any(elements % per_load for elements in (*tiles, tile_m * tile_n)) or tile_k % (32 * traits["block_k_warps"]):
        return False
    return k // traits["split_k"] // tile_k >= stages and (stages - 2) * (sum(tiles) // per_load) < _MOST_LOADS


def _preshuffle_kernels(source: Source) -> list[GemmKernel]:
    """A kernel's traits are aiter's description of it, and the test of whether it fits a shape."""
    tree, given = source.tree, _device(source.gfx)
    if tree.path(EIGHT_WAVES).is_file():
        eight = load_definitions(tree.path(EIGHT_WAVES), ("BLOCK_K", "MIN_K", "lds_bytes"))
        given |= {
            "BLOCK_K_8WAVE": eight["BLOCK_K"],
            "MIN_K_8WAVE": eight["MIN_K"],
            "_lds_bytes_8wave": eight["lds_bytes"],
        }
    defined = run_file(tree.path(PRESHUFFLE), given)
    if tree.path(EIGHT_WAVES).is_file():
        lists = [(pipeline.kernels_list, pipeline.fits) for pipeline in defined["PIPELINES"]]
    else:
        lds, most = defined["kernel_instance_estimated_lds_bytes"], LDS_BYTES[source.gfx]
        lists = [({index: k for index, k in defined["kernels_list"].items() if lds(k) <= most}, _tiles_evenly)]
    return [GemmKernel(index, k.name, (k, fits)) for listed, fits in lists for index, k in listed.items()]


def _tiles_evenly(instance: Any, m: int, n: int, k: int) -> bool:
    return not (n % instance.tile_n or k % instance.tile_k or round_up(m, 16) % instance.tile_m)


def _preshuffle_kernel_named(source: Source, name: str) -> GemmKernel | None:
    parse = source.defined(BPRESHUFFLE_TABLE.loader, "_parse_flydsl_kernel_name")["_parse_flydsl_kernel_name"]
    return GemmKernel(-1, name) if parse(name) is not None else None


class _FlydslFamily(LibraryFamily[ShapeType]):
    libtype = "flydsl"
    compiles = True  # so they are sampled, however few

    def unavailable(self) -> str | None:
        lack = None if self.machine.has_flydsl else "needs FlyDSL, which this aiter cannot use here"
        return super().unavailable() or lack

    def needs_compiling(self, candidate: Candidate) -> bool:
        return self.tree.capabilities.compiles_ahead("gemm")

    def compile_ahead(self, shape: ShapeType, candidate: Candidate, blank_args: Sequence[Any]) -> None:
        compile_row(self.to_row(shape, candidate), self.table, ["gemm"])


class Bf16Flydsl(_FlydslFamily[Bf16Shape]):
    """splitK repeats the number of slices in the name, and aiter reads only the name."""

    name = "aiter_bf16_flydsl"
    table = BF16_TABLE
    catalogue = Catalogue("FlyDSL", (HGEMM, POLICY), _hgemm_kernels, _hgemm_kernel_named)
    allowed: Space = {"splitK": range(1, 17)}
    entries = ("aiter.ops.flydsl.gemm_kernels:flydsl_hgemm",)
    unknown_kernel_effect = "aiter passes the row over"

    def does(self, shape: Shape) -> bool:
        return isinstance(shape, Bf16Shape) and not shape.scaled and not shape.is_fp8

    def splits(self, kernel: GemmKernel, shape: Bf16Shape) -> Collection[int]:
        traits = kernel.traits
        tile_m, tile_n, split = traits["tile_m"], traits["tile_n"], traits["split_k"]
        if shape.k % (split * traits["tile_k"]) or shape.n % tile_n or tile_m > max(round_up(shape.m, 16), 32):
            return ()
        if shape.dtype != BF16 or traits["b_preshuffle"] != shape.shuffled:
            return ()
        if split > 1 and output_tiles(shape, tile_m, tile_n) > _MOST_SPLIT_TILES:
            return ()
        allows = _tiling_test(self.listing.source)
        if allows and not allows(shape.m, shape.n, shape.k, {field.upper(): traits[field] for field in _TILING}):
            return ()
        if allows and not _has_sound_pipeline(traits, shape.k):  # the releases with that test have such pipelines
            return ()
        return (split,)

    def lists_on_device(self, shape: Bf16Shape, space: Space) -> bool:
        return self.tree.path(POLICY).is_file() and not shape.shuffled

    def listed_on_device(self, shape: Bf16Shape, space: Space, fastest: Screen) -> list[Candidate]:
        import torch

        dtype, out = (getattr(torch, name.removeprefix("torch.")) for name in (shape.dtype, shape.outdtype))
        configs = import_module(module_name(POLICY)).get_flydsl_a16w16_configs(*shape.sizes, dtype, out, shape.bias)
        name_of = import_module(module_name(HGEMM)).flydsl_hgemm_kernel_name
        names = (name_of(dtype=dtype, out_dtype=out, config=config, has_bias=shape.bias) for config in configs)
        chosen = (self.chosen({"kernelName": name}) for name in names if matches(name, space["kernelName"]))
        return [self.candidate(name, split) for name, split in chosen if split in space["splitK"]]

    def offers(self, shape: Bf16Shape, space: Space, candidate: Candidate) -> bool:
        return self.lists_on_device(shape, space) or super().offers(shape, space, candidate)

    def slices(self, candidate: Candidate) -> int:
        return max(choice_of(candidate)[1], 1)

    def chosen(self, cells: Cells) -> tuple[str, int]:
        name = cells.get("kernelName", "")
        return name, int(found[1]) if (found := _SPLIT_IN_NAME.search(name)) else 1

    def row_findings(self, cells: Cells, shape: Bf16Shape) -> Iterator[Finding]:
        traits = self.kernel_named(cells["kernelName"]).traits
        if "tile_k" not in traits:  # a later release's, which takes any shape or raises
            return
        step = traits["split_k"] * traits["tile_k"]
        if not step or not traits["tile_n"] or shape.n % traits["tile_n"] or shape.k % step:
            yield row_error(f"this FlyDSL kernel needs N to be a multiple of {traits['tile_n']} and K of {step}")


class BpreshuffleFlydsl(_FlydslFamily[EightBitShape]):
    """These are the FP8 kernels, with four waves or eight. None of them splits K."""

    name = "aiter_a8w8_bpreshuffle_flydsl"
    table = BPRESHUFFLE_TABLE
    catalogue = Catalogue("FlyDSL", (PRESHUFFLE, EIGHT_WAVES), _preshuffle_kernels, _preshuffle_kernel_named)
    allowed: Space = {"splitK": range(1)}
    entries = (
        "aiter.ops.flydsl.gemm_kernels:flydsl_preshuffle_gemm_a8",
        "aiter.ops.flydsl.gemm_a8w8_bpreshuffle_8wave:flydsl_8wave_gemm_a8",
    )
    public = "gemm_a8w8_bpreshuffle"
    unknown_kernel_effect = "aiter silently runs a CK kernel"

    def does(self, shape: Shape) -> bool:
        return isinstance(shape, BpreshuffleShape) and not shape.is_int8

    def splits(self, kernel: GemmKernel, shape: EightBitShape) -> Collection[int]:
        instance, fits = kernel.traits
        return (0,) if fits(instance, shape.m, shape.n, shape.k) else ()

    def offers(self, shape: EightBitShape, space: Space, candidate: Candidate) -> bool:
        """Also looks under a newer name, since aiter ships rows that it has not brought up to date."""
        name, split = choice_of(candidate)
        return super().offers(
            shape, space, self.candidate(name if name in self.listing.by_name else _renamed(name), split)
        )

    def unknown_kernel_remedy(self, name: str) -> str:
        return f"write {_renamed(name)}" if _renamed(name) in self.listing.by_name else RETUNE


def _renamed(name: str) -> str:
    """In later releases the LDS stages have moved to the end, and the choice of epilogue is gone."""
    return _OLD_PRESHUFFLE_OPTIONS.sub(r"_\2x\1_", name)
