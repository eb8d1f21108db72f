"""Keeps a runner busy with the trials of all the studies."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from tuner.candidate import Candidate
from tuner.outcomes import Outcome
from tuner.runners import Runner
from tuner.search.study import ShapeStudy


def search(
    studies: Sequence[ShapeStudy], runner: Runner, on_trial: Callable[[], None] = lambda: None
) -> None:
    """The studies take turns, so that each can use what the others have found."""
    flying: dict[Future[Outcome], tuple[ShapeStudy, Candidate]] = {}
    with ThreadPoolExecutor(runner.slots) as threads:
        try:
            while True:
                while len(flying) < runner.slots and (study := _next_study(studies)):
                    candidate = study.ask()
                    flying[threads.submit(runner.run, study.shape, candidate, study.best_us)] = (
                        study,
                        candidate,
                    )
                if not flying:
                    return
                for future in wait(flying, return_when=FIRST_COMPLETED).done:
                    study, candidate = flying.pop(future)
                    study.tell(candidate, future.result())
                    on_trial()
        except BaseException:
            runner.cancel()
            raise


def _next_study(studies: Sequence[ShapeStudy]) -> ShapeStudy | None:
    return min(
        (study for study in studies if study.remaining > 0), key=lambda study: study.asked, default=None
    )
