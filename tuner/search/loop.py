"""Keeps a runner busy with the trials of all the studies."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

import numpy as np

from tuner.core.candidate import Candidate
from tuner.core.outcomes import Failed, Fault, Outcome
from tuner.core.shape import Shape
from tuner.ops.tiles import SPLIT_PARAMETERS, tiles
from tuner.runners import Runner
from tuner.search.settings import SEARCH
from tuner.search.study import ShapeStudy
from tuner.search.surrogate.features import division

_TICK_S, _SWITCH_S = 0.2, 1e-4
_SPLITS = range(17)


def search(
    studies: Sequence[ShapeStudy],
    runner: Runner,
    on_trial: Callable[[ShapeStudy], None] = lambda study: None,
    has_time: Callable[[], bool] | None = None,
    stop_early: bool = True,
    past_settled: bool = False,
    finished: Sequence[ShapeStudy] = (),
) -> None:
    """Runs trials until every study is settled. They take turns, so that each can use what the others have found.

    Under a time limit or the stopping rule, shapes get more turns the less a trial of theirs has to gain. So those that
    matter most and are quick to time go ahead, and teach the others. With `past_settled`, what time is left goes to
    settled shapes. When it is up, only shapes that have no sound candidate yet go on. Studies that stop early end with
    the winners of their neighbours, here and among `finished`.
    """
    stopping_early = (study for study in studies if study.worthwhile and not study.is_settled)
    neighbours = NeighbourWinners(stopping_early, [*studies, *finished], runner.machine.device.cu_num)

    def next_study(is_late: bool) -> ShapeStudy | None:
        if is_late:
            lacking = (s for s in studies if s.remaining > 0 and not s.best_us and not s.pending)
            return next((study for study in lacking if study.asked < 2 * SEARCH.first_look), None)
        if all(study.is_settled for study in studies):
            neighbours.offer_winners()
        waiting = [study for study in studies if not study.is_settled]
        if past_settled and not waiting:
            waiting = [study for study in studies if study.remaining > 0]
        earliest = min(waiting, key=lambda study: study.asked, default=None)
        if earliest is None or (earliest.asked < SEARCH.first_look if has_time else not earliest.worthwhile):
            return earliest
        # What a search still stands to gain shrinks about as 1/n, so one more trial gains about 1/n squared.
        return max(waiting, key=lambda study: (_worth(study) / (study.asked + 1) ** 2, -study.asked))

    for family in {candidate.family for study in studies for candidate in study.outcomes}:  # of an earlier run
        _give_up_if_hopeless(studies, family)
    flying: dict[Future[Outcome], tuple[ShapeStudy, Candidate]] = {}
    with _quick_turns(), ThreadPoolExecutor(runner.slots) as threads:
        try:
            while True:
                is_late = has_time is not None and not has_time()
                while len(flying) < runner.slots and (study := next_study(is_late)):
                    candidate, to_beat = study.ask(stop_early)
                    flying[threads.submit(runner.run, study.shape, candidate, to_beat)] = study, candidate
                if not flying or (is_late and all(study.best_us for study, _ in flying.values())):
                    return
                for future in wait(flying, _TICK_S, FIRST_COMPLETED).done:
                    outcome = future.result()
                    study, candidate = flying.pop(future)
                    study.tell(candidate, outcome)
                    if isinstance(outcome, Failed):
                        _give_up_if_hopeless(studies, candidate.family)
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


def _worth(study: ShapeStudy) -> float:
    return 1 / study.worthwhile if study.worthwhile else study.best_us or 0.0


@contextmanager
def _quick_turns() -> Iterator[None]:
    """While the sampler computes, a thread that hands the GPU its next trial would wait 5 ms at each system call."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_S)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


def _give_up_if_hopeless(studies: Sequence[ShapeStudy], family: str) -> None:
    """Ends the search of a family that has been wrong often and never sound, for the shapes that it was wrong on."""
    wrong = []
    for study in studies:
        for outcome in (outcome for candidate, outcome in study.outcomes.items() if candidate.family == family):
            if not isinstance(outcome, Failed):
                return
            if outcome.fault is Fault.WRONG:
                wrong.append(study)
    if len(wrong) >= SEARCH.hopeless:
        for study in dict.fromkeys(wrong):
            study.give_up(family)


class NeighbourWinners:
    def __init__(self, stopping_early: Iterable[ShapeStudy], everyone: Sequence[ShapeStudy], cu_num: int) -> None:
        sizes = np.log([study.shape.work().products[0] for study in everyone])
        ops = np.array([study.shape.OP for study in everyone])
        self._cu_num = cu_num
        self._pairs: list[tuple[ShapeStudy, ShapeStudy]] = []
        self._offered: set[tuple[ShapeStudy, ShapeStudy, Candidate]] = set()
        for study in stopping_early:
            peers = np.flatnonzero(ops == study.shape.OP)
            apart = np.abs(sizes[peers] - np.log(study.shape.work().products[0])).sum(1)
            nearest = (everyone[index] for index in peers[np.argsort(apart, kind="stable")[: SEARCH.neighbours + 1]])
            self._pairs += [(study, neighbour) for neighbour in nearest if neighbour is not study]

    def offer_winners(self) -> None:
        """Offers each shape the winners of those whose sizes are closest."""
        for study, neighbour in self._pairs:
            for winner in (group.best.candidate for group in neighbour.groups.values() if group.best):
                if (study, neighbour, winner) not in self._offered:
                    self._offered.add((study, neighbour, winner))
                    study.offer(self._resplit(winner, neighbour.shape, study))

    def _resplit(self, winner: Candidate, home: Shape, study: ShapeStudy) -> Candidate:
        """Returns the same kernel, split so that it fills the device as it does at home."""
        values, wanted = winner.values(), self._fill(winner, home)
        variants = (
            Candidate.of(winner.family, values | {name: splits})
            for name in values.keys() & SPLIT_PARAMETERS
            for splits in _SPLITS
        )
        legal = filter(study.has, variants)
        return min(legal, key=lambda variant: abs(self._fill(variant, study.shape) - wanted), default=winner)

    def _fill(self, candidate: Candidate, shape: Shape) -> float:
        ((per_unit, _, _),) = division(shape.work().products[0], np.array(tiles(candidate)[:1], float), self._cu_num)
        return float(np.log(min(per_unit, SEARCH.resident_blocks)))
