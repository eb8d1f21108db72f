"""The names of stored studies. A trial counts as a measurement only under all that could have changed it.

A name that changes orphans every stored study. So what format 1 put into the digest is fixed here, and a later
setting enters it only where it differs from its default.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING

from tuner.core.shape import Shape
from tuner.core.table import Key
from tuner.tables.manifest import RunRecord, RunSettings

if TYPE_CHECKING:  # it imports Optuna
    from tuner.search.journal import Journal, StoredStudy

_ALWAYS = ("seed", "routing", "shared_experts", "err_ratio", "warmup", "iters", "sampler", "exhaustive")
_BUDGETS = ("timeout_s", "trials", "time_budget_s")  # a larger one goes on from a smaller one
_METHOD = "0.1.0"  # stands for our version: it changes only when earlier measurements no longer count


def open_study(
    journal: "Journal", shape: Shape, run: RunRecord, conditions: Mapping[str, str], seen: Mapping[Shape, set[str]]
) -> "StoredStudy":
    """Returns the shape's study on this device.

    A name holds the device's name alone, which a partitioned GPU shares with a whole one. So a study also notes its gfx
    and CU count. One that lacks the note is taken for this device's, unless the directory has `seen` another.
    """
    name, device = study_name(shape, run, conditions), f"{run.device.gfx} {run.device.cu_num}"
    study = journal.open(name)
    gfx = {other for other in seen.get(shape, ()) if other.startswith(f"{run.device.gfx} ")}
    may_be_ours = not study.trials() or gfx <= {device}
    if study.get("device") != device and (study.get("device") or not may_be_ours):
        study = journal.open(f"{name} {device}")
    if not study.get("device") and (not study.trials() or run.mode == "live"):
        study.set("device", device)
    return study


def devices_by_shape(keys: Iterable[Key]) -> dict[Shape, set[str]]:
    devices: dict[Shape, set[str]] = {}
    for key in keys:
        devices.setdefault(key.shape, set()).add(f"{key.gfx} {key.cu_num}")
    return devices


def study_name(shape: Shape, run: RunRecord, conditions: Mapping[str, str]) -> str:
    defaults = asdict(RunSettings())
    settings = {
        name: value for name, value in asdict(run.settings).items() if name in _ALWAYS or value != defaults[name]
    }
    # Format 1 had no word for this. A limit other than the default implies it, and only AMD's kernels are affected.
    if run.settings.err_ratio != RunSettings.err_ratio or run.mode != "live" or not run.device.gfx.startswith("gfx"):
        settings.pop("err_ratio_binds", None)
    described = {
        "mode": run.mode,
        "versions": {name: _METHOD if name == "aiter-tuner" else version for name, version in run.versions.items()},
        "search_spaces": None,
        "settings": settings | dict.fromkeys(_BUDGETS),
        **conditions,
    }
    return f"{'x'.join(map(str, shape.sizes))} {digest([described, shape.stored_cells()])}"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]
