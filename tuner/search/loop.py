"""Keeps a runner busy with the trials of all the studies."""

import math
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from tuner.candidate import Candidate
from tuner.outcomes import Outcome
from tuner.runners import Runner
from tuner.search.study import ShapeStudy

_FIRST_LOOK = 4  # trials that every shape gets before time goes where it pays most
_TICK_S = 0.2


def search(
    studies: Sequence[ShapeStudy],
    runner: Runner,
    on_trial: Callable[[ShapeStudy], None] = lambda study: None,
    has_time: Callable[[], bool] | None = None,
    stop_early: bool = True,
) -> None:
    """The studies take turns, so that each can use what the others have found.

    Under a time limit the turns go where most time can be saved. When it is up, only shapes that have no
    sound candidate yet go on.
    """
    flying: dict[Future[Outcome], tuple[ShapeStudy, Candidate]] = {}
    with ThreadPoolExecutor(runner.slots) as threads:
        try:
            while True:
                is_late = has_time is not None and not has_time()
                while len(flying) < runner.slots and (study := _next_study(studies, has_time is not None, is_late)):
                    candidate, to_beat = study.ask(), study.best_us if stop_early else None
                    flying[threads.submit(runner.run, study.shape, candidate, to_beat)] = study, candidate
                if not flying or (is_late and all(study.best_us for study, _ in flying.values())):
                    return
                for future in wait(flying, _TICK_S, FIRST_COMPLETED).done:
                    outcome = future.result()
                    study, candidate = flying.pop(future)
                    study.tell(candidate, outcome)
                    on_trial(study)
        finally:
            if flying:
                runner.cancel()
                threads.shutdown()
                runner.resume()
                # After a failed write, another could land behind half a line.
                can_store = not isinstance(sys.exc_info()[1], OSError)
                for future, (study, candidate) in flying.items():
                    if can_store and not future.exception():
                        study.tell(candidate, future.result())


def _next_study(studies: Sequence[ShapeStudy], is_timed: bool, is_late: bool) -> ShapeStudy | None:
    waiting = [study for study in studies if study.remaining > 0]
    if is_late:
        return next((s for s in waiting if not s.best_us and not s.pending and s.asked < 2 * _FIRST_LOOK), None)
    return max(waiting, key=_likely_saving if is_timed else lambda study: -study.asked, default=None)


def _likely_saving(study: ShapeStudy) -> tuple[float, float]:
    """What a search still stands to gain shrinks about as 1/n, so one more trial gains about 1/n squared."""
    if study.asked < _FIRST_LOOK:
        return math.inf, -study.asked
    return (study.best_us or 0.0) / study.asked**2, -study.asked
