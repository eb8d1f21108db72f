"""Compares two sets of samples."""

import math
from dataclasses import dataclass
from statistics import median

from tuner.outcomes import Measured

MIN_GAIN = 1.03
FIRST_SAMPLES, CLEARLY_LOST = 3, 1.2  # a trial ends after so many samples if all are that many times the best


@dataclass(frozen=True)
class Speedup:
    """A ratio of medians, and its 95% interval."""

    ratio: float
    low: float
    high: float

    @property
    def is_worthwhile(self) -> bool:
        return self.ratio >= MIN_GAIN and self.low > 1


def speedup(new: Measured, old: Measured) -> Speedup:
    ratio = old.us / new.us
    margin = math.exp(1.96 * math.hypot(_log_error(new), _log_error(old)))
    return Speedup(ratio, ratio / margin, ratio * margin)


def _log_error(measured: Measured) -> float:
    """The standard error of the median's logarithm, from the median absolute deviation."""
    deviation = median(abs(math.log(sample / measured.us)) for sample in measured.samples_us)
    return 1.858 * deviation / math.sqrt(len(measured.samples_us))
