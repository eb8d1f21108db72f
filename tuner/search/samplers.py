"""Optuna samplers over a finite list of legal candidates.

Optuna's own samplers draw each parameter freely, so they repeat configurations and propose illegal ones.
"""

from abc import abstractmethod
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import TPESampler
from optuna.trial import FrozenTrial

from tuner.candidate import Candidate
from tuner.search.study import ShapeStudy, StudySampler


class CandidateSampler(StudySampler):
    """Proposes whole candidates. One sampler serves all the studies of a run."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.studies: dict[str, ShapeStudy] = {}

    def enrol(self, study: ShapeStudy) -> None:
        self.studies[study.study.study_name] = study

    @abstractmethod
    def choose(self, study: ShapeStudy, trial: FrozenTrial) -> Candidate:
        """One of the study's candidates that is new to it."""

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self.studies[study.study_name].encoding.distributions

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        ours = self.studies[study.study_name]
        return ours.encoding.encode(self.choose(ours, trial))

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise ValueError(f"{param_name} is not a parameter of any candidate")


class RandomSampler(CandidateSampler):
    def choose(self, study: ShapeStudy, trial: FrozenTrial) -> Candidate:
        return draw(study, self.rng)


class TpeSampler(CandidateSampler):
    """Optuna's TPE on each shape alone. Its proposal becomes the nearest candidate that is legal and new."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._tpe = TPESampler(seed=seed % 2**32)

    def choose(self, study: ShapeStudy, trial: FrozenTrial) -> Candidate:
        wanted = {
            name: self._tpe.sample_independent(study.study, trial, name, distribution)
            for name, distribution in study.encoding.distributions.items()
        }
        proposal = study.encoding.decode(wanted)
        params, untried = set(proposal.params), list(filter(study.is_new, study.candidates))
        shared = [len(params.intersection(c.params)) + (c.family == proposal.family) for c in untried]
        return untried[np.argmax(shared + self.rng.random(len(shared)))]


def draw(study: ShapeStudy, rng: np.random.Generator) -> Candidate:
    """Draws a family and then a candidate, so that a large family does not crowd out a small one."""
    families: dict[str, list[Candidate]] = {}
    for candidate in filter(study.is_new, study.candidates):
        families.setdefault(candidate.family, []).append(candidate)
    names = sorted(study.untried_families() or families)
    members = families[names[rng.integers(len(names))]]
    return members[rng.integers(len(members))]
