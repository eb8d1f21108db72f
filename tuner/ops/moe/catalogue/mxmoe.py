"""FlyDSL's mxmoe kernels. aiter keeps no list of their names, so we spell them and ask its parser and its tests."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property, partial
from itertools import product
from typing import Any

from tuner.ops.moe.catalogue.flydsl import NAME_PARSERS
from tuner.ops.moe.catalogue.kernel import REFUSALS, Kernel, Source
from tuner.ops.moe.shape import MOE_OP, MoeShape

_LAUNCHER = "aiter/ops/flydsl/mxfp4_gemm{stage}_kernels.py"
_SORT_OPS = "aiter/ops/moe_mxfp4_aux.py"
_SORT_SHAPES = "csrc/kernels/mxfp4_moe/moe_aux/codegen/gen_instances.py"
_BLOCKS = (16, 32, 64, 128)
_SWIZZLES = ("", "_xcd2", "_xcd4")
# Every tile divides it, so a kernel that is refused for it is refused for all.
_ROOMY = MoeShape(1, 8192, 1024, 256, 8)


class Mxmoe(Source):
    label = "mxmoe"
    prefixes = ("flydsl_mxmoe_",)
    files = (NAME_PARSERS, _LAUNCHER.format(stage="*"), _SORT_OPS, _SORT_SHAPES)

    def listed(self) -> Iterator[Kernel]:
        if not self._has_types():
            return
        for name in (*self._first_names(), *self._second_names()):
            if kernel := self.parsed(name):
                yield kernel

    def parsed(self, name: str) -> Kernel | None:
        stage = 1 if name.startswith("flydsl_mxmoe_g1_") else 2
        if not self._has_types() or not (params := self._params(stage, name)):
            return None
        if stage == 1:
            # The first names said nothing of these, and meant the defaults.
            meant = (params.get("a_dtype", "fp4"), params.get("act", "silu"))
            is_wide = "BN" in params or "x256x256" in name
            if meant != (self.types.a, self.types.activation) or not is_wide:
                return None
        try:
            self._require_launcher(stage, params, _ROOMY)
        except REFUSALS:
            return None
        self._has_sort_kernel(_ROOMY)  # a list of shapes that cannot be read has to raise now, and not for a row
        require = partial(self._require, stage, params)
        return Kernel(name, stage, "mxmoe", params["BM"], requantises=stage == 1, require=require)

    def _has_types(self) -> bool:
        types = self.types
        has_formats = types.is_mx and types.w == "fp4" and types.a in ("fp4", "fp8") and not types.weighs_first
        return has_formats and types.gfx == "gfx950" and self.dispatches("_is_mxfp4_kname")

    def _first_names(self) -> Iterator[str]:
        is_fp8, activation = self.types.a == "fp8", self.types.activation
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

    def _second_names(self) -> Iterator[str]:
        """Without `_f4out`, which runs the plain kernel, or else rounds each expert's output to FP4."""
        if self.types.a == "fp4":
            for block_m, ending, swizzle in product(_BLOCKS, ("", "_atomic", "_atomic_nt", "_cshuffle"), _SWIZZLES):
                yield f"flydsl_mxmoe_g2_a4w4_{block_m}x256x256{ending}{swizzle}"

    def _params(self, stage: int, name: str) -> Mapping[str, Any] | None:
        parser = f"_parse_mxfp4_g{stage}_kname"
        parse = self.defined(self._parsers_file, parser)[parser]
        try:
            params: Mapping[str, Any] = parse(name)
        except (ValueError, KeyError):
            return None
        return params

    @cached_property
    def _parsers_file(self) -> str:
        return NAME_PARSERS if self.tree.path(NAME_PARSERS).is_file() else MOE_OP

    def _require(self, stage: int, params: Mapping[str, Any], shape: MoeShape) -> None:
        if stage == 1 and not self._has_sort_kernel(shape):
            raise NotImplementedError(
                f"mxmoe has no sort kernel for {shape.expert} experts of {shape.model_dim} x {shape.inter_dim}, "
                f"top {shape.topk}"
            )
        self._require_launcher(stage, params, shape)

    def _require_launcher(self, stage: int, params: Mapping[str, Any], shape: MoeShape) -> None:
        test = self.defined(_LAUNCHER.format(stage=stage), "_assert_supported")["_assert_supported"]
        sizes = {"NE": shape.expert, "D_HIDDEN": shape.model_dim, "D_INTER": shape.inter_dim, "topk": shape.topk}
        known = {**params, **sizes}
        test(**{name: known[name] for name in _parameters(test) if name in known})

    def _has_sort_kernel(self, shape: MoeShape) -> bool:
        test = "is_mxfp4_moe_shape_supported"
        if self.dispatches(test):
            return bool(self.defined(_SORT_OPS, test)[test](shape.expert, shape.model_dim, shape.inter_dim, shape.topk))
        built = self.defined(_SORT_SHAPES, "SHAPES")["SHAPES"]  # the kernels do not depend on inter_dim
        return (shape.expert, shape.model_dim, shape.topk) in {(experts, dim, topk) for experts, dim, _, topk in built}


@cache
def _parameters(function: Callable[..., None]) -> list[str]:
    return list(inspect.signature(function).parameters)
