"""The default sampler, which has a model for each operation."""

import sys
from collections.abc import Iterable, Mapping

import numpy as np
from optuna.trial import FrozenTrial
from threadpoolctl import ThreadpoolController

from tuner.core.candidate import Candidate
from tuner.search.groups import CandidateGroup
from tuner.search.samplers import CandidateSampler
from tuner.search.settings import SEARCH
from tuner.search.study import ShapeStudy
from tuner.search.surrogate.model import TimeModel
from tuner.search.surrogate.prior import Prior


class SurrogateSampler(CandidateSampler):
    def __init__(
        self,
        seed: int,
        cu_num: int,
        history: Iterable[CandidateGroup] = (),
        priors: Mapping[str, Prior] | None = None,
        compilers: int = sys.maxsize,
    ) -> None:
        super().__init__(seed)
        self._compilers = compilers
        self._cu_num, self._threads = cu_num, ThreadpoolController()
        self._history = [self._abridged(group) for group in history if group.best]
        self._priors = priors or {}
        self.models: dict[str, TimeModel] = {}

    def _abridged(self, group: CandidateGroup) -> CandidateGroup:
        """Returns its best trials and a sample of the rest, so that the model can consult several shapes."""
        ranked = group.ranking()
        rest = self.rng.permutation(np.arange(SEARCH.history, len(ranked)))[: SEARCH.history]
        return CandidateGroup(group.shape, observations=[*ranked[: SEARCH.history], *(ranked[index] for index in rest)])

    def choose(self, study: ShapeStudy, trial: FrozenTrial) -> Candidate:
        op = study.shape.OP
        if op not in self.models:
            studies = [other for other in self.studies.values() if op == other.shape.OP]
            history = [group for group in self._history if op == group.shape.OP]
            self.models[op] = TimeModel(studies, history, self._priors.get(op), self._cu_num, self.rng, self._compilers)
        with self._threads.limit(limits=1):  # the matrices are small, and the cores are busy compiling
            return self.models[op].choose(study)
