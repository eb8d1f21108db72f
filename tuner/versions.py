"""The versions of the libraries that a measurement depends on, read without importing them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tuner import __version__
from tuner.aiter.definitions import load_definitions
from tuner.aiter.tree import AiterTree

# For our GEMM and MoE kernels and for compiling ahead. The quantiser, which aiter's native kernels need, runs on 3.4.
OLDEST_TRITON = (3, 6)


def too_old_triton(versions: Mapping[str, str]) -> str | None:
    """Why Triton kernels cannot be tuned with these versions."""
    found = re.match(r"(\d+)\.(\d+)", versions.get("triton", ""))
    if found and (int(found[1]), int(found[2])) < OLDEST_TRITON:
        return f"needs Triton {'.'.join(map(str, OLDEST_TRITON))} or later, and this is {versions['triton']}"
    return None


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
