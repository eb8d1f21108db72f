"""A run's progress on stderr: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from tuner.report.text import duration
from tuner.tuning.progress import Step, Watcher

_QUIET_S = 30.0  # at most this long between two lines


class _Pace:
    """Words for a step, with the time that the phase has left at its pace so far."""

    def __init__(self, first: Step) -> None:
        self.phase, self._began, self._done_before = first.phase, time.monotonic(), first.done

    def words(self, step: Step) -> str:
        words = [f"{step.phase} {step.done}/{step.total}" if step.total else f"{step.phase} {step.done or ''}".rstrip()]
        left = step.seconds_left
        if left is None and step.total and self._done_before < step.done < step.total:
            left = (time.monotonic() - self._began) * (step.total - step.done) / (step.done - self._done_before)
        if step.subject:
            words.append(step.subject)
        if left is not None:
            words.append(f"about {duration(max(left, 0))} left")
        return ", ".join(words)


@contextmanager
def progress_bar() -> Iterator[Watcher]:
    """Without a terminal, a line comes for each phase, for each tenth of it, and after a long silence."""
    console, pace = Console(stderr=True), _Pace(Step("starting"))
    printed: tuple[object, float] = (None, 0.0)
    parts = (BarColumn(20), TextColumn("{task.description}", markup=False))
    with Progress(*parts, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("starting", total=None)

        def update(step: Step) -> None:
            nonlocal pace, printed, task
            if step.phase != pace.phase:
                bar.remove_task(task)
                pace, task = _Pace(step), bar.add_task(step.phase, total=step.total)
            bar.update(task, completed=step.done, total=step.total, description=pace.words(step))
            tenth = (step.phase, 10 * step.done // step.total if step.total else 0)
            if not console.is_terminal and (tenth != printed[0] or time.monotonic() > printed[1] + _QUIET_S):
                printed = (tenth, time.monotonic())
                print(pace.words(step), file=sys.stderr)

        yield update
