"""The search for one shape."""

import math
from abc import abstractmethod
from collections import deque
from collections.abc import Collection, Iterable, Sequence

import optuna
from optuna.samplers import BaseSampler
from optuna.trial import TrialState, create_trial

from tuner import outcomes
from tuner.candidate import Candidate
from tuner.outcomes import Failed, Measured, Outcome
from tuner.search.encoding import Encoding
from tuner.search.journal import StoredStudy
from tuner.shape import Shape

_PROGRESS = 1.01  # a smaller gain is no sign that more is to come


def is_final(failure: Failed, candidate: Candidate, incumbents: Collection[Candidate]) -> bool:
    """Whether a later run goes by this failure. What serves a shape today always gets another trial."""
    return not failure.fault.may_pass and candidate not in incumbents


class StudySampler(BaseSampler):
    """An Optuna sampler that is told of each shape's study."""

    @abstractmethod
    def enrol(self, study: "ShapeStudy") -> None: ...


class ShapeStudy:
    """A shape's Optuna study. It stores only finished trials, so a kill leaves nothing half done."""

    def __init__(
        self,
        shape: Shape,
        candidates: Sequence[Candidate],
        budget: int,
        sampler: StudySampler,
        stored: StoredStudy | None = None,
        first: Collection[Candidate] = (),
        hints: Iterable[Candidate] = (),
        incumbents: Collection[Candidate] = (),
        patience: int | None = None,
    ) -> None:
        """`first` are tried before all others, even past the budget, and need not be among the candidates.

        So are the stored failures that are not final. `hints` are tried next, as far as the budget goes.
        With `patience`, the search is settled once that many trials in a row have gained nothing.
        """
        self.shape, self.candidates, self.budget, self.stored = shape, candidates, budget, stored
        trials = [trial.user_attrs for trial in (stored.trials() if stored else ()) if "candidate" in trial.user_attrs]
        known = {Candidate.parse(trial["candidate"]): outcomes.from_json(trial["outcome"]) for trial in trials}
        self.stored_trials = len(trials)
        self._retried = {
            candidate: outcome
            for candidate, outcome in known.items()
            if isinstance(outcome, Failed) and not is_final(outcome, candidate, incumbents)
        }
        self.outcomes = {candidate: outcome for candidate, outcome in known.items() if candidate not in self._retried}
        self.pending: dict[Candidate, optuna.Trial] = {}
        self.best_us = min((o.us for o in self.outcomes.values() if isinstance(o, Measured)), default=None)
        self._first = deque(filter(self.is_new, dict.fromkeys([*first, *self._retried])))
        self._hints = deque(hints)
        self._patience, self._listed_first = patience, set(first)
        self._record_us, self._fruitless = math.inf, 0
        listed = set(candidates)
        self.outsiders = [c for c in (*self._first, *self.outcomes) if c not in listed]
        self.encoding = Encoding([*candidates, *self.outsiders])
        self.size = len(listed) + len(self.outsiders)
        self._families = {candidate.family for candidate in candidates}

        self.study = optuna.create_study(sampler=sampler)
        for candidate, outcome in self.outcomes.items():
            self.study.add_trial(self._finished(candidate, outcome))
            self._count(candidate, outcome)
        sampler.enrol(self)

    @property
    def asked(self) -> int:
        return len(self.outcomes) + len(self.pending)

    @property
    def remaining(self) -> int:
        return max(min(self.budget, self.size) - self.asked, len(self._first))

    @property
    def is_settled(self) -> bool:
        """Whether more trials are not allowed, or are unlikely to pay."""
        if self.remaining <= 0 or self._patience is None:
            return self.remaining <= 0
        return not self._first and self.best_us is not None and self._fruitless + len(self.pending) >= self._patience

    def _count(self, candidate: Candidate, outcome: Outcome) -> None:
        if isinstance(outcome, Measured) and outcome.us * _PROGRESS < self._record_us:
            self._record_us, self._fruitless = outcome.us, 0
        elif candidate not in self._listed_first:
            self._fruitless += 1

    def is_new(self, candidate: Candidate) -> bool:
        return candidate not in self.outcomes and candidate not in self.pending

    def ranking(self) -> list[tuple[Candidate, Measured]]:
        """Those that passed, fastest first."""
        passed = [(c, outcome) for c, outcome in self.outcomes.items() if isinstance(outcome, Measured)]
        return sorted(passed, key=lambda pair: pair[1].us)

    def untried_families(self) -> set[str]:
        return self._families - {candidate.family for candidate in (*self.outcomes, *self.pending)}

    def ask(self) -> Candidate:
        while self._hints and not self.is_new(self._hints[0]):
            self._hints.popleft()
        if queue := self._first or self._hints:
            self.study.enqueue_trial(self.encoding.encode(queue.popleft()))
        trial = self.study.ask(self.encoding.distributions)
        candidate = self.encoding.decode(trial.params)
        self.pending[candidate] = trial
        return candidate

    def tell(self, candidate: Candidate, outcome: Outcome) -> None:
        before = self._retried.get(candidate)
        if self.stored and not (before and outcomes.status(before) == outcomes.status(outcome)):
            self.stored.add(self._finished(candidate, outcome))
            self.stored_trials += 1
        self.outcomes[candidate] = outcome
        self._count(candidate, outcome)
        trial = self.pending.pop(candidate)
        if isinstance(outcome, Measured):
            self.best_us = min(outcome.us, self.best_us or outcome.us)
            self.study.tell(trial, outcome.us)
        else:
            self.study.tell(trial, state=TrialState.FAIL)

    def _finished(self, candidate: Candidate, outcome: Outcome) -> optuna.trial.FrozenTrial:
        return create_trial(
            state=TrialState.COMPLETE if isinstance(outcome, Measured) else TrialState.FAIL,
            value=outcome.us if isinstance(outcome, Measured) else None,
            params=self.encoding.encode(candidate),
            distributions=self.encoding.distributions,
            user_attrs={"candidate": str(candidate), "outcome": outcomes.to_json(outcome)},
        )
