"""FlyDSL's general stage kernels."""

from collections.abc import Iterator, Mapping
from typing import Any

from tuner.ops.catalogue import Catalogue, Source
from tuner.ops.moe.catalogue.kernel import MoeKernel, MoeTypes

_KERNELS = "aiter/ops/flydsl/moe_kernels.py"
NAME_PARSERS = "aiter/ops/flydsl/mxfp4_kname.py"
_MX_PAIRS = (("fp4", "fp4"), ("fp8", "fp4"), ("fp8", "fp8"))
Params = Mapping[str, Any]


def _general_kernels(source: Source) -> Iterator[MoeKernel]:
    if not _general_has_types(source):
        return
    is_a16 = source.types.a == "bf16"
    for name, params in _general_list(source, 1).items() if source.tree.capabilities.moe.has_flydsl_first_stage else ():
        if is_a16 and params["tile_n"] * params.get("k_wave", 1) < 64:  # too narrow for its waves: writes nothing
            continue
        kernel = _first(name, params)
        if not kernel.splits or is_a16:  # a split MX kernel finishes only through its requantising epilogue
            yield kernel
        endings = () if is_a16 else (source.types.a, "fq")
        if fused := next((f"{name}_{ending}" for ending in endings if _parsed(source, f"{name}_{ending}")), None):
            yield _first(fused, params, requantises=True)
    for name, params in _general_list(source, 2).items():
        if is_a16 and params["tile_n"] > 128:  # too large for the LDS
            continue
        yield _second(name, "flydsl", params["tile_m"], params)
        if not is_a16 and _parsed(source, doubled := f"{name}_sbm{2 * params['tile_m']}"):
            yield _second(doubled, "flydsl", 2 * params["tile_m"], params)


def _parsed(source: Source, name: str) -> Params | None:
    params: Params | None = source.defined(_KERNELS, "get_flydsl_kernel_params")["get_flydsl_kernel_params"](name)
    return params


def _general_kernel_named(source: Source, name: str) -> MoeKernel | None:
    params = _parsed(source, name) if source.tree.capabilities.moe.has_flydsl else None
    if not params or (params["a_dtype"], params["b_dtype"]) != (source.types.a, source.types.w):
        return None
    if params["stage"] == 1:
        return _first(name, params, requantises=params["out_dtype"] in ("fp4", "fp8"))
    return _second(name, "flydsl", params.get("sort_block_m") or params["tile_m"], params)


def _general_has_types(source: Source) -> bool:
    types: MoeTypes = source.types
    if not types.is_mx or not source.tree.capabilities.moe.has_flydsl:
        return False
    if types.activation != "silu" and types.activation.title() not in source.tree.capabilities.moe.activations:
        return False  # as for GELU, in whose place it would compute SiLU
    if (types.a, types.w) == ("bf16", "int4"):
        return source.tree.capabilities.moe.has_flydsl_int4
    if (types.a, types.w) == ("bf16", "fp4"):
        return types.activation == "situv2"
    if types.w == "fp8" and not source.tree.capabilities.moe.has_flydsl_mxfp8:
        return False
    return types.gfx == "gfx950" and (types.a, types.w) in _MX_PAIRS


def _general_list(source: Source, stage: int) -> Mapping[str, Params]:
    is_int4 = source.types.w == "int4"
    name = f"get_flydsl_stage{stage}_kernels{'_int4_bf16' if is_int4 else ''}"
    formats = ("bf16",) if is_int4 else (source.types.a, source.types.w, "bf16")
    kernels: Mapping[str, Params] = source.defined(_KERNELS, name)[name](*formats)
    return kernels


def _layout_kernels(source: Source) -> Iterator[MoeKernel]:
    """Yields second stages that read the intermediate rows in sorted order."""
    if not _layout_has_types(source):
        return
    kernels = source.defined(_KERNELS, "get_flydsl_stage2_v2_kernels")["get_flydsl_stage2_v2_kernels"]
    for block_m in (16, 32, 64, 128):
        for name, params in kernels(source.types.a, source.types.w, "bf16", block_m).items():
            yield _second(name, "flydsl_layout", block_m, params)


def _layout_kernel_named(source: Source, name: str) -> MoeKernel | None:
    if not _layout_has_types(source):
        return None
    params = source.defined(NAME_PARSERS, "parse_flydsl_v2_gemm2_kernel")["parse_flydsl_v2_gemm2_kernel"](name)
    if not params or params["b_dtype"] != source.types.w:
        return None
    return _second(name, "flydsl_layout", params["sort_block_m"] or params["tile_m"], params)


def _layout_has_types(source: Source) -> bool:
    types: MoeTypes = source.types
    has_formats = types.is_mx and (types.a, types.w) in _MX_PAIRS and not types.weighs_first
    return has_formats and types.gfx == "gfx950" and source.tree.capabilities.moe.has_flydsl_layout


def _first(name: str, params: Params, requantises: bool = False) -> MoeKernel:
    splits = params.get("k_batch", 1)
    depth = params["tile_k"] * splits * params.get("k_wave", 1)
    return MoeKernel(name, 1, "flydsl", params["tile_m"], depth, params["tile_n"], requantises, splits > 1)


def _second(name: str, kind: str, block_m: int, params: Params) -> MoeKernel:
    return MoeKernel(name, 2, kind, block_m, params["tile_n"], params["tile_k"])


FLYDSL = Catalogue(
    "FlyDSL", (_KERNELS,), _general_kernels, _general_kernel_named, prefixes=("flydsl_moe1_", "flydsl_moe2_a")
)
FLYDSL_LAYOUT = Catalogue(
    "FlyDSL layout", (_KERNELS, NAME_PARSERS), _layout_kernels, _layout_kernel_named, prefixes=("flydsl_moe2_layout_",)
)
