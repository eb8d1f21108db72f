"""The places of the marks in the report's two plots of a model's steps, which share their axis of batch sizes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tuner.tables.comparison import StepGain

LEFT, RIGHT, TOP, BOTTOM = 50, 500, 10, 200  # of the area inside the axes
_INSET = 14  # of the first and the last batch size
_MOST_TICKS = 6
_MOST_LINEAR = 12  # times the shortest step; a wider range gets a logarithmic axis


class Tick(NamedTuple):
    place: float
    label: str


@dataclass(frozen=True)
class Axis:
    place: Callable[[float], float]
    values: Sequence[float]  # that get a tick

    @property
    def ticks(self) -> list[Tick]:
        return [Tick(self.place(value), f"{value:g}") for value in self.values]


class StepPlot(NamedTuple):
    batch: Axis
    ms: Axis
    percent: Axis  # of the time before, that is saved
    is_logarithmic: bool  # the axis of milliseconds


def step_plot(steps: Sequence[StepGain]) -> StepPlot:
    batches = sorted(step.batch for step in steps)
    times = [ms for step in steps for ms in (step.before_ms, step.after_ms)]
    percents = [100 * ms / step.before_ms for step in steps for ms in (step.saved_ms, *(step.interval_ms or ()))]
    powers = [2**power for power in range(batches[-1].bit_length()) if 2**power >= batches[0]]
    shown = batches if len(batches) <= 2 else powers[:: 1 + len(powers) // 10] or batches[:: len(batches) - 1]
    across = Axis(_scale(batches[0], batches[-1], LEFT + _INSET, RIGHT - _INSET, math.log), shown)
    is_wide = max(times) > _MOST_LINEAR * min(times) > 0
    return StepPlot(across, _logarithmic(times) if is_wide else _linear(times), _linear(percents), is_wide)


def _scale(
    low: float, high: float, start: float, end: float, warp: Callable[[float], float]
) -> Callable[[float], float]:
    span = warp(high) - warp(low)
    return lambda value: round(start + (end - start) * ((warp(value) - warp(low)) / span if span else 0.5), 1)


def _linear(values: Sequence[float]) -> Axis:
    """The axis always has zero on it."""
    low, high = min(0, *values), max(0, *values)
    least = (high - low or 1) / (_MOST_TICKS - 1)
    step = next(size for size in _round_numbers(least) if size >= least)
    ticks = [step * count for count in range(math.floor(low / step), max(math.ceil(high / step), 1) + 1)]
    return Axis(_scale(ticks[0], ticks[-1], BOTTOM, TOP, float), ticks)


def _logarithmic(values: Sequence[float]) -> Axis:
    low = max(size for size in _round_numbers(min(values)) if size <= min(values))
    high = next(size for size in _round_numbers(max(values)) if size >= max(values))
    decades = (10.0**power for power in range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1))
    return Axis(_scale(low, high, BOTTOM, TOP, math.log), sorted({low, *decades, high}))


def _round_numbers(near: float) -> list[float]:
    return [digit * 10.0 ** math.floor(math.log10(near)) for digit in (0.5, 1, 2, 5, 10)]
