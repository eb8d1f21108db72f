"""A shape that stops early has seen only the early winners of other shapes, so it is offered their last ones too."""

from collections.abc import Iterable, Sequence

import numpy as np

from tuner.search.study import ShapeStudy

_LENDERS = 8

Lenders = dict[ShapeStudy, list[ShapeStudy]]


def nearest_studies(borrowers: Iterable[ShapeStudy], everyone: Sequence[ShapeStudy]) -> Lenders:
    """For each borrower, the others of its operation whose sizes are closest."""
    sizes = np.log([study.shape.work().products[0] for study in everyone])
    ops = np.array([study.shape.OP for study in everyone])
    lenders = {}
    for study in borrowers:
        peers = np.flatnonzero(ops == study.shape.OP)
        apart = np.abs(sizes[peers] - np.log(study.shape.work().products[0])).sum(1)
        nearest = (everyone[index] for index in peers[np.argsort(apart, kind="stable")[: _LENDERS + 1]])
        lenders[study] = [other for other in nearest if other is not study]
    return lenders


def lend_winners(lenders: Lenders) -> None:
    for study, others in lenders.items():
        for contest in (contest for other in others for contest in other.contests.values()):
            if contest.best:
                study.offer(contest.best.candidate)
