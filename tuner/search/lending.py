"""A shape that stops early has seen only the early winners of other shapes, so it is offered their last ones too."""

from collections.abc import Iterable, Sequence

import numpy as np

from tuner.candidate import Candidate
from tuner.ops.tiles import SPLIT_PARAMETERS, tiles
from tuner.search.features import RESIDENT_BLOCKS, division
from tuner.search.study import ShapeStudy
from tuner.shape import Shape

_LENDERS = 8
_SPLITS = range(17)


class Lending:
    def __init__(self, borrowers: Iterable[ShapeStudy], everyone: Sequence[ShapeStudy], cu_num: int) -> None:
        sizes = np.log([study.shape.work().products[0] for study in everyone])
        ops = np.array([study.shape.OP for study in everyone])
        self._cu_num = cu_num
        self._pairs: list[tuple[ShapeStudy, ShapeStudy]] = []
        self._lent: set[tuple[ShapeStudy, ShapeStudy, Candidate]] = set()
        for study in borrowers:
            peers = np.flatnonzero(ops == study.shape.OP)
            apart = np.abs(sizes[peers] - np.log(study.shape.work().products[0])).sum(1)
            nearest = (everyone[index] for index in peers[np.argsort(apart, kind="stable")[: _LENDERS + 1]])
            self._pairs += [(study, lender) for lender in nearest if lender is not study]

    def offer_winners(self) -> None:
        """To each borrower, those of the shapes whose sizes are closest."""
        for study, lender in self._pairs:
            for winner in (contest.best.candidate for contest in lender.contests.values() if contest.best):
                if (study, lender, winner) not in self._lent:
                    self._lent.add((study, lender, winner))
                    study.offer(self._resplit(winner, lender.shape, study))

    def _resplit(self, winner: Candidate, home: Shape, study: ShapeStudy) -> Candidate:
        """The same kernel, split so that it fills the device as it does at home."""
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
        return float(np.log(min(per_unit, RESIDENT_BLOCKS)))
