"""Limits what an engine takes from Hugging Face's hub."""

import functools
from collections.abc import Callable
from typing import Any

from .hooks import after_import

_WANTED = ["*config*.json", "params.json", "*.py"]
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx")


def fetch_only_configs() -> None:
    def limit_snapshots(module: Any) -> None:
        module.snapshot_download = _only_configs(module.snapshot_download)

    def refuse_weights(module: Any) -> None:
        module.hf_hub_download = _no_weights(module.hf_hub_download)

    after_import("huggingface_hub._snapshot_download", limit_snapshots)
    after_import("huggingface_hub.file_download", refuse_weights)


def _only_configs(download: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(download)(lambda *args, **options: download(*args, **options | {"allow_patterns": _WANTED}))


def _no_weights(download: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(download)
    def fetch(repo_id: str, filename: str, **options: Any) -> Any:
        if filename.endswith(_WEIGHTS):
            raise OSError(f"{filename} holds weights, which aiter-tuner does not fetch")
        return download(repo_id, filename, **options)

    return fetch


def run_remote_code(is_trusted: bool) -> None:
    """Holds the engine to the command's word, even where it would trust a model by itself."""

    def refuse(*args: object, **kwargs: object) -> None:
        raise ValueError("this model needs its own code to be run, and the command has no --trust-remote-code")

    if not is_trusted:
        after_import("transformers.dynamic_module_utils", lambda module: setattr(module, "get_class_in_module", refuse))
