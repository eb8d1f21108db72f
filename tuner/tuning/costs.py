"""Rough costs in seconds, for --dry-run and for keeping time back under --time-budget. No result rests on them."""

import math

from tuner.machine import Device
from tuner.shape import Shape

_FINALISTS = 2  # that are usually within reach
START_S = 8.0  # of a process that imports torch and opens the device
_INTERPRETER_LIMIT = 2**23  # elements
_GPU_FLOPS, _GPU_BYTES_PER_S, _DRAWN_PER_S = 1e14, 1e12, 5e9


def too_large(shape: Shape, device: Device) -> str | None:
    """Why the shape does not fit the device."""
    work = shape.work()
    if device.kind == "cpu" and work.weights + 4 * work.activations > _INTERPRETER_LIMIT:
        return f"too large for the CPU interpreter, whose limit is about {_INTERPRETER_LIMIT:,} weights; it needs a GPU"
    needed = 2 * work.weights + 24 * work.activations
    if device.memory and needed > 0.8 * device.memory:
        gib, has = needed / 2**30, device.memory / 2**30
        return f"too large: checking it takes about {gib:,.0f} GiB, and the device has {has:.0f}"
    return None


def call_seconds(shape: Shape, device: Device) -> float:
    work = shape.work()
    if device.kind == "cpu":
        return 0.1 * work.launches + work.weights * math.ceil(shape.batch / 64) / 1e6
    return work.flops / _GPU_FLOPS + work.weights / 2 / _GPU_BYTES_PER_S


def tuning_seconds(shape: Shape, device: Device, trials: int, devices: int, compile_s: float) -> float:
    """A shape's search and finish. `compile_s` is the time between compiled candidates, with all compilers at work."""
    call_s = call_seconds(shape, device)
    trial_s = (5 * call_s if device.kind == "cpu" else 0.06 + 20 * call_s) / devices
    return trials * max(trial_s, compile_s) + finish_seconds(shape, device, _FINALISTS) / devices


def finish_seconds(shape: Shape, device: Device, places: int, call_s: float | None = None) -> float:
    """Audits, the race and the proof, with this many finalists and the default."""
    call_s, entrants = call_s or call_seconds(shape, device), places + 1
    if device.kind == "cpu":
        return (10 * entrants + 12) * call_s
    references = 4 * entrants + 3
    return references * (0.04 + shape.work().weights / _DRAWN_PER_S) + 70 * (entrants + 2) * call_s
