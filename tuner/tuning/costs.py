"""Rough costs in seconds: for --dry-run, for --time-budget, and for weighing one trial against another."""

import math
from collections.abc import Collection
from functools import lru_cache

from tuner.core.machine import Device, Machine
from tuner.core.shape import Shape
from tuner.ops.family import available
from tuner.ops.registry import families_on, op_of
from tuner.search.settings import SEARCH

USUAL_FINALISTS = 2  # that are usually within reach
START_S = 5.0  # from the command to the first trial
PROOF_START_S = 1.5  # of the fresh process, which has imported torch by then
REPLAYED_TRIAL_S, REPLAYED_RACE_S = 0.01, 0.02
_TRIAL_S = 0.014  # of checking and timing a kernel that takes no time
_INTERPRETER_LIMIT = 2**23  # elements
_GPU_FLOPS, _GPU_BYTES_PER_S, _DRAWN_PER_S = 3e14, 2e12, 5e10
_LAUNCH_S = 4e-6
_JUDGING_PASSES = 12  # over an output, in one comparison with its reference
_CPU_FLOPS, _CPU_WEIGHTS_PER_S = 5e10, 2e8


def too_large(shape: Shape, device: Device) -> str | None:
    """Says why the shape does not fit the device."""
    work = shape.work()
    if _is_interpreted(shape, device) and work.weights + 4 * work.activations > _INTERPRETER_LIMIT:
        return f"too large for the CPU interpreter, whose limit is about {_INTERPRETER_LIMIT:,} weights; it needs a GPU"
    needed = max(2 * work.weights, 3 * work.weight_bytes) + 24 * work.activations
    if device.memory and needed > 0.8 * device.memory:
        gib, has = needed / 2**30, device.memory / 2**30
        return f"too large: checking it takes about {gib:,.0f} GiB, and the device has {has:.0f}"
    return None


def call_seconds(shape: Shape, device: Device) -> float:
    work = shape.work()
    if _is_interpreted(shape, device):
        return 0.1 * work.launches + work.weights * math.ceil(shape.batch / 64) / 1e6
    if device.kind == "cpu":
        return work.flops / _CPU_FLOPS + work.weights / _CPU_WEIGHTS_PER_S
    return work.launches * _LAUNCH_S + work.flops / _GPU_FLOPS + work.weight_bytes / _GPU_BYTES_PER_S


def held_bytes(shapes: Collection[Shape]) -> float:
    """Returns the size of the operands and references of these shapes' trials and audits.

    A layer's shapes share its weights.
    """
    layers = [shape.work() for shape in {shape.with_batch(1) for shape in shapes}]
    return sum(work.weights * work.operand_bits / 4 for work in layers) + sum(
        14 * shape.work().activation_bytes for shape in shapes
    )


def share_compiled(shapes: int) -> float:
    """Returns the share of trials that need a new kernel, among so many shapes that share their kernels."""
    return min(2 / math.sqrt(shapes), 1.0)


def sampled_trials(worthwhile: float, families: int) -> int:
    """Returns how many trials the stopping rule usually allows, of which about half come after the last gain."""
    return round(SEARCH.first_trials + math.sqrt(2 * SEARCH.luck * families / worthwhile))


def trial_seconds(shape: Shape, device: Device, devices: int, compile_s: float) -> float:
    """Returns the time from one trial to the next.

    `compile_s` is the time between compiled candidates, with all compilers at work.
    """
    call_s = call_seconds(shape, device)
    own = 5 * call_s if device.kind == "cpu" else _TRIAL_S + 7 * call_s + 2 * _judging_seconds(shape)
    return max(own / devices, compile_s)


def race_seconds(shape: Shape, device: Device, places: int, call_s: float) -> float:
    """Returns the time of the audits and the race, with this many finalists and the default."""
    entrants = places + 1
    if device.kind == "cpu":
        return 10 * entrants * call_s
    return 3 * _case_seconds(shape, call_s) + entrants * (_TRIAL_S + 12 * call_s + 3 * _judging_seconds(shape))


def proof_seconds(shape: Shape, device: Device, call_s: float) -> float:
    if device.kind == "cpu":
        return 12 * call_s
    return 2 * (_case_seconds(shape, call_s) + _TRIAL_S + 10 * call_s + 2 * _judging_seconds(shape))


def _case_seconds(shape: Shape, call_s: float) -> float:
    """Returns the time to draw its data and work out the reference, in float32."""
    return 0.002 + shape.work().weights / _DRAWN_PER_S + 8 * call_s


def _judging_seconds(shape: Shape) -> float:
    return _JUDGING_PASSES * shape.work().activation_bytes / _GPU_BYTES_PER_S


@lru_cache(maxsize=2**14)
def _is_interpreted(shape: Shape, device: Device) -> bool:
    """Tells whether Triton's interpreter runs some of its candidates. torch is hundreds of times faster."""
    if device.kind != "cpu":
        return False
    families = available(families_on(Machine(device), op_of(shape).families).values())
    return any(family.compiles and family.does(shape) for family in families)
