"""Gives aiter what no variable can: our files for its Triton GEMMs, and the rows of cfg_2stages.py.

`aiter-tuner run` copies this file into an overlay as site/sitecustomize.py, and puts that folder on PYTHONPATH. So it
runs at the start of the server and of each worker, needs only the standard library, and imports nothing of aiter's.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType

SITE = "site"
TRITON = "triton"  # stands for aiter's own folder of configurations
OVERRIDES = "overrides"  # holds programs with an apply(), each named after the module of aiter's that it changes
TRITON_MODULE, _TRITON_PATH = "aiter.ops.triton.utils.core", "AITER_TRITON_CONFIGS_PATH"


class _AfterImport:
    """Acts on a module once it has been executed, and before any other code gets it."""

    def __init__(self, wanted: str, action: Callable[[ModuleType, str], None], path: str) -> None:
        self._wanted, self._action, self._path, self._is_searching = wanted, action, path, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._wanted or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            vars(spec.loader)["exec_module"] = partial(self._execute, spec.loader.exec_module)
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        try:
            self._action(module, self._path)
        except Exception as error:  # the server is no worse off without it
            print(f"aiter-tuner: this aiter does not take {self._path}: {error!r}", file=sys.stderr)


def _move_configurations(module: ModuleType, folder: str) -> None:
    getattr(module, _TRITON_PATH)  # an aiter without it would ignore ours in silence
    setattr(module, _TRITON_PATH, folder)


def _apply(_: ModuleType, program: str) -> None:
    namespace = vars(ModuleType("overrides"))
    with open(program, "rb") as file:
        exec(compile(file.read(), program, "exec"), namespace)
    namespace["apply"]()


def _install(overlay: str) -> None:
    if os.path.isdir(folder := os.path.join(overlay, TRITON)):
        sys.meta_path.insert(0, _AfterImport(TRITON_MODULE, _move_configurations, folder))
    if os.path.isdir(folder := os.path.join(overlay, OVERRIDES)):
        for name in os.listdir(folder):
            sys.meta_path.insert(0, _AfterImport(name.removesuffix(".py"), _apply, os.path.join(folder, name)))


def _run_the_hidden_one(site: str) -> None:
    """Python imports only the first sitecustomize on its path, and the image may have one too."""
    sys.path[:] = [entry for entry in sys.path if entry != site]
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _install(os.path.dirname(os.path.dirname(__file__)))
    _run_the_hidden_one(os.path.dirname(__file__))
