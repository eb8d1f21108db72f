"""How a run tells of its progress."""

from collections.abc import Callable
from typing import NamedTuple


class Step(NamedTuple):
    phase: str
    done: int = 0
    total: int | None = None
    subject: str = ""  # what was done last
    seconds_left: float | None = None  # where a time budget says


Watcher = Callable[[Step], None]
