"""Optuna samplers over a finite list of legal candidates.

Optuna's own samplers draw each parameter freely, so they repeat configurations and propose illegal ones.
"""

from abc import abstractmethod
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial

from tuner.core.candidate import Candidate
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
        """Returns one of the study's candidates that is new to it."""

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
        return _draw(study, self.rng)


class OptunaSampler(CandidateSampler):
    """This is one of Optuna's samplers on each shape alone.

    Its proposal becomes the nearest legal and new candidate.
    """

    def __init__(self, seed: int, sampler: BaseSampler) -> None:
        super().__init__(seed)
        self._sampler = sampler

    def choose(self, study: ShapeStudy, trial: FrozenTrial) -> Candidate:
        distributions = study.encoding.distributions
        varying = {name: distribution for name, distribution in distributions.items() if not distribution.single()}
        wanted = study.encoding.encode(study.candidates[0]) | self._proposal(study.study, trial, varying)
        proposal, untried = study.encoding.decode(wanted), _untried(study)
        params = set(proposal.params)
        shared = [len(params.intersection(c.params)) + (c.family == proposal.family) for c in untried]
        return untried[np.argmax(shared + self.rng.random(len(shared)))]

    def _proposal(self, study: Study, trial: FrozenTrial, space: dict[str, BaseDistribution]) -> dict[str, Any]:
        joint = self._sampler.sample_relative(study, trial, self._sampler.infer_relative_search_space(study, trial))
        return joint | {
            name: self._sampler.sample_independent(study, trial, name, distribution)
            for name, distribution in space.items()
            if name not in joint
        }


def _untried(study: ShapeStudy) -> list[Candidate]:
    group = study.next_group()
    families = group.families_to_try()
    return [c for c in group.candidates if c.family in families and group.is_untried(c)]


def _draw(study: ShapeStudy, rng: np.random.Generator) -> Candidate:
    """Draws a family and then a candidate, so that a large family does not crowd out a small one."""
    families: dict[str, list[Candidate]] = {}
    for candidate in _untried(study):
        families.setdefault(candidate.family, []).append(candidate)
    members = families[sorted(families)[rng.integers(len(families))]]
    return members[rng.integers(len(members))]
