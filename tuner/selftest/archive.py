"""The archive for a bug report. It holds only what bears on kernels, and no secret that we can recognise."""

import os
import platform
import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

_RELEVANT = re.compile(r"(AITER|FLYDSL|TRITON|HIP|HSA|ROCM|ROCR|GPU|PYTORCH)_\w+|CUDA_VISIBLE_DEVICES")
_SECRET = re.compile(r"TOKEN|SECRET|PASS|CREDENTIAL|AUTH|COOKIE|KEY", re.IGNORECASE)
_SHORTEST_SECRET = 8  # blotting out every "1" or "true" would spoil the log
_URL_LOGIN = re.compile(r"(?<=://)[^/\s@]+@")
_LIBRARIES = ("numpy", "optuna", "pandas", "pydantic", "scipy", "typer")
_LEFT_OUT = ("deploy", "state")  # mostly aiter's own rows, and what trials.csv says again


def surroundings() -> dict[str, Any]:
    libraries = {}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            libraries[name] = version(name)
    variables = {
        name: value for name, value in sorted(os.environ.items()) if _RELEVANT.fullmatch(name) and not _is_secret(name)
    }
    return {
        "system": platform.platform(),
        "python": platform.python_version(),
        "libraries": libraries,
        "variables": variables,
    }


def write_archive(path: Path, texts: Mapping[str, str], directory: Path) -> None:
    """Archives these texts, and the files of the run's directory."""
    files = {
        str(file.relative_to(directory)): file.read_text(errors="replace")
        for file in sorted(directory.rglob("*"))
        if file.is_file() and file.relative_to(directory).parts[0] not in _LEFT_OUT
    }
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in {**texts, **files}.items():
            archive.writestr(name, _without_secrets(text).encode(errors="backslashreplace"))


def _is_secret(name: str) -> bool:
    return bool(_SECRET.search(name.replace("BYPASS", "")))


def _without_secrets(text: str) -> str:
    """A worker may print anything, its whole environment too."""
    secrets = (value for name, value in os.environ.items() if _is_secret(name) and len(value) >= _SHORTEST_SECRET)
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "[secret]")
    return _URL_LOGIN.sub("[secret]@", text)
