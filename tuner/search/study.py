"""The search for one shape."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence

import optuna
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from tuner.core import outcomes
from tuner.core.candidate import Candidate
from tuner.core.outcomes import Failed, Measured, Outcome
from tuner.core.shape import Shape
from tuner.search import records
from tuner.search.groups import CandidateGroup
from tuner.search.journal import StoredStudy
from tuner.search.records import Encoding


def is_final(failure: Failed, candidate: Candidate, incumbents: Collection[Candidate]) -> bool:
    """Tells whether a later run goes by this failure. What serves a shape today always gets another trial."""
    return not failure.fault.may_pass and candidate not in incumbents


class StudySampler(BaseSampler):
    """This is an Optuna sampler that is told of each shape's study."""

    @abstractmethod
    def enrol(self, study: "ShapeStudy") -> None: ...


class ShapeStudy:
    """This is a shape's Optuna study. `outcomes` and the groups are views of its trials, and are fed by nothing else.

    It runs in memory, and the journal gets each trial as it ends, so a kill leaves nothing half done.
    """

    def __init__(
        self,
        shape: Shape,
        candidates: Sequence[Candidate],
        budget: int,
        sampler: StudySampler,
        stored: StoredStudy | None = None,
        first: Collection[Candidate] = (),
        incumbents: Collection[Candidate] = (),
        worthwhile: float | None = None,
        group_of: Callable[[str], str] = lambda family: "",
    ) -> None:
        """`first` are tried before all others, even past the budget, and need not be among the candidates.

        So are the stored failures that are not final. A group is settled once a trial is expected to save less
        than the part `worthwhile` of its best time. `group_of` names a family's group.
        """
        self.shape, self.candidates, self.budget, self.stored = shape, candidates, budget, stored
        self.worthwhile, self._group_of = worthwhile, group_of
        groups: dict[str, list[Candidate]] = {}
        for candidate in candidates:
            groups.setdefault(group_of(candidate.family), []).append(candidate)
        self.groups = {name: CandidateGroup(shape, members) for name, members in groups.items()}
        self.outcomes: dict[Candidate, Outcome] = {}
        self.pending: dict[Candidate, optuna.Trial] = {}
        self.best_us: float | None = None

        trials = stored.trials() if stored else []
        self.stored_trials = sum(map(records.is_ours, trials))
        ours = (Candidate.parse(trial.user_attrs["candidate"]) for trial in trials if records.is_ours(trial))
        self._stored_order = list(ours)
        self.outsiders = [c for c in dict.fromkeys([*first, *self._stored_order]) if c not in self._group(c)]
        self.encoding = Encoding([*candidates, *self.outsiders])
        self._pruner = records.ClearlyLostPruner()
        self.study = optuna.create_study(sampler=sampler, pruner=self._pruner)
        self._first = dict.fromkeys(first)
        self._retried: dict[Candidate, Failed] = {}
        self._read = 0  # the study's trials before this one are all finished, and in the views
        self._load(trials, incumbents)
        self._catch_up()
        sampler.enrol(self)

    def _load(self, trials: Sequence[FrozenTrial], incumbents: Collection[Candidate]) -> None:
        """Puts each candidate's last stored trial into the study. One of ours outranks any claim."""
        last: dict[Candidate, FrozenTrial] = {}
        for trial in sorted(trials, key=records.is_ours):
            if not (candidate := records.candidate_of(trial, self.encoding)):
                continue
            if trial.state is TrialState.WAITING:
                self._first[candidate] = None
            elif trial.state.is_finished():
                last[candidate] = trial
        for candidate, trial in last.items():
            outcome = records.outcome_of(trial) if records.is_ours(trial) else None
            if isinstance(outcome, Failed) and not is_final(outcome, candidate, incumbents):
                self._retried[candidate], self._first[candidate] = outcome, None
            else:
                self.study.add_trial(records.in_encoding(trial, candidate, self.encoding))

    def _catch_up(self) -> None:
        """Brings the views up to date with the study, whoever has added to it."""
        for trial in self.study.get_trials(deepcopy=False)[self._read :]:
            if not trial.state.is_finished():
                continue
            if trial.number == self._read:
                self._read += 1
            if (candidate := records.candidate_of(trial, self.encoding)) and candidate not in self.outcomes:
                self._note(candidate, trial)
        self._take_stock()

    def _note(self, candidate: Candidate, trial: FrozenTrial) -> None:
        group, observation = self._group(candidate), records.observation_of(trial, candidate)
        if records.is_ours(trial):
            self.outcomes[candidate] = outcome = records.outcome_of(trial)
            self.pending.pop(candidate, None)
            self._first.pop(candidate, None)
            group.observe(observation)
            if isinstance(outcome, Measured):
                self.best_us = min(outcome.us, self.best_us or outcome.us)
        elif group.is_untried(candidate):
            group.observe(observation)

    def _take_stock(self) -> None:
        groups = self.groups.values()
        self._open = [group for group in groups if group.is_open(self.worthwhile)]
        self._untried = sum(group.untried for group in groups)
        for group in groups:  # a claim that leads has to be measured, since only our own trials can win
            if group.best and self.is_new(group.best.candidate):
                self._first[group.best.candidate] = None

    def _group(self, candidate: Candidate) -> CandidateGroup:
        name = self._group_of(candidate.family)
        if name not in self.groups:
            self.groups[name] = CandidateGroup(self.shape)
        return self.groups[name]

    def give_up(self, family: str) -> None:
        """No more of its candidates are sampled."""
        self._group(Candidate(family)).give_up(family)
        self._take_stock()

    def has(self, candidate: Candidate) -> bool:
        """Tells whether it is in the space, and of a family that is still searched."""
        group = self.groups.get(self._group_of(candidate.family))
        return group is not None and candidate in group and candidate.family in group.families_left()

    def offer(self, candidate: Candidate) -> None:
        """It is tried even if the study is settled, provided that it is in the space, new, and within the budget."""
        if self.has(candidate) and self.is_new(candidate) and self.asked + len(self._first) < self.budget:
            self._first[candidate] = None

    def next_group(self) -> CandidateGroup:
        """They take turns. Once all are settled, any that has candidates left will do."""
        return min(self._open or filter(CandidateGroup.families_left, self.groups.values()), key=lambda c: c.asked)

    @property
    def asked(self) -> int:
        return len(self.outcomes) + len(self.pending)

    @property
    def remaining(self) -> int:
        return max(min(self.budget - self.asked, self._untried), len(self._first))

    @property
    def is_settled(self) -> bool:
        """Tells whether more trials are not allowed, or are unlikely to pay."""
        return not self._first and (self.asked >= self.budget or not self._open)

    def is_new(self, candidate: Candidate) -> bool:
        return candidate not in self.outcomes and candidate not in self.pending

    def ranking(self) -> list[tuple[Candidate, Measured]]:
        """Returns those that passed, fastest first."""
        passed = [(c, outcome) for c, outcome in self.outcomes.items() if isinstance(outcome, Measured)]
        return sorted(passed, key=lambda pair: pair[1].us)

    def ask(self, stop_early: bool = True) -> tuple[Candidate, float | None]:
        """Returns the next candidate, and the time that it has to come close to if it is to be timed in full."""
        self._catch_up()
        if self._first:
            self.study.enqueue_trial(self.encoding.encode(next(iter(self._first))))
        trial = self.study.ask(self.encoding.distributions)
        candidate = self.encoding.decode(trial.params)
        group = self._group(candidate)
        if candidate not in self._first:
            trial.set_user_attr(records.FORECAST, group.forecast)
        leader = self.outcomes.get(group.best.candidate) if group.best and stop_early else None
        to_beat_us = leader.us if isinstance(leader, Measured) else None
        self._pruner.start(trial, to_beat_us)
        self.pending[candidate] = trial
        self._first.pop(candidate, None)
        group.start(candidate)
        self._take_stock()
        return candidate, to_beat_us

    def tell(self, candidate: Candidate, outcome: Outcome) -> None:
        finished = records.finish(self.pending[candidate], candidate, outcome)
        before = self._retried.get(candidate)
        if self.stored and not (before and outcomes.status(before) == outcomes.status(outcome)):
            self.stored.add(finished)
            self.stored_trials += 1
        self._catch_up()
        if before:  # it keeps its place, so that a retry with the same end changes no file
            self.outcomes = {c: self.outcomes[c] for c in (*self._stored_order, *self.outcomes) if c in self.outcomes}
