"""Says whether one kernel or step is faster than another, and how surely."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median, stdev

from tuner.core.outcomes import Measured

MIN_GAIN = 1.03
FIRST_SAMPLES, CLEARLY_LOST = 3, 1.2  # a trial ends after so many samples if all are that many times the best
FASTER, SLOWER, SAME, CANNOT_TELL = "faster", "slower", "same", "cannot tell"
# Of a step's time. A smaller saving can be due to where the tensors happen to lie, and be a loss in the next process.
LEAST_SAVING = 0.002


@dataclass(frozen=True)
class Speedup:
    """This is a ratio of medians, and its 95% interval."""

    ratio: float
    low: float
    high: float

    def is_worthwhile(self, least_gain: float = MIN_GAIN) -> bool:
        return self.ratio >= least_gain and self.low > 1


def speedup(new: Measured, old: Measured) -> Speedup:
    ratio = old.us / new.us
    margin = math.exp(1.96 * math.hypot(_log_error(new), _log_error(old)))
    return Speedup(ratio, ratio / margin, ratio * margin)


def _log_error(measured: Measured) -> float:
    """Returns the standard error of the median's logarithm, from the median absolute deviation."""
    deviation = median(abs(math.log(sample / measured.us)) for sample in measured.samples_us)
    return 1.858 * deviation / math.sqrt(len(measured.samples_us))


@dataclass(frozen=True)
class Estimate:
    """This is a mean, and its 95% interval."""

    value: float
    low: float
    high: float


def mean_of(values: Sequence[float]) -> Estimate:
    """Returns Student's interval. It needs two values."""
    from scipy.special import stdtrit  # slow to import

    mean, margin = fmean(values), float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
    return Estimate(mean, mean - margin, mean + margin)


def speedup_of(ratios: Sequence[float]) -> Estimate:
    """Returns the geometric mean of each pair's speed-up."""
    logs = mean_of([math.log(ratio) for ratio in ratios])
    return Estimate(math.exp(logs.value), math.exp(logs.low), math.exp(logs.high))


def verdict(speedup: Estimate) -> str:
    if speedup.low > 1:
        return FASTER
    return SLOWER if speedup.high < 1 else CANNOT_TELL
