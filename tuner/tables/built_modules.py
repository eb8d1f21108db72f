"""modules/: the compiled modules of aiter's that a run has built, since the installed ones lack a winner's kernel."""

import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from tuner.support.files import write_text

DIRECTORY = "modules"
_ABOUT = "module.json"


class About(BaseModel, frozen=True):
    """Says what a module was built for, and from which rows."""

    format: Literal[1] = 1
    name: str
    gfx: str
    cu_num: int
    aiter: str  # see jit.aiter_build
    rocm: str  # see jit.rocm_build
    kernels: tuple[str, ...]  # see Module.kernel
    added: tuple[str, ...]  # those of them that a build from aiter's own tables lacks
    size: int

    def is_like(self, other: "About") -> bool:
        """Tells whether the two differ only in the rows that they were built from."""
        made_for = {"name", "gfx", "cu_num", "aiter", "rocm"}
        return self.model_dump(include=made_for) == other.model_dump(include=made_for)


@dataclass(frozen=True)
class BuiltModule:
    about: About
    folder: Path

    @property
    def path(self) -> Path:
        return self.folder / f"{self.about.name}.so"


def read_modules(directory: Path) -> tuple[BuiltModule, ...]:
    """Passes over a damaged one, whose rows are then left out until it is built again."""
    found = []
    for path in sorted(directory.glob(f"{DIRECTORY}/*/{_ABOUT}")):
        try:
            module = BuiltModule(About.model_validate_json(path.read_bytes()), path.parent)
            found += [module] if module.path.stat().st_size == module.about.size else []
        except (ValidationError, OSError):
            continue
    return tuple(found)


@dataclass(frozen=True)
class ModulesIn:
    """These are a directory's modules as they are now. Few rows need one, so they are read only when asked for."""

    directory: Path

    def __iter__(self) -> Iterator[BuiltModule]:
        return iter(read_modules(self.directory))


def add_module(directory: Path, about: About, content: bytes) -> None:
    """Each build gets a folder of its own, so that the one that is deployed stays until another is."""
    name = hashlib.sha256(about.model_dump_json().encode() + content).hexdigest()[:16]
    module = BuiltModule(about, directory / DIRECTORY / name)
    module.folder.mkdir(parents=True, exist_ok=True)
    module.path.unlink(missing_ok=True)  # a server may have it open
    module.path.write_bytes(content)
    write_text(module.folder / _ABOUT, json.dumps(about.model_dump(), indent=1) + "\n")


def copy_modules(directory: Path, modules: Iterable[BuiltModule]) -> None:
    """Brings in those that lie in another directory."""
    for module in modules:
        if not (folder := directory / DIRECTORY / module.folder.name).exists():
            shutil.copytree(module.folder, folder, copy_function=os.link)


def remove_modules(modules: Collection[BuiltModule]) -> None:
    for module in modules:
        shutil.rmtree(module.folder, ignore_errors=True)
