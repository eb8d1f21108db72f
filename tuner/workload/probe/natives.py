"""Keeps aiter's compiled kernels from being built or launched, and aiter from writing outside the work directory."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from .hooks import after_import, returning
from .recorder import Recorder

_SHARED_MERGES = "/tmp/aiter_configs/"  # which a server that is starting may be reading


def install(recorder: Recorder, work: Path, has_rocm: bool) -> None:
    after_import("aiter.jit.core", functools.partial(_replace_kernels, recorder, has_rocm))
    after_import("aiter.jit.core", functools.partial(_merge_in_private, work))
    after_import("csrc.cpp_itfs.utils", _build_nothing)
    define: Any = torch.library.Library.define  # older releases repeat the namespace, which torch 2.13 refuses
    torch.library.Library.define = lambda library, schema, *args, **options: define(  # type: ignore[method-assign]
        library, schema.removeprefix("aiter::"), *args, **options
    )


def _replace_kernels(recorder: Recorder, has_rocm: bool, core: Any) -> None:
    """With ROCm, a compiled function that takes no tensor stays real, since it only answers a question."""
    real = getattr(core, "compile_ops", None)
    enums = {} if has_rocm else _enums(Path(core.__file__).parents[2])

    def compile_ops(module: str, fc_name: str | None = None, *args: Any, **options: Any) -> Callable[..., Any]:
        def replace(declared: Callable[..., Any]) -> Any:
            signature = inspect.signature(declared)
            if has_rocm and real and "Tensor" not in str(signature):
                return real(module, fc_name, *args, **options)(declared)
            if fc_name and fc_name in enums:
                return enums[fc_name]
            if declared.__name__ == "get_padded_m":
                return _padded_m
            fake = options.get("gen_fake") or (args[1] if len(args) > 1 else declared)

            @functools.wraps(declared)
            def kernel(*values: Any, **named: Any) -> Any:
                named = recorder.accepted(declared, signature, named)
                recorder.launched(f"aiter.{declared.__name__}")
                if (result := fake(*values, **named)) is not None:
                    return result
                given = dict(zip(signature.parameters, values, strict=False)) | named
                written = (value for name, value in given.items() if name.lower() in ("out", "y", "output"))
                return {int: 0, bool: False}.get(signature.return_annotation, next(written, None))

            return kernel

        return replace

    core.compile_ops = compile_ops
    if not has_rocm:
        core.get_module = returning(SimpleNamespace(**enums))


class _Member:
    """This is a member of a pybind11 enum, which equals no number and no text."""

    members: dict[int, "_Member"]
    name: str
    value: int

    def __new__(cls, value: Any) -> "_Member":
        return cls.members[int(value)]

    def __index__(self) -> int:
        return self.value

    def __repr__(self) -> str:
        return f"{type(self).__name__}.{self.name}"

    def __deepcopy__(self, memo: object) -> "_Member":
        return self


def _enums(root: Path) -> dict[str, type]:
    """Returns the enums that aiter's core module exports, as its headers declare them."""
    folders = (root / "csrc/include", root / "aiter_meta/csrc/include")
    headers = (folder / name for folder in folders for name in ("aiter_enum.h", "mx_quant_utils.h"))
    text = re.sub("//.*", "", "".join(header.read_text() for header in headers if header.is_file()))
    enums: dict[str, type] = {}
    for name, body in re.findall(r"enum class (\w+)[^{;]*{([^}]*)}", text):
        enum: Any = type(name, (_Member,), {"members": {}})
        enums[name], value = enum, -1
        for label, number in re.findall(r"([A-Za-z_]\w*)\s*(?:=\s*(-?\d+))?", body):
            member = object.__new__(enum)
            member.name, member.value = label, (value := int(number) if number else value + 1)
            setattr(enum, label, enum.members.setdefault(value, member))
    return enums


def _padded_m(m: int, n: int, k: int, level: int) -> int:
    if level:
        return 8192 if m > 8192 and n > 4096 else 1 << (m - 1).bit_length()
    step = 16 if m <= 256 else 32 if m <= 1024 else 64 if m <= 4096 else 128
    return -(-m // step) * step


def _merge_in_private(work: Path, core: Any) -> None:
    """aiter's merge also rewrites its source tables where they share a key."""
    import pandas

    if merge := getattr(type(core.AITER_CONFIGS), "update_config_files", None):
        constants = (str(work / "merged") if each == _SHARED_MERGES else each for each in merge.__code__.co_consts)
        merge.__code__ = merge.__code__.replace(co_consts=tuple(constants))
    to_csv: Any = pandas.DataFrame.to_csv

    def write_own_files(frame: Any, path: Any = None, **options: Any) -> Any:
        is_foreign = isinstance(path, str | Path) and not Path(path).is_relative_to(work)
        return None if is_foreign else to_csv(frame, path, **options)

    pandas.DataFrame.to_csv = write_own_files  # type: ignore[assignment]


def _build_nothing(utils: Any) -> None:
    """aiter has a second builder, for attention and sampling."""
    utils.not_built, utils.run_lib = returning(False), returning(returning(None))
