"""Runs aiter's public `fused_moe`, and asks aiter what it launches."""

import importlib
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import aiter
import torch
from torch import Tensor

from tuner.aiter.caches import forget_tables
from tuner.aiter.gemm_ops import as_fp4
from tuner.aiter.moe_catalogue import CKTILE
from tuner.families.base import Unsupported
from tuner.machine import Device
from tuner.shapes import MoeShape
from tuner.sheets import Cells
from tuner.tables.formats import MOE
from tuner.tables.table import Key, Row, Table

_moe = importlib.import_module("aiter.fused_moe")
_INTERFERING = ("AITER_BYPASS_TUNE_CONFIG", "AITER_KSPLIT", "AITER_ONLINE_TUNE", "AITER_FLYDSL_FORCE")


def public_moe(
    hidden: Tensor, w1: Tensor, w2: Tensor, w1_scale: Tensor, w2_scale: Tensor, weights: Tensor, ids: Tensor
) -> Tensor:
    (w1, w1_scale), (w2, w2_scale) = as_fp4(w1, w1_scale), as_fp4(w2, w2_scale)
    # A view loses this mark, and aiter then dispatches as for plain weights.
    w1.is_shuffled = w2.is_shuffled = True  # type: ignore[attr-defined]
    out: Tensor = _moe.fused_moe(
        *(hidden, w1, w2, weights, ids),
        activation=aiter.ActivationType.Silu,
        quant_type=aiter.QuantType.per_1x32,
        w1_scale=w1_scale,
        w2_scale=w2_scale,
    )
    return out


@dataclass(frozen=True)
class Launched:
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


def launched(shape: MoeShape) -> Launched:
    """What aiter would run now. Its log is no guide: it prints a row even when it then replaces it."""
    fp4 = torch.float4_e2m1fn_x2
    chosen = _moe.get_2stage_cfgs(
        *(_moe.get_padded_M(shape.token), shape.model_dim, shape.inter_dim, shape.expert, shape.topk),
        *(torch.bfloat16, fp4, fp4, aiter.QuantType.per_1x32, True, aiter.ActivationType.Silu, False, 0, 0, True),
    )
    return Launched(int(chosen.block_m), int(chosen.ksplit), _kernel_name(chosen.stage1), _kernel_name(chosen.stage2))


def _kernel_name(stage: Callable[..., Any] | None) -> str:
    function = getattr(getattr(stage, "func", stage), "__name__", "")
    if function.startswith(CKTILE):
        return CKTILE
    names = [str(value) for key, value in getattr(stage, "keywords", {}).items() if key.startswith("kernelName")]
    name = names[0] if names else ""
    # Without FlyDSL, aiter hands a FlyDSL name to CK, which ignores it.
    ignored = name.startswith("flydsl_") and not any(word in function for word in ("flydsl", "mxfp4"))
    return name if name and not ignored else "the heuristic kernel"


class TrialRow:
    """`fused_moe` under a table that holds this one row, or no row if `cells` is empty."""

    _active: ClassVar["TrialRow | None"] = None

    def __init__(self, device: Device, shape: MoeShape, cells: Cells) -> None:
        key = Key(device.gfx, device.cu_num, shape)
        self._shape = shape
        self._table = Table(MOE, (Row(key, {**key.cells(), **cells}),) if cells else ())
        chosen = self._activate()
        if cells and not chosen.obeys(cells):
            raise Unsupported(f"aiter ran {chosen} instead")
        self.quantises = chosen.ksplit <= 1

    def _activate(self) -> Launched:
        for variable in _INTERFERING:
            os.environ.pop(variable, None)
        if self._table.rows:
            os.environ["AITER_FLYDSL_FORCE"] = "0"
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, MOE.file_name)
            path.write_text(self._table.render())
            os.environ[MOE.variable] = str(path)
            forget_tables()
            TrialRow._active = self
            return launched(self._shape)  # this also makes aiter read the file, while it is there

    def __call__(self, *tensors: Tensor) -> Tensor:
        if TrialRow._active is not self:
            self._activate()
        return public_moe(*tensors)
