"""Notes each lookup that aiter makes, and each other matrix product, with the layer and the step that it is in."""

import functools
import inspect
import json
import logging
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

from .hooks import ENGINES, after_import, callers, package_of

_PRODUCT = re.compile(r"gemm|mm$|moe|wvsplit|llmm|matmul|^torch\.(linear|einsum|addmm_)$", re.IGNORECASE)
_NO_PRODUCT = re.compile(r"align|sum|topk|sort|gat(e|ing)|reduce|config|shuffle|rout|quant$|norm", re.IGNORECASE)
_LONGEST_ERROR = 200


class KeyKnown(BaseException):
    """Ends an op of aiter's once it has looked its key up, since the rest would only launch the kernel."""


def plain(value: object) -> object:
    """Returns a value as JSON can hold it."""
    if isinstance(value, torch.Tensor):
        return {"size": list(value.shape), "dtype": str(value.dtype)}
    return value if value is None or isinstance(value, int | float) else str(value)


def brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:_LONGEST_ERROR]


def is_product(name: str) -> bool:
    return bool(_PRODUCT.search(name)) and not _NO_PRODUCT.search(name)


class _Messages(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.said: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.said.append(record.getMessage())


class Recorder:
    """Writes what it sees as lines of JSON, which `workload/answers.py` reads."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "a", buffering=1)  # noqa: SIM115 (it lasts as long as the process)
        self.running_op: FrameType | None = None  # where an op of aiter's began, whose fake can give its result
        self.keep: Callable[[dict[str, Any]], None] = lambda call: None  # outside a step, a lookup is only a question
        self._names: dict[int, str] = {}
        self._noted: set[str] = set()
        self._variables: dict[str, str] = {}  # by the file that aiter made of each
        self._outer: dict[str, object] = {}  # the arguments of the public op that is running
        self._followed: FrameType | None = None  # the call into aiter that made the last lookup
        self._found: dict[str, str] = {}  # what each lookup gave and logged

    def say(self, **record: object) -> None:
        self._file.write(json.dumps(record) + "\n")

    def note(self, text: str, kind: str = "note") -> None:
        if text not in self._noted:
            self._noted.add(text)
            self.say(**{kind: text})

    def watch(self, lookups: Mapping[str, Mapping[str, str]], triton_configs: str) -> None:
        """Takes aiter's lookups by module. Each comes with the public op whose arguments belong to its call, if any."""
        after_import("aiter.jit.core", self._watch_files)
        for module, names in lookups.items():
            after_import(module, functools.partial(self._watch_module, names))
        if triton_configs:
            moved = {"AITER_TRITON_CONFIGS_PATH": triton_configs}
            after_import("aiter.ops.triton.utils.core", lambda module: vars(module).update(moved))

    def _watch_files(self, core: Any) -> None:
        kind = type(core.AITER_CONFIGS)
        resolve = kind.get_config_file

        @functools.wraps(resolve)
        def get_config_file(configs: object, variable: str, *args: Any, **kwargs: Any) -> Any:
            path = resolve(configs, variable, *args, **kwargs)
            if self._variables.get(str(path)) != variable:
                self._variables[str(path)] = variable
                self.say(variable=variable, file=str(path))
            return path

        _keep_cache(resolve, get_config_file)
        kind.get_config_file = get_config_file

    def _watch_module(self, names: Mapping[str, str], module: Any) -> None:
        for name, public in names.items():
            if not hasattr(module, name):
                self.note(f"this aiter's {module.__name__} has no {name}, so it is unknown which keys it looks up")
                continue
            _replace(getattr(module, name), self._lookup(getattr(module, name), name))
            if public:
                _replace(getattr(module, public), self._public(getattr(module, public)))

    def _public(self, op: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(op)

        @functools.wraps(op)
        def public(*args: Any, **kwargs: Any) -> Any:
            self._outer = {name: plain(value) for name, value in zip(signature.parameters, args, strict=False)}
            self._outer |= {name: plain(value) for name, value in kwargs.items()}
            try:
                return op(*args, **self.accepted(op, signature, kwargs))
            finally:
                self._outer = {}

        return public

    def accepted(self, function: Any, signature: inspect.Signature, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Returns the arguments to pass on to one of aiter's functions."""
        return kwargs

    def _lookup(self, look_up: Callable[..., Any], name: str) -> Callable[..., Any]:
        signature = inspect.signature(look_up)
        defaults = {key: plain(p.default) for key, p in signature.parameters.items() if p.default is not p.empty}

        @functools.wraps(look_up)
        def lookup(*args: Any, **kwargs: Any) -> Any:
            given = {**dict(zip(signature.parameters, args, strict=False)), **kwargs}
            call: dict[str, Any] = {
                "lookup": name,
                "args": defaults | {key: plain(value) for key, value in given.items()},
            }
            entry, kwargs = _entry_into_aiter(), self.accepted(look_up, signature, kwargs)
            # Neither is a call: the engine asks whether there is a Triton file, or a row has chosen a Triton kernel.
            if "config_name" in given and (entry is None or entry is self._followed):
                return look_up(*args, **kwargs)
            call |= {"call": self._outer, "by_engine": entry is None}
            if entry and "config_name" in given:  # a batched GEMM's lookup is not told of its heads
                names = entry.f_code.co_varnames[: entry.f_code.co_argcount]
                call["entry"] = {name: plain(entry.f_locals.get(name)) for name in names}
            call["variable"] = self._variables.get(str(given.get("tuned_file")), "")
            messages = _Messages()
            logging.getLogger("aiter").addHandler(messages)
            try:
                result = look_up(*args, **kwargs)
            except Exception as error:
                self.add({**call, "found": brief(error)})
                raise
            finally:
                logging.getLogger("aiter").removeHandler(messages)
            if (known_as := str(call["args"])) not in self._found:  # aiter logs only the first time
                self._found[known_as] = re.sub(" at 0x[0-9a-f]+", "", " ".join([str(result), *messages.said]))
            self.add({**call, "found": self._found[known_as]})
            self._followed = entry
            if "config_name" not in given and self._is_alone_in_its_op():
                raise KeyKnown
            return result

        _keep_cache(look_up, lookup)
        return lookup

    def _is_alone_in_its_op(self) -> bool:
        """ATOM registers whole layers as ops of aiter's, which go on after a lookup."""
        frame: FrameType | None = sys._getframe()
        while frame and frame is not self.running_op and package_of(frame) not in ENGINES:
            frame = frame.f_back
        return frame is not None and frame is self.running_op

    def launched(self, name: str) -> None:
        """Notes a kernel that multiplies matrices, unless a lookup has just chosen it."""
        if is_product(name) and ((entry := _entry_into_aiter()) is None or entry is not self._followed):
            self.add({"kernel": name})

    def lost(self, what: str, error: BaseException, layer: object = None) -> None:
        """Notes that whatever this would have called is unknown."""
        cause = f"{what}: {brief(error)}"
        if cause not in self._noted:
            self._noted.add(cause)
            traceback.print_exception(error, file=sys.stderr)
        self.keep({"layer": self._names.get(id(self._layer() if layer is None else layer), ""), "lost": cause})

    def name_layers(self, model: torch.nn.Module, prefix: str = "") -> None:
        for name, module in model.named_modules(prefix=prefix):
            if not name.endswith(".quant_method"):  # it is part of its layer
                self._names.setdefault(id(module), self.general(name))

    @staticmethod
    def general(name: str) -> str:
        """Returns a layer's name without the number of its block."""
        return re.sub(r"\.\d+\b", ".*", name)

    def add(self, call: dict[str, Any]) -> None:
        layer = self._layer()
        if "lookup" in call and not _fits(layer, call["args"]):
            call = {"lost": "its input, whose size was lost before"}
        self.keep({"layer": self._names.get(id(layer), ""), **call})

    def _layer(self) -> object:
        """Returns the innermost of the model's modules that is running."""
        owners = (frame.f_locals.get("self") for frame in callers() if frame.f_code.co_varnames[:1] == ("self",))
        return next((owner for owner in owners if id(owner) in self._names), None)

    @contextmanager
    def step(self, tokens: int, is_decode: bool, part: int = 0) -> Iterator[None]:
        """Writes the calls that are made inside it. An error ends the step, and is its last call.

        Parts of one step add up. A part that comes again is another form of it, of which a server runs one.
        """
        self.say(progress=f"{'decode' if is_decode else 'prefill'} of {tokens}")
        calls: list[dict[str, Any]] = []
        outside, self.keep = self.keep, calls.append
        try:
            yield
        except Exception as error:
            self.lost("the rest of the step", error)
        finally:
            self.keep = outside
        counts: dict[str, dict[str, Any]] = {}
        for call in calls:
            counts.setdefault(str(call), {**call, "count": 0})["count"] += 1
        self.say(tokens=tokens, is_decode=is_decode, part=part, calls=list(counts.values()))


def _fits(layer: object, args: Mapping[str, Any]) -> bool:
    """Tells whether a product has the sizes of its linear layer. After a placeholder's result, it may not."""
    k, weight = getattr(layer, "input_size_per_partition", None), getattr(layer, "weight", None)
    if not (k and args.get("N") and args.get("K") and isinstance(weight, torch.Tensor)):
        return True
    return bool(args["K"] == k or args["N"] * args["K"] in (weight.numel(), 2 * weight.numel()))


def _entry_into_aiter() -> FrameType | None:
    """Returns the frame of the aiter function that the engine called, if this runs inside one."""
    entry = None
    for frame in callers():
        if (package := package_of(frame)) in ENGINES:
            break
        if package == "aiter":
            entry = frame
    return entry


def _replace(function: Callable[..., Any], wrapper: object) -> None:
    """Replaces it in every module of aiter's and the engine's, since a plugin is loaded after some have imported it."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("aiter", *ENGINES)) and vars(module).get(function.__name__) is function:
            vars(module)[function.__name__] = wrapper


def _keep_cache(cached: object, wrapper: object) -> None:
    for name in ("cache_clear", "cache_info"):
        if hasattr(cached, name):
            setattr(wrapper, name, getattr(cached, name))
