"""Runs aiter's public `fused_moe` as a server would call it, and sees what it launches."""

import importlib
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import aiter
import torch
from torch import Tensor

from tuner.aiter.imported import forget_rows, forget_table_paths
from tuner.aiter.tree import AiterTree
from tuner.core.table import Row, Table
from tuner.ops.family import Arithmetic, Family, Launcher, Unsupported
from tuner.ops.moe import arithmetics
from tuner.ops.moe.catalogue.kernel import MoeTypes
from tuner.ops.moe.catalogue.native import ck_modules
from tuner.ops.moe.choice import Choice, Stages, is_catalogued
from tuner.ops.moe.formats import FP4, PER_32, SEPARATED
from tuner.ops.moe.operands import ArgumentNamer
from tuner.ops.moe.serving import SWIGLU_BOUND, needed_variables, selecting_variables
from tuner.ops.moe.shape import MoeShape
from tuner.ops.moe.table import MOE_TABLE
from tuner.ops.operation import Launched
from tuner.ops.tensors import as_scales, shuffled_as
from tuner.support.patching import replaced, variables_set

_moe = importlib.import_module("aiter.fused_moe")
_tree = AiterTree(Path(aiter.__file__).parents[1])
# First stages that quantise their own output: FlyDSL's with a suffix, mxmoe, Opus, and ASM's for block scales.
_REQUANTISES = re.compile(r"^flydsl_moe1_.*x\d+.*_(fp4|fp8|fq)|^flydsl_mxmoe_|^opus_|_blockscale_")
_INTERFERING = ("AITER_BYPASS_TUNE_CONFIG", "AITER_KSPLIT", "AITER_ONLINE_TUNE", "AITER_FLYDSL_FORCE", "AITER_USE_NT")


def fused_moe(*args: Any, **options: Any) -> Tensor:
    """Calls aiter's own, with SiLU and MXFP4 as the defaults."""
    defaults = {"activation": aiter.ActivationType.Silu, "quant_type": aiter.QuantType.per_1x32}
    out: Tensor = _moe.fused_moe(*args, **defaults | options)
    return out


def public(shape: MoeShape) -> Launcher:
    """Launches whatever aiter's active table chooses."""
    return Launcher(_Call(shape, needed_variables(shape, _moe.get_gfx(), _tree)), _arithmetics(shape, None))


def pinned(shape: MoeShape, row: Row | None) -> Launcher:
    """Launches it under a table that holds this one row, or none.

    A call raises Unsupported if aiter launches something else.
    """
    choice = Choice.of(row.cells) if row else None
    call = _PinnedCall(shape, Table(MOE_TABLE, (row,) if row else ()).render(), {}, choice)
    return Launcher(call, _arithmetics(shape, choice))


def under_row(row: Row, tree: AiterTree | None) -> Launcher:
    """Launches it under a table that holds this one row, whatever aiter makes of it."""
    assert isinstance(row.key.shape, MoeShape)
    return Launcher(
        _PinnedCall(row.key.shape, Table(MOE_TABLE, (row,)).render(), {}), _arithmetics(row.key.shape, None)
    )


def launched(row: Row, args: Sequence[Tensor], environment: Mapping[str, str], families: Sequence[Family]) -> Launched:
    """Returns what a real call starts under these variables."""
    shape = row.key.shape
    assert isinstance(shape, MoeShape)
    choice, table = Choice.of(row.cells), Path(environment[MOE_TABLE.variable]).read_text()
    call = _PinnedCall(shape, table, {name: environment[name] for name in _INTERFERING if name in environment})
    call(*args)
    return Launched(Launcher(call, _arithmetics(shape, choice)), call.described(), call.obeys(choice))


class _Call:
    """This is `fused_moe` with the options of a shape's call, on a launcher's arguments."""

    def __init__(self, shape: MoeShape, selecting: Mapping[str, str]) -> None:
        self._named, self._options, self._selecting = ArgumentNamer(shape), _options(shape), selecting
        self._as_weights = shuffled_as(shape.q_dtype_w)
        self._has_e8m0 = shape.format.storage.scale_dtype == "uint8"
        self._has_fixed_scale = arithmetics.has_fixed_scale(shape)

    def __call__(self, *args: Tensor) -> Tensor:
        tensors = self._named(*args)
        optional = ("w1_scale", "w2_scale", "bias1", "bias2", "expert_mask")
        given = {name: tensor for name in optional if (tensor := getattr(tensors, name)) is not None}
        if self._has_e8m0:
            given |= {name: as_scales(given[name]) for name in ("w1_scale", "w2_scale")}
        if self._has_fixed_scale:
            given["a2_scale"] = _one(tensors.hidden.device)
        weights = (self._as_weights(tensors.w1), self._as_weights(tensors.w2))
        with _selected(self._selecting):
            return fused_moe(tensors.hidden, *weights, tensors.topk_weights, tensors.topk_ids, **given, **self._options)


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones(1, dtype=torch.float32, device=device)


class _PinnedCall:
    """Makes the same call under one table and one set of variables, whatever else has run in between."""

    def __init__(self, shape: MoeShape, table: str, variables: Mapping[str, str], choice: Choice | None = None) -> None:
        self._call, self._table, self._variables = _Call(shape, selecting_variables(shape)), table, variables
        self._choice, self._q_dtype_a, self._types = choice, shape.q_dtype_a, MoeTypes.of(_moe.get_gfx(), shape)
        self._stages: Stages | None = None
        self._looked_up = shape.q_dtype_a
        self._loaded: object = self  # what aiter made of the table; it holds something else once another has run
        self._seen: set[int] = set()

    def __call__(self, *args: Tensor) -> Tensor:
        if _moe.cfg_2stages is self._loaded and len(args[0]) in self._seen:
            return self._call(*args)
        if _moe.cfg_2stages is not self._loaded:
            forget_rows(MOE_TABLE.loader)
            self._seen.clear()
        with self._in_force(), _lookups() as results:
            out = self._call(*args)
        # Only the last lookup counts, since aiter can drop a row that it has chosen and look again.
        self._stages = Stages.of(results[-1].metadata, self._is_built) if results else None
        self._looked_up = results[-1].q_dtype_a if results else self._q_dtype_a
        if self._choice and not self.obeys(self._choice):
            raise Unsupported(f"aiter ran {self.described()} instead")
        self._loaded = _moe.cfg_2stages or self
        self._seen.add(len(args[0]))
        return out

    def _is_built(self, name: str) -> bool:
        return not any(module.is_missing_here(_tree) for module in ck_modules(self._types, [name]))

    def obeys(self, choice: Choice) -> bool:
        return self._stages is not None and self._stages.obeys(choice) and self._looked_up == self._q_dtype_a

    def described(self) -> str:
        other_key = "" if self._looked_up == self._q_dtype_a else f", chosen for q_dtype_a = {self._looked_up}"
        return f"{self._stages or 'a kernel that no table chooses'}{other_key}"

    @contextmanager
    def _in_force(self) -> Iterator[None]:
        """aiter reads the file and the variables only in a lookup, and caches each."""
        for variable in _INTERFERING:
            os.environ.pop(variable, None)
        with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
            path = Path(directory, MOE_TABLE.file_name)
            path.write_text(self._table)
            stack.enter_context(variables_set({**self._variables, MOE_TABLE.variable: str(path)}))
            stack.callback(forget_table_paths)
            forget_table_paths()
            yield


class _Lookup(NamedTuple):
    q_dtype_a: str  # the one part of the key that aiter chooses by itself
    metadata: Any


@contextmanager
def _lookups() -> Iterator[list[_Lookup]]:
    look_up, results = _moe.get_2stage_cfgs, []

    def record(*args: Any, **options: Any) -> Any:
        results.append(_Lookup(str(args[6]), look_up(*args, **options)))
        return results[-1].metadata

    with replaced(_moe, "get_2stage_cfgs", record):
        yield results


@contextmanager
def _selected(variables: Mapping[str, str]) -> Iterator[None]:
    with variables_set(variables), ExitStack() as stack:
        if SWIGLU_BOUND in variables and hasattr(_moe, "_SWIGLU_MXFP4_BF16_BOUND"):
            stack.enter_context(replaced(_moe, "_SWIGLU_MXFP4_BF16_BOUND", int(variables[SWIGLU_BOUND])))
        yield


def _options(shape: MoeShape) -> dict[str, Any]:
    """Returns only the options that the call needs, since older releases lack most."""
    call = shape.call
    options: dict[str, Any] = {
        "activation": getattr(aiter.ActivationType, shape.activation),
        "quant_type": getattr(aiter.QuantType, shape.q_type.rpartition(".")[2]),
        "doweight_stage1": bool(shape.doweight_stage1),
        "hidden_pad": call.hidden_pad,
        "intermediate_pad": call.intermediate_pad,
    }
    if shape.activation == "Situv2":
        options |= {"beta": call.beta, "linear_beta": call.linear_beta}
    # Releases without these two options have one layout and one limit for Swiglu. The result shows if they differ.
    if call.swiglu_limit and "swiglu_limit" in _tree.capabilities.moe.options:
        options["swiglu_limit"] = call.swiglu_limit
    if shape.gate_mode != SEPARATED and "gate_mode" in _tree.capabilities.moe.options:
        options["gate_mode"] = shape.gate_mode
    return options


def _arithmetics(shape: MoeShape, choice: Choice | None) -> tuple[Arithmetic, ...]:
    """Returns those in which the choice may be right. Without one that we know, aiter may run any kind of kernel."""
    # With split-K, CKTile leaves FP4 activations unquantised.
    unquantised = arithmetics.UNQUANTISED if (shape.q_dtype_a, shape.q_type) == (FP4, PER_32) else ()
    if choice is None or not all(map(is_catalogued, choice.names)):
        kinds = (arithmetics.two_stage(shape), arithmetics.one_stage(shape), unquantised)
        return tuple(dict.fromkeys(arithmetic for kind in kinds for arithmetic in kind))
    if choice.is_one_stage:
        return arithmetics.one_stage(shape)
    if choice.ksplit and unquantised:
        return unquantised
    if _REQUANTISES.search(choice.first) or "_moe2_layout_" in choice.second:
        return arithmetics.fused(shape)
    return arithmetics.two_stage(shape)
