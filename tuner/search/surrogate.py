"""The default sampler, which has a model for each operation."""

from collections.abc import Iterable, Mapping

import numpy as np
from optuna.trial import FrozenTrial
from threadpoolctl import ThreadpoolController

from tuner.candidate import Candidate
from tuner.search.contest import Contest
from tuner.search.model import Model
from tuner.search.prior import Prior
from tuner.search.samplers import CandidateSampler
from tuner.search.study import ShapeStudy

_BEST_OF_HISTORY, _REST_OF_HISTORY = 20, 20


class SurrogateSampler(CandidateSampler):
    def __init__(
        self, seed: int, cu_num: int, history: Iterable[Contest] = (), priors: Mapping[str, Prior] | None = None
    ) -> None:
        super().__init__(seed)
        self._cu_num, self._threads = cu_num, ThreadpoolController()
        self._history = [self._abridged(contest) for contest in history if contest.best]
        self._priors = priors or {}
        self._models: dict[str, Model] = {}

    def _abridged(self, contest: Contest) -> Contest:
        """Its best trials and a sample of the rest, so that the model can consult several shapes."""
        ranked = contest.ranking()
        rest = self.rng.permutation(np.arange(_BEST_OF_HISTORY, len(ranked)))[:_REST_OF_HISTORY]
        return Contest(contest.shape, observations=[*ranked[:_BEST_OF_HISTORY], *(ranked[index] for index in rest)])

    def choose(self, study: ShapeStudy, trial: FrozenTrial) -> Candidate:
        op = study.shape.OP
        if op not in self._models:
            studies = [other for other in self.studies.values() if op == other.shape.OP]
            history = [contest for contest in self._history if op == contest.shape.OP]
            self._models[op] = Model(studies, history, self._priors.get(op), self._cu_num, self.rng)
        with self._threads.limit(limits=1):  # the matrices are small, and the cores are busy compiling
            return self._models[op].choose(study)
