"""Runs aiter's public `fused_moe`, and asks aiter what it launches."""

import importlib
import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, ClassVar

import aiter
import torch
from torch import Tensor

from tuner.aiter.imported import forget_table_paths
from tuner.csv_files import Cells
from tuner.machine import Device
from tuner.ops.aiter_tensors import as_scales, as_weights
from tuner.ops.family import Launcher, Unsupported
from tuner.ops.moe.catalogue import CKTILE, FLYDSL_OFF
from tuner.ops.moe.shape import MoeShape
from tuner.ops.moe.table import MOE_TABLE, forget_rows
from tuner.quant.mxfp4 import RULES
from tuner.tables.table import Key, Row, Table

_moe = importlib.import_module("aiter.fused_moe")
_INTERFERING = ("AITER_BYPASS_TUNE_CONFIG", "AITER_KSPLIT", "AITER_ONLINE_TUNE", "AITER_FLYDSL_FORCE")


def public_moe(
    hidden: Tensor,
    w1: Tensor,
    w2: Tensor,
    w1_scale: Tensor,
    w2_scale: Tensor,
    weights: Tensor,
    ids: Tensor,
    hidden_pad: int = 0,
    intermediate_pad: int = 0,
) -> Tensor:
    """Whatever aiter's active table chooses."""
    return fused_moe(
        *(hidden, as_weights(w1), as_weights(w2), weights, ids),
        w1_scale=as_scales(w1_scale),
        w2_scale=as_scales(w2_scale),
        hidden_pad=hidden_pad,
        intermediate_pad=intermediate_pad,
    )


# Which quantiser runs before a stage depends on the release, the token count and the kernel.
PUBLIC = Launcher(public_moe, tuple(sorted(product(RULES, repeat=2), key=lambda rules: rules[0] != rules[1])))


def fused_moe(*args: Any, **options: Any) -> Tensor:
    """aiter's own, with SiLU and MXFP4 as the defaults."""
    defaults = {"activation": aiter.ActivationType.Silu, "quant_type": aiter.QuantType.per_1x32}
    out: Tensor = _moe.fused_moe(*args, **defaults | options)
    return out


@dataclass(frozen=True)
class Stages:
    """The kernels that aiter has chosen."""

    block_m: int
    ksplit: int
    kernelName1: str
    kernelName2: str

    def __str__(self) -> str:
        return f"{self.kernelName1} and {self.kernelName2} with block_m={self.block_m}, ksplit={self.ksplit}"

    def obeys(self, cells: Cells) -> bool:
        if self.kernelName1 == CKTILE:  # the row's names and block_m are ignored on this path
            return self.ksplit == int(cells["ksplit"]) > 1
        one_stage = cells.get("run_1stage", "0") != "0"
        return (
            self.block_m == int(cells["block_m"])
            and self.kernelName1 == cells["kernelName1"]
            and (one_stage or self.kernelName2 == cells["kernelName2"])
        )


def launched(shape: MoeShape) -> Stages:
    """What aiter would run now. Its log is no guide: it prints a row even when it then replaces it."""
    fp4 = torch.float4_e2m1fn_x2
    sizes = (_moe.get_padded_M(shape.token), shape.model_dim, shape.inter_dim, shape.expert, shape.topk)
    kind = (torch.bfloat16, fp4, fp4, aiter.QuantType.per_1x32, True, aiter.ActivationType.Silu, False)
    chosen = _moe.get_2stage_cfgs(*sizes, *kind, 0, 0, True)  # no padding, and shuffled weights
    return Stages(int(chosen.block_m), int(chosen.ksplit), _kernel_name(chosen.stage1), _kernel_name(chosen.stage2))


def _kernel_name(stage: Callable[..., Any] | None) -> str:
    function = getattr(getattr(stage, "func", stage), "__name__", "")
    if function.startswith(CKTILE):
        return CKTILE
    names = [str(value) for key, value in getattr(stage, "keywords", {}).items() if key.startswith("kernelName")]
    name = names[0] if names else ""
    # Without FlyDSL, aiter hands a FlyDSL name to CK, which ignores it.
    ignored = name.startswith("flydsl_") and not any(word in function for word in ("flydsl", "mxfp4"))
    return name if name and not ignored else "the heuristic kernel"


class PinnedMoe:
    """`fused_moe` under one table and one set of variables, whatever else has run in between."""

    _active: ClassVar["PinnedMoe | None"] = None

    def __init__(self, shape: MoeShape, table: str, variables: Mapping[str, str]) -> None:
        self._shape, self._table, self._variables = shape, table, variables
        self.stages = self._activate()

    @classmethod
    def with_row(cls, device: Device, shape: MoeShape, cells: Cells) -> "PinnedMoe":
        """Under a table that holds this one row, or no row if `cells` is empty."""
        key = Key(device.gfx, device.cu_num, shape)
        table = Table(MOE_TABLE, (Row(key, {**key.cells(), **cells}),) if cells else ())
        pinned = cls(shape, table.render(), FLYDSL_OFF if cells else {})
        if cells and not pinned.stages.obeys(cells):
            raise Unsupported(f"aiter ran {pinned.stages} instead")
        return pinned

    @classmethod
    def as_deployed(cls, shape: MoeShape, environment: Mapping[str, str]) -> "PinnedMoe":
        table = Path(environment[MOE_TABLE.variable]).read_text()
        return cls(shape, table, {name: environment[name] for name in _INTERFERING if name in environment})

    @property
    def launcher(self) -> Launcher:
        return Launcher(self, PUBLIC.arithmetics if self.stages.ksplit <= 1 else ((None, None),))

    def _activate(self) -> Stages:
        for variable in _INTERFERING:
            os.environ.pop(variable, None)
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, MOE_TABLE.file_name)
            path.write_text(self._table)
            os.environ.update({**self._variables, MOE_TABLE.variable: str(path)})
            forget_table_paths()
            forget_rows()
            PinnedMoe._active = self
            return launched(self._shape)  # this also makes aiter read the file, while it is there

    def __call__(self, *args: Any) -> Tensor:
        if PinnedMoe._active is not self:
            self._activate()
        return public_moe(*args)
