"""The arithmetic of native split-K kernels, whose slices of K are added into the 16-bit output with atomics.

Every add rounds, so an output whose slices nearly cancel is off by far more than 1% of itself. aiter's errRatio counts
just those outputs: a right kernel reaches 0.05 with 2 slices and 0.23 with 16.
"""

from math import sqrt

from tuner.ops.family import Arithmetic
from tuner.settings import Settings

_ATOMIC = "atomic adds: "
_ONE_ROUNDING = 0.00166  # the relative error of rounding to bf16
_MARGIN = 1.75  # admits kernels that truncate each slice, and the scatter of a small output


def with_atomic_adds(arithmetic: Arithmetic, slices: int) -> Arithmetic:
    """The same arithmetic, for a kernel that adds this many slices into its output."""
    return (*arithmetic, f"{_ATOMIC}{slices}") if slices > 1 else arithmetic


def atomic_adds(arithmetic: Arithmetic) -> int:
    """How many slices are added into the output; 1 for a kernel that rounds once."""
    return next((int(rule.removeprefix(_ATOMIC)) for rule in arithmetic if rule and rule.startswith(_ATOMIC)), 1)


def err_ratio_fault(err_ratio: float, rel_err: float, slices: int, settings: Settings) -> str:
    """Empty where errRatio is within its limit, or where the atomic adds explain the whole error.

    A limit that the user gave binds either way.
    """
    if err_ratio <= settings.err_ratio:
        return ""
    fault = f"errRatio {err_ratio:.3f} is above {settings.err_ratio}"
    if slices == 1 or settings.err_ratio_binds:
        return fault
    # The slices round once each, which counts as one rounding of the result. The sum after j of them holds
    # j / slices of the result's variance, and rounds too.
    explained = _MARGIN * _ONE_ROUNDING * sqrt(1 + sum(range(2, slices + 1)) / slices)
    return "" if rel_err <= explained else f"{fault}, and {slices} atomic adds do not explain an error of {rel_err:.2g}"
