"""aiter's compiled modules, as they lie on the disk.

A module holds only the kernels that its build was given. aiter builds one only where its file is missing.
"""

import hashlib
import mmap
import os
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from tuner.aiter.tree import AiterTree


def jit_directory(tree: AiterTree) -> Path:
    """Returns the directory in which aiter keeps its compiled modules."""
    if chosen := os.environ.get("AITER_JIT_DIR"):
        return Path(chosen)
    own, copy = tree.path("aiter/jit"), Path.home() / ".aiter/jit"
    return copy if copy.is_dir() and not os.access(own, os.W_OK) else own


@dataclass(frozen=True)
class Module:
    """This is the compiled module that has to hold a row's kernel."""

    pattern: str  # of its file's name, without the suffix
    kernel: str = ""  # the name that it finds the kernel by; empty where it goes by a shape or a number

    def files(self, tree: AiterTree) -> list[Path]:
        return [path for path in sorted(jit_directory(tree).glob(f"{self.pattern}.so")) if path.is_file()]

    def names(self, tree: AiterTree, prefix: str) -> frozenset[str] | None:
        """Returns the kernel names with this prefix that it holds, or None where it has not been built."""
        files = self.files(tree)
        return frozenset().union(*(_names(*_state(path), prefix) for path in files)) if files else None

    def lacks_kernel(self, tree: AiterTree) -> bool:
        """Tells whether it goes by names, is built, and was built without this one."""
        names = self.names(tree, self.kernel.partition("_")[0]) if self.kernel else None
        return names is not None and self.kernel not in names

    def digest(self, tree: AiterTree) -> str:
        """Returns a short text that tells one build from another."""
        return " ".join(_digest(*_state(path)) for path in self.files(tree)) or "not built"


def _state(path: Path) -> tuple[Path, int, int]:
    state = path.stat()
    return path, state.st_size, state.st_mtime_ns


@lru_cache(maxsize=64)
def _names(path: Path, size: int, changed_ns: int, prefix: str) -> frozenset[str]:
    if not size:
        return frozenset()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return frozenset(name.decode() for name in re.findall(re.escape(prefix.encode()) + rb"\w+", content))


@lru_cache(maxsize=64)
def _digest(path: Path, size: int, changed_ns: int) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**24):
            digest.update(block)
    return digest.hexdigest()[:10]
