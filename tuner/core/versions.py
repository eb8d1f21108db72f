"""The versions of the libraries that a measurement depends on, read without importing them."""

from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from tuner import __version__
from tuner.aiter.definitions import load_definitions
from tuner.aiter.tree import AiterTree
from tuner.support.errors import SetupError

OLDEST_TORCH = Version("2.9")
# For our GEMM and MoE kernels and for compiling ahead. The quantiser, which aiter's native kernels need, runs on 3.4.
OLDEST_TRITON = Version("3.6")


def too_old_triton(versions: Mapping[str, str]) -> str | None:
    """Says why Triton kernels cannot be tuned with these versions."""
    if _is_older(versions.get("triton", ""), OLDEST_TRITON):
        return f"needs Triton {OLDEST_TRITON} or later, and this is {versions['triton']}"
    return None


def require_torch() -> None:
    """Raises SetupError unless torch and Triton are there to measure with. Installing us brings neither."""
    on_amd = "On an AMD GPU, work in a ROCm image."
    if not find_spec("torch"):
        raise SetupError(f"measuring needs torch, which is not installed. {on_amd} Elsewhere, add the extra [torch]")
    if _is_older(found := installed_versions(None).get("torch", ""), OLDEST_TORCH):
        raise SetupError(f"measuring needs torch {OLDEST_TORCH} or later, and this is {found}")
    if not find_spec("triton"):
        raise SetupError(f"measuring needs Triton, which is not installed. {on_amd} Elsewhere, install PyPI's")


def _is_older(found: str, oldest: Version) -> bool:
    """A build from before a release counts as that release, and one whose version cannot be read as new."""
    try:
        return Version(found).release < oldest.release
    except InvalidVersion:
        return False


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
