"""Notes each use of the loader of an engine's own Triton MoE, with the launches that follow from it."""

import functools
import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any

from .hooks import after_import, callers
from .recorder import Recorder, plain

_VLLM, _SGLANG = "vllm.model_executor.layers.fused_moe", "sglang.srt.layers.moe.moe_runner.triton_utils"
_LOADERS = {_VLLM: f"{_VLLM}.fused_moe", _SGLANG: f"{_SGLANG}.fused_moe_triton_config"}
# These launch the kernel with the loader's configuration as it is. Any other caller has kernels or rules of its own.
_PLAIN = ("fused_experts_impl", "TritonExperts", "TritonWNA16Experts", "_prepare_fused_moe_run")
_KERNELS = ("fused_moe_kernel", "fused_moe_kernel_gptq_awq")


class Experts:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._launches: list[dict[str, object]] | None = None  # of the call that is under way
        for package, loader in _LOADERS.items():
            after_import(loader, functools.partial(self._watch, package))

    def _watch(self, package: str, module: Any) -> None:
        if hasattr(module, "try_get_optimal_moe_config"):
            module.try_get_optimal_moe_config = self._loader(package, module.try_get_optimal_moe_config)

    def _loader(self, package: str, load: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(load)

        @functools.wraps(load)
        def loader(*args: Any, **kwargs: Any) -> Any:
            given, frames = signature.bind(*args, **kwargs).arguments, list(callers())
            owners = [frame.f_locals.get("self") for frame in frames]
            caller = type(owners[0]).__name__ if owners[0] is not None else frames[0].f_code.co_name
            objection = f"{caller} reads its file" if caller not in _PLAIN else _objection(package)
            layer = [package.partition(".")[0], given["w2_shape"][0], given["w2_shape"][2], given["dtype"]]
            file = str([*layer, given.get("block_shape"), given.get("per_channel_quant")])
            self._launches = None if objection else []
            call = {"experts": layer[0], "file": file, "tokens": given["M"], "ep": _ranks(owners)}
            if caller not in _PLAIN:  # it may ask outside any step
                self._recorder.note(file, "other_reader")
            self._recorder.add({**call, "objection": objection, "launches": self._launches})
            return load(*args, **kwargs)

        return loader

    def takes(self, kernel: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> bool:
        """Tells whether a launch is one of the two of the call that is under way, and if so notes it."""
        if kernel.__name__ not in _KERNELS or self._launches is None or len(self._launches) == 2:
            return False
        given = {**dict(zip(kernel.__code__.co_varnames, args, strict=False)), **options}
        self._launches.append({name: plain(value) for name, value in given.items() if "desc" not in name})
        return True


def _objection(package: str) -> str:
    """Says why no file of ours would count."""
    if package == _VLLM:
        is_fixed = import_module("vllm.envs").VLLM_BATCH_INVARIANT
    else:
        is_fixed = import_module("sglang.srt.runtime_context").get_exec().deterministic.enable_deterministic_inference
    return "it reads no file in this mode" if is_fixed or import_module(package).get_config() else ""


def _ranks(owners: list[object]) -> int:
    """Returns among how many ranks the layer's experts are shared out."""
    sizes = (
        getattr(getattr(each, "moe_config", each), name, 0) for each in owners for name in ("ep_size", "moe_ep_size")
    )
    return next(filter(None, sizes), 1)
