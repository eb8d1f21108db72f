"""The verdict on pairs of measurements. Each pair is taken close together, so that drift cancels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

FASTER, SLOWER, SAME, CANNOT_TELL = "faster", "slower", "same", "cannot tell"
# Of a step's time. A smaller saving can be due to where the tensors happen to lie, and be a loss in the next process.
LEAST_SAVING = 0.002


@dataclass(frozen=True)
class Estimate:
    """A mean, and its 95% interval."""

    value: float
    low: float
    high: float


def mean_of(values: Sequence[float]) -> Estimate:
    """Student's interval. It needs two values."""
    from scipy.special import stdtrit  # slow to import

    mean, margin = fmean(values), float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
    return Estimate(mean, mean - margin, mean + margin)


def speedup_of(ratios: Sequence[float]) -> Estimate:
    """The geometric mean of each pair's speed-up."""
    logs = mean_of([math.log(ratio) for ratio in ratios])
    return Estimate(math.exp(logs.value), math.exp(logs.low), math.exp(logs.high))


def verdict(speedup: Estimate) -> str:
    if speedup.low > 1:
        return FASTER
    return SLOWER if speedup.high < 1 else CANNOT_TELL
