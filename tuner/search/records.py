"""Our candidates as Optuna's parameters, and our outcomes as its trials, and back.

A failure is a complete trial that breaks the constraint "sound". A candidate whose timing was cut short is pruned.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from optuna import Study, Trial
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.pruners import BasePruner
from optuna.trial import FrozenTrial, TrialState, create_trial

from tuner.core import outcomes
from tuner.core.candidate import Candidate, Value
from tuner.core.outcomes import Failed, Outcome
from tuner.core.statistics import CLEARLY_LOST, FIRST_SAMPLES
from tuner.search.groups import Observation

# Optuna stores the choices with every trial, so a longer list (hundreds of kernel names) goes by index.
_MOST_CHOICES = 32
_TO_BEAT = "to_beat_us"
FORECAST = "forecast"  # of a trial that the sampler chose, so that a study which has stopped stays so


class Encoding:
    """Gives every candidate the same parameters, with None for those that its family lacks."""

    def __init__(self, candidates: Iterable[Candidate]) -> None:
        self._candidates = candidates = list(candidates)
        seen: dict[str, set[Value | None]] = {"family": {candidate.family for candidate in candidates}}
        for name, value in {pair for candidate in candidates for pair in candidate.params}:
            seen.setdefault(name, set()).add(value)
        for names in {tuple(name for name, _ in candidate.params) for candidate in candidates}:
            for absent in seen.keys() - {"family", *names}:
                seen[absent].add(None)
        self._choices = {
            name: sorted(values, key=lambda value: (type(value).__name__, value))
            for name, values in sorted(seen.items())
        }
        self.distributions: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(choices)
            if len(choices) <= _MOST_CHOICES
            else IntDistribution(0, len(choices) - 1)
            for name, choices in self._choices.items()
        }

    def encode(self, candidate: Candidate) -> dict[str, Any]:
        values = {"family": candidate.family, **candidate.values()}
        return {
            name: values.get(name) if len(choices) <= _MOST_CHOICES else choices.index(values.get(name))
            for name, choices in self._choices.items()
        }

    def decode(self, params: Mapping[str, Any]) -> Candidate:
        values: dict[str, Any] = {
            name: params[name] if len(choices) <= _MOST_CHOICES else choices[params[name]]
            for name, choices in self._choices.items()
        }
        return Candidate.of(values.pop("family"), {name: value for name, value in values.items() if value is not None})

    def find(self, params: Mapping[str, Any]) -> Candidate | None:
        """Returns the candidate that someone else's parameters name. They may give long lists by index or by value."""
        values = {
            name: choices[params[name]]
            if len(choices) > _MOST_CHOICES and params[name] in range(len(choices))
            else params[name]
            for name, choices in self._choices.items()
            if params.get(name) is not None
        }
        family = values.pop("family", self._choices["family"][0] if len(self._choices["family"]) == 1 else "")
        candidate = Candidate.of(str(family), {name: value for name, value in values.items() if value is not None})
        return candidate if candidate in self._candidates else None


class ClearlyLostPruner(BasePruner):
    """Prunes a trial whose first samples are far slower than the best that was known when it began.

    The worker is given that time, and applies the same rule, since asking back would cost more than the samples.
    """

    def start(self, trial: Trial, to_beat_us: float | None) -> None:
        trial.set_user_attr(_TO_BEAT, to_beat_us)

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        to_beat_us = trial.user_attrs.get(_TO_BEAT) or math.inf
        return any(us > CLEARLY_LOST * to_beat_us for us in trial.intermediate_values.values())


def finish(trial: Trial, candidate: Candidate, outcome: Outcome) -> FrozenTrial:
    """Tells the trial's study of the outcome."""
    trial.set_user_attr("candidate", str(candidate))
    trial.set_user_attr("outcome", outcomes.to_json(outcome))
    trial.set_constraint("sound", float(isinstance(outcome, Failed)))
    if isinstance(outcome, Failed):
        return trial.study.tell(trial, math.inf)
    trial.report(min(outcome.samples_us[:FIRST_SAMPLES]), step=0)
    if len(outcome.samples_us) <= FIRST_SAMPLES and trial.should_prune():
        return trial.study.tell(trial, state=TrialState.PRUNED)
    return trial.study.tell(trial, outcome.us)


def candidate_of(trial: FrozenTrial, encoding: Encoding) -> Candidate | None:
    """Returns none for someone else's trial whose parameters make no candidate."""
    if is_ours(trial):
        return Candidate.parse(trial.user_attrs["candidate"])
    return encoding.find(trial.params or trial.system_attrs.get("fixed_params", {}))


def in_encoding(trial: FrozenTrial, candidate: Candidate, encoding: Encoding) -> FrozenTrial:
    """Returns a stored trial with this run's parameters, which depend on the other candidates."""
    return create_trial(
        state=trial.state,
        value=trial.value,
        params=encoding.encode(candidate),
        distributions=encoding.distributions,
        user_attrs=trial.user_attrs,
        constraints=trial.constraints,
    )


def is_ours(trial: FrozenTrial) -> bool:
    """Tells whether we measured and validated it. Any other trial is a claim."""
    return trial.user_attrs.keys() >= {"candidate", "outcome"}


def outcome_of(trial: FrozenTrial) -> Outcome:
    return outcomes.from_json(trial.user_attrs["outcome"])


def observation_of(trial: FrozenTrial, candidate: Candidate) -> Observation:
    is_feasible = all(value <= 0 for value in trial.constraints.values())
    us = trial.value if is_feasible and trial.value is not None and 0 < trial.value < math.inf else None
    was_compiled = is_ours(trial) and outcome_of(trial).compile_s > 0
    return Observation(candidate, us, was_compiled, trial.user_attrs.get(FORECAST))
