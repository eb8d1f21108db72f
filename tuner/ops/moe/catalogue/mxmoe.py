"""FlyDSL's mxmoe kernels. aiter keeps no list of their names, so we spell them and ask its parser and its tests."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from itertools import product
from typing import Any

from tuner.aiter.capabilities import MOE_OP
from tuner.ops.catalogue import Catalogue, Source
from tuner.ops.moe.catalogue.flydsl import NAME_PARSERS
from tuner.ops.moe.catalogue.kernel import REFUSALS, MoeKernel, MoeTypes
from tuner.ops.moe.shape import MoeShape

_LAUNCHER = "aiter/ops/flydsl/mxfp4_gemm{stage}_kernels.py"
_SORT_OPS = "aiter/ops/moe_mxfp4_aux.py"
_SORT_SHAPES = "csrc/kernels/mxfp4_moe/moe_aux/codegen/gen_instances.py"
_BLOCKS = (16, 32, 64, 128)
_SWIZZLES = ("", "_xcd2", "_xcd4")
# Every tile divides it, so a kernel that is refused for it is refused for all.
_ROOMY = MoeShape(1, 8192, 1024, 256, 8)


def _kernels(source: Source) -> Iterator[MoeKernel]:
    if not _has_types(source):
        return
    for name in (*_first_names(source), *_second_names(source)):
        if kernel := _kernel_named(source, name):
            yield kernel


def _kernel_named(source: Source, name: str) -> MoeKernel | None:
    stage = 1 if name.startswith("flydsl_mxmoe_g1_") else 2
    if not _has_types(source) or not (params := _params(source, stage, name)):
        return None
    if stage == 1:
        # The first names said nothing of these, and meant the defaults.
        meant = (params.get("a_dtype", "fp4"), params.get("act", "silu"))
        is_wide = "BN" in params or "x256x256" in name
        if meant != (source.types.a, source.types.activation) or not is_wide:
            return None
    try:
        _require_launcher(source, stage, params, _ROOMY)
    except REFUSALS:
        return None
    _has_sort_kernel(source, _ROOMY)  # a list of shapes that cannot be read has to raise now, and not for a row
    require = partial(_require, source, stage, params)
    return MoeKernel(name, stage, "mxmoe", params["BM"], requantises=stage == 1, require=require)


def _has_types(source: Source) -> bool:
    types: MoeTypes = source.types
    has_formats = types.is_mx and types.w == "fp4" and types.a in ("fp4", "fp8") and not types.weighs_first
    return has_formats and types.gfx == "gfx950" and source.tree.capabilities.moe.has_mxmoe


def _first_names(source: Source) -> Iterator[str]:
    is_fp8, activation = source.types.a == "fp8", source.types.activation
    endings = product(
        ("", "_f16in", "_f16in_hpf"),
        ("", "_nt"),
        ("_fp8out" if is_fp8 else "",),
        ("" if activation == "silu" else f"_{activation}",),
        ("", "_bias"),
        ("", "_kw2", "_kw4"),
        _SWIZZLES,
        ("", "_w2"),
    )
    for ending, block_m, width in product(endings, _BLOCKS, (256, 128, 64)):
        yield f"flydsl_mxmoe_g1_a{8 if is_fp8 else 4}w4_{block_m}x{width}x256{''.join(ending)}"


def _second_names(source: Source) -> Iterator[str]:
    """Leaves out `_f4out`, which runs the plain kernel, or else rounds each expert's output to FP4."""
    if source.types.a == "fp4":
        for block_m, ending, swizzle in product(_BLOCKS, ("", "_atomic", "_atomic_nt", "_cshuffle"), _SWIZZLES):
            yield f"flydsl_mxmoe_g2_a4w4_{block_m}x256x256{ending}{swizzle}"


def _params(source: Source, stage: int, name: str) -> Mapping[str, Any] | None:
    parser = f"_parse_mxfp4_g{stage}_kname"
    parse = source.defined(_parsers_file(source), parser)[parser]
    try:
        params: Mapping[str, Any] = parse(name)
    except (ValueError, KeyError):
        return None
    return params


def _parsers_file(source: Source) -> str:
    return NAME_PARSERS if source.tree.path(NAME_PARSERS).is_file() else MOE_OP


def _require(source: Source, stage: int, params: Mapping[str, Any], shape: MoeShape) -> None:
    if stage == 1 and not _has_sort_kernel(source, shape):
        raise NotImplementedError(
            f"mxmoe has no sort kernel for {shape.expert} experts of {shape.model_dim} x {shape.inter_dim}, "
            f"top {shape.topk}"
        )
    _require_launcher(source, stage, params, shape)


def _require_launcher(source: Source, stage: int, params: Mapping[str, Any], shape: MoeShape) -> None:
    test = source.defined(_LAUNCHER.format(stage=stage), "_assert_supported")["_assert_supported"]
    sizes = {"NE": shape.expert, "D_HIDDEN": shape.model_dim, "D_INTER": shape.inter_dim, "topk": shape.topk}
    known = {**params, **sizes}
    test(**{name: known[name] for name in _parameters(test) if name in known})


def _has_sort_kernel(source: Source, shape: MoeShape) -> bool:
    test = "is_mxfp4_moe_shape_supported"
    if test in source.tree.capabilities.code(_SORT_OPS).functions:
        return bool(source.defined(_SORT_OPS, test)[test](shape.expert, shape.model_dim, shape.inter_dim, shape.topk))
    built = source.defined(_SORT_SHAPES, "SHAPES")["SHAPES"]  # the kernels do not depend on inter_dim
    return (shape.expert, shape.model_dim, shape.topk) in {(experts, dim, topk) for experts, dim, _, topk in built}


@cache
def _parameters(function: Callable[..., None]) -> list[str]:
    return list(inspect.signature(function).parameters)


MXMOE = Catalogue(
    "mxmoe",
    (NAME_PARSERS, _LAUNCHER.format(stage="*"), _SORT_OPS, _SORT_SHAPES),
    _kernels,
    _kernel_named,
    prefixes=("flydsl_mxmoe_",),
)
