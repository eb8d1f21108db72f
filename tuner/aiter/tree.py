"""An aiter installation or checkout, read without importing it."""

import hashlib
import importlib.util
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from packaging.version import InvalidVersion, Version

from tuner.aiter import capabilities, jit
from tuner.aiter.capabilities import Capabilities
from tuner.aiter.definitions import load_definitions
from tuner.aiter.known_faults import known_faults
from tuner.support.errors import InputError

TRITON_CONFIGS = "aiter/ops/triton/configs"
LANDMARK = "aiter/fused_moe.py"  # PyPI's "aiter" is an unrelated package, and has none
_TRITON = {"triton": SimpleNamespace(cdiv=lambda a, b: -(-a // b))}  # as far as the rules that we run use it
# The digest of these files is part of the names of stored studies, so the list must never change.
_VERSIONED = (
    "aiter/ops/gemm_op_a4w4.py",
    "aiter/fused_moe.py",
    "aiter/_version.py",
    "aiter/ops/flydsl/moe_kernels.py",
    "aiter/ops/flydsl/mxfp4_gemm*_kernels.py",
    "aiter/ops/triton/**/gemm_a*wfp4.py",
    "csrc/ck_gemm_a4w4_blockscale/**/*",
    "csrc/ck_gemm_moe_2stages_codegen/*",
    "hsa/gfx950/f4gemm/*",
)


@dataclass(frozen=True)
class AiterTree:
    root: Path  # holds aiter/
    observed: frozenset[tuple[str, bool]] = frozenset()  # the answers of a process that has imported it

    @classmethod
    def installed(cls) -> "AiterTree | None":
        spec = importlib.util.find_spec("aiter")
        roots = [Path(package).parent for package in (spec and spec.submodule_search_locations) or ()]
        return next((cls(root) for root in roots if (root / LANDMARK).is_file()), None)

    @classmethod
    def at(cls, directory: Path | None) -> "AiterTree | None":
        """Returns the tree that `--aiter` names, or else the installed one."""
        if directory is None:
            return cls.installed()
        for root in (directory.resolve(), directory.resolve().parent):
            if (root / LANDMARK).is_file():
                return cls(root)
        raise InputError(f"{directory}: not an aiter source tree (it has no {LANDMARK}); name a checkout of ROCm/aiter")

    def path(self, relative: str) -> Path:
        return self._base(relative) / relative

    def _base(self, relative: str) -> Path:
        """Returns the directory that holds `relative`. Wheels keep csrc/ and hsa/ under aiter_meta/."""
        meta = self.root / "aiter_meta"
        return meta if (meta / relative.partition("/")[0]).is_dir() else self.root

    @property
    def capabilities(self) -> Capabilities:
        return _capabilities(self)

    def texts(self, pattern: str) -> dict[str, str]:
        """Returns the text of each file that matches, by its path in the tree."""
        return {file: content.decode(errors="replace") for file, content in self._contents([pattern]).items()}

    def version(self) -> str:
        """Returns the release where the tree records one, and a digest that changes when its kernels do."""
        return f"{self._recorded_release() or 'source'} ({self.digest(_VERSIONED)})"

    def release(self) -> Version | None:
        """A checkout records none until it has been installed."""
        try:
            return Version(self._recorded_release())
        except InvalidVersion:
            return None

    def _recorded_release(self) -> str:
        stamp = self.path("aiter/_version.py")
        release = re.search(r"\d+\.\d+[\w.+]*", stamp.read_text()) if stamp.is_file() else None
        return release[0] if release else ""

    def digest(self, patterns: Iterable[str]) -> str:
        """Returns a short text that changes when one of these files does."""
        return hashlib.sha256(b"".join(self._contents(patterns).values())).hexdigest()[:10]

    def snapshot(self, patterns: Iterable[str]) -> dict[str, bytes]:
        """Returns these files and those of the version, for a coordinator on another machine."""
        marked = (mark[0] for fault in known_faults() for mark in (fault.cure, fault.sign) if mark)
        return self._contents((*_VERSIONED, "aiter/__init__.py", *capabilities.FILES, *jit.SOURCES, *marked, *patterns))

    def _contents(self, patterns: Iterable[str]) -> dict[str, bytes]:
        return {
            str(path.relative_to(self._base(pattern))): path.read_bytes()
            for pattern in patterns
            for path in sorted(self._base(pattern).glob(pattern))
            if path.is_file() and path.suffix != ".pyc"
        }


@cache
def _capabilities(tree: AiterTree) -> Capabilities:
    def defined(file: str, name: str) -> object:
        return load_definitions(tree.path(file), [name], _TRITON, tree.root)[name]

    return Capabilities(tree.texts, defined, dict(tree.observed))
