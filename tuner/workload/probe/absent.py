"""Placeholders for what an engine imports and this Python lacks: its compiled packages, or parts of a newer aiter."""

import ast
import builtins
import inspect
import linecache
import sys
from collections.abc import Callable, Iterator
from functools import cache, wraps
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

import torch

from .hooks import ENGINES, package_of
from .recorder import Recorder


class Placeholder:
    """This stands for any module, class or kernel. A call returns its first tensor, as most small kernels do."""

    def __init__(self, name: str, on_call: Callable[[str], None]) -> None:
        self.__name__ = self.__qualname__ = name
        self._on_call = on_call

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in ("default", "out"):  # overloads of a torch op
            return self
        setattr(self, name, member := type(self)(f"{self.__name__}.{name}", self._on_call))
        return member

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        self._on_call(self.__name__)
        return next((value for value in values if isinstance(value, torch.Tensor)), self)

    def __getitem__(self, key: object) -> "Placeholder":
        return self

    # In annotations, and in a kernel's constants.
    __or__ = __ror__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __getitem__
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __getitem__

    def __index__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __mro_entries__(self, bases: object) -> tuple[type, ...]:
        return (type(self.__name__, (), {}),)

    def __instancecheck__(self, instance: object) -> bool:
        return False


class CompiledPackage:
    """Finds and loads a package of compiled kernels, and any module in it, as placeholders."""

    def __init__(self, name: str, recorder: Recorder) -> None:
        self._name, self._recorder = name, recorder

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == self._name else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = Placeholder(module.__name__, self._recorder.launched).__getattr__


def fill_in_imports(recorder: Recorder) -> None:
    """Answers an engine's failing import with placeholders, unless it only tries whether the import works."""
    real_import = builtins.__import__

    def called(name: str) -> None:
        if name.startswith("aiter."):
            recorder.note(name, "lacks")
        recorder.launched(name)

    @cache
    def tolerant(function: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(function)
        return wraps(function)(
            lambda *args, **kwargs: function(*args, **recorder.accepted(function, signature, kwargs))
        )

    def import_(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        frame, top, names = sys._getframe(1), name.partition(".")[0], fromlist or ()
        if level or top in ENGINES or package_of(frame) not in ENGINES:
            return real_import(name, globals, locals, fromlist, level)
        try:
            module = real_import(name, globals, locals, fromlist, level)
        except ModuleNotFoundError as error:
            if _is_attempt(frame) or (top == "aiter" and not str(error.name).startswith("aiter.")):
                raise
            recorder.note(error.name or name, "absent")
            return Placeholder(name if names else top, called)
        if top != "aiter" or not names or "*" in names:
            return module
        if not all(hasattr(module, each) for each in names) and _is_attempt(frame):
            return module
        found = {each: getattr(module, each, Placeholder(f"{name}.{each}", called)) for each in names}
        return SimpleNamespace(**{n: tolerant(v) if inspect.isfunction(v) else v for n, v in found.items()})

    builtins.__import__ = import_


def _is_attempt(frame: FrameType) -> bool:
    """Tells whether the statement, or the call of its function, stands where the engine goes on after an error."""
    caller = frame.f_back if frame.f_code.co_name != "<module>" else None
    frames = [frame, caller] if caller and package_of(caller) in ENGINES else [frame]
    return any(each.f_lineno in lines for each in frames for lines in _attempts(each.f_code.co_filename))


@cache
def _attempts(file: str) -> list[range]:
    nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    blocks = (node.body for node in nodes if isinstance(node, ast.Try | ast.With) and _goes_on(node))
    return [range(body[0].lineno, (body[-1].end_lineno or 0) + 1) for body in blocks]


def _goes_on(node: ast.Try | ast.With) -> bool:
    if isinstance(node, ast.With):
        return "suppress" in ast.unparse(node.items[0])
    return any(not isinstance(handler.body[-1], ast.Raise) for handler in node.handlers)
