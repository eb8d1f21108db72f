"""The directories from which aiter loads its compiled modules, and what a build of one depends on.

aiter loads and builds in one directory. Ours hold links to the installed modules, which aiter replaces and never writes
through. This file is copied into deploy/ and runs in the server's Python, so it needs only the standard library.
"""

from __future__ import annotations

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

VARIABLE = "AITER_JIT_DIR"
SOURCES = (
    *("aiter/_version.py", "aiter/jit/optCompilerConfig.json"),
    *("csrc/ck*/**/*", "csrc/opus_gemm/**/*", "csrc/include/*", "csrc/pybind/*"),
)
_INSTALLED = "installed"  # a link, in each of our directories, to the one that it stands in for
_FROM_TABLE = "from-table"  # a file there, of the modules that aiter is to build from the tables in force


def short_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def digest(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.is_file())).hexdigest()[:16]


def cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "aiter-tuner"


def loaded_directory(root: Path, variables: Mapping[str, str] = os.environ) -> Path:
    """Returns the directory from which the aiter in `root` loads modules, under these variables."""
    return Path(variables.get(VARIABLE) or root / "aiter/jit").absolute()


def installed_directory(root: Path, variables: Mapping[str, str] = os.environ) -> Path:
    """Returns the directory from which it would load them without us."""
    link = loaded_directory(root, variables) / _INSTALLED
    return Path(os.readlink(link)) if link.is_symlink() else link.parent


def without_ours(variables: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables as they were before AITER_JIT_DIR named a directory of ours, if it does."""
    link = Path(variables.get(VARIABLE) or os.devnull, _INSTALLED)
    if not link.is_symlink():
        return dict(variables)
    others, installed = {name: value for name, value in variables.items() if name != VARIABLE}, Path(os.readlink(link))
    return others if (installed / "core.py").is_file() else {**others, VARIABLE: str(installed)}


def modules_in(directory: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(directory.glob("*.so")) if path.is_file()}


def link_modules(directory: Path, modules: Mapping[str, Path], installed: Path) -> None:
    """Fills a directory of ours. Several processes may do so at once, while others build in it."""
    directory.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (directory / _INSTALLED).symlink_to(installed)
    for link in directory.glob("*.so"):
        if not link.exists():  # aiter would not remove it, and copy its build to where it points
            link.unlink(missing_ok=True)
    for name, path in modules.items():
        if not any((directory / "build" / begun).exists() for begun in (name, f"lock_{name}")):
            with suppress(FileExistsError):
                (directory / f"{name}.so").symlink_to(path.resolve())


def leave_to_build(directory: Path, names: Iterable[str]) -> None:
    (directory / _FROM_TABLE).write_text(" ".join(sorted(names)))


def left_to_build(directory: Path) -> frozenset[str]:
    path = directory / _FROM_TABLE
    return frozenset(path.read_text().split() if path.is_file() else ())


def aiter_build(root: Path) -> str:
    """Returns a short text that changes with the sources of aiter's GEMM and MoE modules."""
    paths = (path for pattern in SOURCES for base in (root, root / "aiter_meta") for path in sorted(base.glob(pattern)))
    return digest(path for path in paths if path.suffix != ".pyc")


def rocm_build() -> str:
    """Returns a short text that changes with ROCm, hipBLASLt, torch or Python."""
    spec = importlib.util.find_spec("torch")
    torch, rocm = Path(spec.origin).parent if spec and spec.origin else Path(os.devnull), _rocm_home()
    folders = (torch / "lib", rocm / "lib", *sorted(torch.parent.glob("_rocm_sdk_*/lib")))
    libraries = (path for folder in folders for path in sorted(folder.glob("libhipblaslt.so*")) if path.is_file())
    sizes = [(path.resolve().name, path.stat().st_size) for path in libraries]
    return short_digest(digest([torch / "version.py", rocm / ".info/version"]), sizes, sys.implementation.cache_tag)


def gpu() -> tuple[str, int] | None:
    """Returns the architecture and the CU count of this shell's first GPU, from `rocminfo` as aiter takes them."""
    tool = shutil.which("rocminfo") or _rocm_home() / "bin/rocminfo"
    try:
        agents = subprocess.run([tool], capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    found = re.search(r"Name:\s*(gfx\w+).*?Compute Unit:\s*(\d+)", agents, re.DOTALL)
    return (found[1], int(found[2])) if found else None


def _rocm_home() -> Path:
    return Path(os.environ.get("ROCM_HOME") or os.environ.get("ROCM_PATH") or "/opt/rocm")
