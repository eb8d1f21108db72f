"""FlyDSL's general stage kernels."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

from tuner.ops.moe.catalogue.kernel import Kernel, Source

_KERNELS = "aiter/ops/flydsl/moe_kernels.py"
NAME_PARSERS = "aiter/ops/flydsl/mxfp4_kname.py"
_MX_PAIRS = (("fp4", "fp4"), ("fp8", "fp4"), ("fp8", "fp8"))
Params = Mapping[str, Any]


class FlyDsl(Source):
    label = "FlyDSL"
    prefixes = ("flydsl_moe1_", "flydsl_moe2_a")
    files = (_KERNELS,)

    def listed(self) -> Iterator[Kernel]:
        if not self._has_types():
            return
        suffixes = self.defined(_KERNELS, "_SUFFIX_RE")
        endings = suffixes["_SUFFIX_RE"].groupindex if suffixes else {}
        is_a16 = self.types.a == "bf16"
        fused = next((f"_{ending}" for ending in (self.types.a, "fq") if ending in endings and not is_a16), None)
        for name, params in self._list(1).items() if self.dispatches("_flydsl_stage1_wrapper") else ():
            if is_a16 and params["tile_n"] * params.get("k_wave", 1) < 64:  # too narrow for its waves: writes nothing
                continue
            kernel = _first(name, params)
            if not kernel.splits or is_a16:  # a split MX kernel finishes only through its requantising epilogue
                yield kernel
            if fused:
                yield _first(name + fused, params, requantises=True)
        for name, params in self._list(2).items():
            if is_a16 and params["tile_n"] > 128:  # too large for the LDS
                continue
            yield _second(name, "flydsl", params["tile_m"], params)
            if "sbm" in endings and not is_a16:
                yield _second(f"{name}_sbm{2 * params['tile_m']}", "flydsl", 2 * params["tile_m"], params)

    def parsed(self, name: str) -> Kernel | None:
        found = self.defined(_KERNELS, "get_flydsl_kernel_params", "_register_all_configs")
        if "_register_all_configs" not in found:
            return None
        _once(found["_register_all_configs"])
        params = found["get_flydsl_kernel_params"](name)
        if not params or (params["a_dtype"], params["b_dtype"]) != (self.types.a, self.types.w):
            return None
        if params["stage"] == 1:
            return _first(name, params, requantises=params["out_dtype"] in ("fp4", "fp8"))
        return _second(name, "flydsl", params.get("sort_block_m") or params["tile_m"], params)

    def _has_types(self) -> bool:
        types = self.types
        if not types.is_mx or not self.dispatches("flydsl_") or types.activation == "gelu":  # it would compute SiLU
            return False
        if types.activation != "silu" and not self.dispatches(rf"ActivationType\.{types.activation.title()}"):
            return False
        if (types.a, types.w) == ("bf16", "int4"):
            return self.dispatches("a16wi4")
        if (types.a, types.w) == ("bf16", "fp4"):
            return types.activation == "situv2"
        if types.w == "fp8" and not self.dispatches("mxfp8"):
            return False
        return types.gfx == "gfx950" and (types.a, types.w) in _MX_PAIRS

    def _list(self, stage: int) -> Mapping[str, Params]:
        is_int4 = self.types.w == "int4"
        name = f"get_flydsl_stage{stage}_kernels{'_int4_bf16' if is_int4 else ''}"
        formats = ("bf16",) if is_int4 else (self.types.a, self.types.w, "bf16")
        kernels: Mapping[str, Params] = self.defined(_KERNELS, name)[name](*formats)
        return kernels


class FlyDslLayout(Source):
    """Second stages that read the intermediate rows in sorted order."""

    label = "FlyDSL layout"
    prefixes = ("flydsl_moe2_layout_",)
    files = (_KERNELS, NAME_PARSERS)

    def listed(self) -> Iterator[Kernel]:
        if not self._has_types():
            return
        kernels = self.defined(_KERNELS, "get_flydsl_stage2_v2_kernels")["get_flydsl_stage2_v2_kernels"]
        for block_m in (16, 32, 64, 128):
            for name, params in kernels(self.types.a, self.types.w, "bf16", block_m).items():
                yield _second(name, "flydsl_layout", block_m, params)

    def parsed(self, name: str) -> Kernel | None:
        if not self._has_types():
            return None
        params = self.defined(NAME_PARSERS, "parse_flydsl_v2_gemm2_kernel")["parse_flydsl_v2_gemm2_kernel"](name)
        if not params or params["b_dtype"] != self.types.w:
            return None
        return _second(name, "flydsl_layout", params["sort_block_m"] or params["tile_m"], params)

    def _has_types(self) -> bool:
        types = self.types
        has_formats = types.is_mx and (types.a, types.w) in _MX_PAIRS and not types.weighs_first
        return has_formats and types.gfx == "gfx950" and self.dispatches("flydsl_moe2_layout_")


def _first(name: str, params: Params, requantises: bool = False) -> Kernel:
    splits = params.get("k_batch", 1)
    depth = params["tile_k"] * splits * params.get("k_wave", 1)
    return Kernel(name, 1, "flydsl", params["tile_m"], depth, params["tile_n"], requantises, splits > 1)


def _second(name: str, kind: str, block_m: int, params: Params) -> Kernel:
    return Kernel(name, 2, kind, block_m, params["tile_n"], params["tile_k"])


@cache
def _once(register: Callable[[], None]) -> None:
    register()
