"""Ways to change a module as it is imported, and to see who called."""

import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType
from typing import Any

ENGINES = ("vllm", "sglang", "atom")


class _Finder:
    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[Any], object]]] = {}
        self.roots: dict[str, str] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.actions and name not in self.roots:
            return None
        if name in self.roots:
            spec = PathFinder.find_spec(name, [self.roots[name]])
        else:
            specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
            spec = next(filter(None, specs), None)
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                for action in self.actions.get(name, ()):
                    action(module)

            loader.exec_module = exec_module
        return spec


_FINDER = _Finder()


def after_import(name: str, action: Callable[[Any], object]) -> None:
    """Runs the action on the module before any other code gets it, or now if it is imported already."""
    if name in sys.modules:
        action(sys.modules[name])
        return
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    _FINDER.actions.setdefault(name, []).append(action)


def import_from(name: str, root: str) -> None:
    """Takes this one package from a directory, whose other packages stay out of sight."""
    _FINDER.roots[name] = root
    after_import(name, lambda module: None)


def callers() -> Iterator[FrameType]:
    """Yields the frames of the stack that are not ours, from the innermost."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_globals.get("__package__") != __package__:
            yield frame
        frame = frame.f_back


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def returning(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value
