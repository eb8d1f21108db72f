"""What can become of a trial."""

from dataclasses import asdict, dataclass
from enum import Enum
from statistics import median
from typing import Any


@dataclass(frozen=True)
class Measured:
    """The candidate was right, and the whole op took this long."""

    samples_us: tuple[float, ...]
    rel_err: float
    err_ratio: float = 0.0  # aiter's measure: the share of elements more than 1% off
    compile_s: float = 0.0
    timer: str = "recorded"
    kernel_us: float | None = None  # without activation quantisation, where that is a launch of its own

    @property
    def us(self) -> float:
        return round(median(self.samples_us), 6)


class Fault(str, Enum):
    WRONG = "wrong"
    UNSUPPORTED = "unsupported"
    OUT_OF_RESOURCES = "out_of_resources"
    CRASHED = "crashed"
    TIMED_OUT = "timed_out"
    BUILD_FAILED = "build_failed"
    INTERNAL_ERROR = "internal_error"  # an exception in our own code

    @property
    def may_pass(self) -> bool:
        """Tells whether the machine or the tuner can be the cause, so that another run may fare better."""
        return self not in (Fault.WRONG, Fault.UNSUPPORTED, Fault.CRASHED)


@dataclass(frozen=True)
class Failed:
    fault: Fault
    detail: str = ""
    rel_err: float | None = None
    compile_s: float = 0.0

    def __str__(self) -> str:
        return f"{self.fault.value} ({self.detail})" if self.detail else self.fault.value


Outcome = Measured | Failed


def status(outcome: Outcome) -> str:
    return "ok" if isinstance(outcome, Measured) else outcome.fault.value


def to_json(outcome: Outcome) -> dict[str, Any]:
    fields = asdict(outcome)
    fields.pop("fault", None)
    return {"status": status(outcome), **fields}


def from_json(stored: dict[str, Any]) -> Outcome:
    fields = {key: value for key, value in stored.items() if key != "status"}
    if stored["status"] == "ok":
        return Measured(**{**fields, "samples_us": tuple(fields["samples_us"])})
    return Failed(Fault(stored["status"]), **fields)
