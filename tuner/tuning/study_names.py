"""The names of stored studies. A trial counts as a measurement only under all that could have changed it.

A name that changes orphans every stored study. So what format 1 put into the digest is fixed here, and a later
setting enters it only where it differs from its default.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict

from tuner.shape import Shape
from tuner.store.manifest import RunRecord, RunSettings

_ALWAYS = ("seed", "routing", "shared_experts", "err_ratio", "warmup", "iters", "sampler", "exhaustive")
_BUDGETS = ("timeout_s", "trials", "time_budget_s")  # a larger one goes on from a smaller one
_METHOD = "0.1.0"  # stands for our version: it changes only when earlier measurements no longer count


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
