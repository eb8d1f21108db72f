"""Does in the server what no variable can.

It gives aiter our files for its Triton GEMMs and the rows of cfg_2stages.py. And it takes our folder away from an
engine that turns out to use it for kernels which were not timed.

This file is copied into an overlay as site/sitecustomize.py, and that folder is put on PYTHONPATH. So it runs at the
start of the server and of each worker, needs only the standard library, and imports nothing of aiter's or the engine's.
"""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

SITE = "site"
TRITON = "triton"  # stands for aiter's own folder of configurations
OVERRIDES = "overrides"  # holds programs with an apply(), each named after the module of aiter's that it changes
BATCHED = "batched.json"  # how the names of our files for batched GEMMs end, by the module that looks for them
ENGINES = "engines.json"  # the arguments of a `_FolderWatch`, by the name of its folder
TRITON_MODULE, _TRITON_PATH = "aiter.ops.triton.utils.core", "AITER_TRITON_CONFIGS_PATH"


class _AfterImport:
    """Acts on a module once it has been executed, and before any other code gets it."""

    def __init__(
        self, wanted: str, action: Callable[[ModuleType], None], on_error: Callable[[Exception], None]
    ) -> None:
        self._wanted, self._action, self._on_error, self._is_searching = wanted, action, on_error, False

    def find_spec(self, name: str, *rest: Any) -> ModuleSpec | None:
        if name != self._wanted or self._is_searching:
            return None
        self._is_searching = True
        try:
            later = sys.meta_path[sys.meta_path.index(self) + 1 :]
            spec = next(filter(None, (finder.find_spec(name, *rest) for finder in later)), None)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            vars(spec.loader)["exec_module"] = partial(self._execute, spec.loader.exec_module)
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        try:
            self._action(module)
        except Exception as error:
            self._on_error(error)


class _FolderWatch:
    """Watches an engine whose variable names our folder. Its files' names say too little about who reads them."""

    def __init__(
        self,
        variable: str,
        yours: str,
        variables_module: str,
        sources: Sequence[str],
        lora: Sequence[str],
        layers: Sequence[Sequence[object]],
    ) -> None:
        """See `EngineFiles`, whose files are given as modules here, and `EngineFamily.asked_as`."""
        self._variable, self._ours, self._yours = variable, os.environ[variable], yours
        self._variables_module, self._sources, self._lora_class = variables_module, sources, lora[1]
        self._layers, self._files = set(map(tuple, layers)), {tuple(layer[:3]) for layer in layers}
        self._forget: Callable[[], object] = tuple
        for module, action in ((sources[0], self._watch_loader), (lora[0], self._watch_lora)):
            sys.meta_path.insert(0, _AfterImport(module, action, self._give_up))

    def _watch_loader(self, module: ModuleType) -> None:
        load, self._forget = module.try_get_optimal_moe_config, module.get_moe_configs.cache_clear

        @wraps(load)
        def watched(*args: Any, **options: Any) -> object:
            try:
                self._check(sys._getframe(1), *args, **options)
            except Exception as error:
                self._give_up(error)
            return load(*args, **options)

        vars(module)["try_get_optimal_moe_config"] = watched

    def _check(
        self,
        caller: FrameType,
        w1_shape: object,
        w2_shape: Sequence[int],
        top_k: int,
        dtype: object,
        *_: object,
        **__: object,
    ) -> None:
        experts, hidden, width = w2_shape
        if (experts, width, dtype) not in self._files:
            return
        if (experts, width, dtype, hidden, top_k) not in self._layers:
            self._withdraw(f"they were not tuned for a layer of hidden size {hidden} that chooses {top_k} experts")
        elif (reader := _module_in(self._sources[0].partition(".")[0], caller)) not in ("", *self._sources):
            self._withdraw(f"{reader} would read them for kernels that were not timed")

    def _watch_lora(self, module: ModuleType) -> None:
        manager = getattr(module, self._lora_class)
        start = manager.__init__

        @wraps(start)
        def watched(*args: object, **options: object) -> None:
            self._withdraw("with LoRA, they would also configure kernels that were not timed")
            start(*args, **options)

        manager.__init__ = watched

    def _give_up(self, error: Exception) -> None:
        self._withdraw(f"it is unknown what this engine reads them for: {error!r}")

    def _withdraw(self, cause: str) -> None:
        if os.environ.get(self._variable) != self._ours:
            return
        del os.environ[self._variable]
        os.environ.update({self._variable: self._yours} if self._yours else {})
        if module := sys.modules.get(self._variables_module):
            setattr(module, self._variable, self._yours or None)
        self._forget()
        print(f"aiter-tuner: this server does not get the files in {self._ours}, since {cause}", file=sys.stderr)


def _module_in(package: str, frame: FrameType | None) -> str:
    """Returns the innermost module of the package on the stack, if there is any."""
    while frame and not frame.f_globals.get("__name__", "").startswith(f"{package}."):
        frame = frame.f_back
    return frame.f_globals["__name__"] if frame else ""


def _give_aiter(module: str, action: Callable[[ModuleType], None], what: str) -> None:
    def warn(error: Exception) -> None:  # the server is no worse off without it
        print(f"aiter-tuner: this aiter does not take {what}: {error!r}", file=sys.stderr)

    sys.meta_path.insert(0, _AfterImport(module, action, warn))


def _move_configurations(folder: str, module: ModuleType) -> None:
    getattr(module, _TRITON_PATH)  # an aiter without it would ignore ours in silence
    setattr(module, _TRITON_PATH, folder)


def _look_up_by_heads(endings: Sequence[str], module: ModuleType) -> None:
    """A batched GEMM calls its number of heads B, and does not pass it on to the function that asks for its file."""
    look_up = module.get_gemm_config

    def by_heads(*args: object, **options: object) -> object:
        heads = sys._getframe(2).f_locals.get("B")
        ending = f"B={heads}-N={args[2]}-K={args[3]}" if len(args) == 4 else ""
        return look_up(*args, **({"specialized_filename": ending} if ending in endings else {}) | options)

    vars(module)["get_gemm_config"] = by_heads


def _apply(program: str, _: ModuleType) -> None:
    namespace = vars(ModuleType("overrides"))
    with open(program, "rb") as file:
        exec(compile(file.read(), program, "exec"), namespace)
    namespace["apply"]()


def _install(overlay: str) -> None:
    if os.path.isdir(folder := os.path.join(overlay, TRITON)):
        _give_aiter(TRITON_MODULE, partial(_move_configurations, folder), folder)
    for module, endings in _read(overlay, BATCHED).items():
        _give_aiter(module, partial(_look_up_by_heads, endings), "our files for its batched GEMMs")
    if os.path.isdir(folder := os.path.join(overlay, OVERRIDES)):
        for name in os.listdir(folder):
            program = os.path.join(folder, name)
            _give_aiter(name.removesuffix(".py"), partial(_apply, program), program)
    for name, about in _read(overlay, ENGINES).items():
        named = os.environ.get(about["variable"])
        if named and os.path.realpath(named) == os.path.realpath(os.path.join(overlay, name)):
            _FolderWatch(**about)


def _read(overlay: str, name: str) -> dict[str, Any]:
    if not os.path.isfile(path := os.path.join(overlay, name)):
        return {}
    with open(path, "rb") as file:
        return dict(json.load(file))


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
