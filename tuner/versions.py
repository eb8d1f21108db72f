"""The versions of the libraries that a measurement depends on, read without importing them."""

from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tuner import __version__
from tuner.aiter.definitions import load_definitions
from tuner.aiter.tree import AiterTree


def installed_versions(tree: AiterTree | None) -> dict[str, str]:
    # Triton's distribution has several names, so its metadata is no guide.
    torch, triton = _defined("torch", "version.py"), _defined("triton", "__init__.py")
    found = {
        "aiter-tuner": __version__,
        "aiter": tree and tree.version(),
        "rocm": torch.get("hip"),
        "cuda": torch.get("cuda"),
        "torch": torch.get("__version__"),
        "triton": triton.get("__version__"),
    }
    with suppress(PackageNotFoundError):
        found["flydsl"] = version("flydsl")
    return {name: str(value) for name, value in found.items() if value}


def _defined(package: str, file_name: str) -> dict[str, Any]:
    spec = find_spec(package)
    if not spec or not spec.origin:
        return {}
    return load_definitions(Path(spec.origin).with_name(file_name), ["__version__", "hip", "cuda"])
