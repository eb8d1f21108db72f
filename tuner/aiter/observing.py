"""Asks an aiter that imports what it does: by its signatures, its registries, and what its lookups return.

This changes aiter's state, so only a worker may do it. No kernel is launched, and none is built.
"""

import csv
import inspect
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

from tuner.aiter.capabilities import (
    A4W4_LOOKUP,
    A4W4_OP,
    A8W8_OP,
    BF16_LOOKUP,
    BF16_OP,
    BLOCKSCALE_LOOKUP,
    MOE_LOOKUP,
    MOE_OP,
    MOE_OPTIONS,
    Question,
)
from tuner.aiter.imported import forget_rows, forget_table_paths, module_name
from tuner.support.patching import variables_set

_Row = Mapping[str, object]
_Seen = Iterator[tuple[str, bool]]
_MARK = "observed"  # in the name of the kernel of each row that we look for
_BF16 = "torch.bfloat16"
_SIZES = {"M": 16, "N": 512, "K": 1024}
_BF16_TYPES = {"bias": False, "dtype": _BF16, "outdtype": _BF16, "scaleAB": False, "bpreshuffle": False}
# For each loader: a table's variable, its lookup, the key, and whether the lookup is given the file.
_GEMMS: Mapping[str, tuple[str, str, _Row, bool]] = {
    A4W4_OP: ("AITER_CONFIG_GEMM_A4W4", A4W4_LOOKUP, _SIZES, False),
    A8W8_OP: ("AITER_CONFIG_GEMM_A8W8_BLOCKSCALE", BLOCKSCALE_LOOKUP, _SIZES, True),
    BF16_OP: ("AITER_CONFIG_GEMM_BF16", BF16_LOOKUP, _SIZES | _BF16_TYPES, False),
}


def observe(gfx: str, cu_num: int) -> frozenset[tuple[str, bool]]:
    """Returns answers to questions of `Capabilities`. One that cannot be asked of this aiter is left to its source."""
    device, answers = {"gfx": gfx, "cu_num": cu_num}, {}
    for ask in (_options(), _libtypes(), _moe_lookup(device), *(_gemm_lookup(file, device) for file in _GEMMS)):
        with suppress(Exception):
            for question, answer in ask:
                answers[question] = answer
    return frozenset(answers.items())


def _options() -> _Seen:
    taken = inspect.signature(import_module(module_name(MOE_OP)).fused_moe).parameters
    is_open = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
    yield from ((Question.TAKES(name), name in taken) for name in MOE_OPTIONS if name in taken or not is_open)


def _libtypes() -> _Seen:
    """A type that the registry lacks may have a way of its own."""
    yield from ((Question.LAUNCHES(BF16_OP, libtype), True) for libtype in import_module(module_name(BF16_OP)).solMap)


@contextmanager
def _table(loader: str, variable: str, rows: Sequence[_Row]) -> Iterator[str]:
    with tempfile.NamedTemporaryFile("w", suffix=".csv", newline="") as file, variables_set({variable: file.name}):
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        file.flush()
        try:
            forget_table_paths()
            forget_rows(loader)
            yield file.name
        finally:
            forget_table_paths()
            forget_rows(loader)


def _tells_gpus_apart(finds: Callable[..., bool], row: _Row) -> bool:
    """A lookup that ignores gfx raises on the two rivals, or takes one of them."""
    rivals = ({**row, "gfx": gfx, **dict.fromkeys(row.keys() & {"kernelName", "kernelName1"}, gfx)} for gfx in "ab")
    try:
        return finds(next(rivals), row, next(rivals))
    except ValueError:
        return False


def _gemm_lookup(loader: str, device: _Row) -> _Seen:
    variable, function, key, takes_file = _GEMMS[loader]
    module = import_module(module_name(loader))

    def finds(*rows: _Row) -> bool:
        with _table(loader, variable, rows) as file:
            return _MARK in str(getattr(module, function)(*key.values(), *[file] * takes_file))

    row = {**device, **key, "libtype": "asm", "solidx": 0, "kernelId": 0, "splitK": 0, "us": 1, "kernelName": _MARK}
    if finds(row):
        yield Question.HAS_GFX(loader), _tells_gpus_apart(finds, row)


def _moe_lookup(device: _Row) -> _Seen:
    aiter, module = import_module("aiter"), import_module(module_name(MOE_OP))
    torch = import_module("torch")
    fp8 = torch.float8_e4m3fnuz if device["gfx"] == "gfx942" else torch.float8_e4m3fn
    key = {
        "token": 16,
        "model_dim": 1024,
        "inter_dim": 512,
        "expert": 32,
        "topk": 4,
        "dtype": torch.bfloat16,
        "q_dtype_a": fp8,
        "q_dtype_w": fp8,
        "q_type": aiter.QuantType.per_1x128,
        "use_g1u1": 1,
        "act_type": aiter.ActivationType.Silu,
        "doweight_stage1": 0,
    }
    names = {"kernelName1": f"moe_ck2stages_gemm1_{_MARK}", "kernelName2": "moe_ck2stages_gemm2"}
    row = {**device, **key, **names, "block_m": 64, "ksplit": 0, "run_1stage": 0, "us": 1, "_tag": ""}

    def stages(*rows: _Row, **options: Any) -> list[Any]:
        with _table(MOE_OP, "AITER_CONFIG_FMOE", rows):
            found = getattr(module, MOE_LOOKUP)(*key.values(), 0, 0, **options)
        return [found.stage1, found.stage2]

    def finds(*rows: _Row, **options: Any) -> bool:
        return _MARK in str(stages(*rows, **options))

    if not finds(row):
        return
    yield Question.HAS_GFX(MOE_OP), _tells_gpus_apart(finds, row)
    yield Question.READS_TAGGED, finds({**row, "_tag": "tagged"})
    yield Question.READS_NT, str(stages({**row, "nt": 0})) != str(stages({**row, "nt": 1}))
    other = {**row, "act_type": "ActivationType.Gelu", "kernelName1": "moe_ck2stages_gemm1"}
    yield Question.IGNORES_ACTIVATION, not finds(other, row)
    if "is_ep" in inspect.signature(getattr(module, MOE_LOOKUP)).parameters:
        yield Question.LOWERS_TOPK, finds({**row, "topk": 3}, is_ep=True)
