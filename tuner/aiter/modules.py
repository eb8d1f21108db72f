"""aiter's compiled modules, as they lie on the disk.

A module holds only the kernels that its build was given. aiter builds one only where its file is missing.
"""

import mmap
import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path

from tuner.aiter import jit
from tuner.aiter.tree import AiterTree


class FoundBy(Enum):
    NAME = auto()  # which shows in the module's file
    NUMBER = auto()
    SHAPE = auto()  # by a map that is compiled in, so that the module silently runs what its build's table said


@dataclass(frozen=True)
class Module:
    """This is what a row needs of a compiled module."""

    pattern: str  # of its file's name, without the suffix
    kernel: str  # as a build takes it from the row
    found_by: FoundBy = FoundBy.NAME
    is_stock: bool = True  # whether a build from aiter's own tables holds it
    follows_table: bool = True  # whether a build from another table would hold other kernels

    def files(self, tree: AiterTree) -> list[Path]:
        """Returns those that are installed."""
        return _files(jit.installed_directory(tree.root), self.pattern)

    def is_held(self, tree: AiterTree) -> bool:
        """Tells whether the installed module has the kernel. Where its file cannot show that, its source does."""
        if self.found_by is FoundBy.NAME and (files := self.files(tree)):
            return self.kernel in _names_in(files, self.kernel.partition("_")[0])
        return self.is_stock

    def is_missing_here(self, tree: AiterTree) -> bool:
        """Tells whether the module that this process loads was built without the kernel."""
        files = _files(jit.loaded_directory(tree.root), self.pattern)
        return bool(files) and self.kernel not in _names_in(files, self.kernel.partition("_")[0])


def installed_names(tree: AiterTree, pattern: str, prefix: str) -> frozenset[str] | None:
    """Returns the kernel names with this prefix that a module holds, or None where it has not been built."""
    files = _files(jit.installed_directory(tree.root), pattern)
    return _names_in(files, prefix) if files else None


def architectures(path: Path) -> set[str]:
    """Returns those that a module is seen to hold code for."""
    return {target.rpartition("-")[2] for target in _names_in([path], "amdhsa--gfx")}


def _files(directory: Path, pattern: str) -> list[Path]:
    paths = sorted(directory.glob(f"{pattern}.so")) if "*" in pattern else [directory / f"{pattern}.so"]
    return [path for path in paths if path.is_file()]


def _names_in(files: list[Path], prefix: str) -> frozenset[str]:
    found = [_names(path, path.stat().st_size, path.stat().st_mtime_ns, prefix) for path in files]
    return found[0] if len(found) == 1 else frozenset().union(*found)


@lru_cache(maxsize=64)
def _names(path: Path, size: int, changed_ns: int, prefix: str) -> frozenset[str]:
    if not size:
        return frozenset()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return frozenset(name.decode() for name in re.findall(re.escape(prefix.encode()) + rb"\w+", content))
