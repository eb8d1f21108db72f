"""From plans to results: each shape's trials, and then its final race."""

import logging
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import chain

from optuna.samplers import TPESampler

from tuner.core.candidate import Candidate
from tuner.core.shape import Shape
from tuner.core.table import Key
from tuner.runners import Runner
from tuner.search.groups import group_name
from tuner.search.journal import Journal
from tuner.search.samplers import CandidateSampler, OptunaSampler, RandomSampler
from tuner.search.settings import SEARCH
from tuner.search.study import ShapeStudy
from tuner.search.surrogate import SurrogateSampler
from tuner.support.files import write_text
from tuner.tables.manifest import CUT_OFF, Status
from tuner.tables.trials import render_trials
from tuner.tuning.context import Progress, Run, Watcher
from tuner.tuning.history import History
from tuner.tuning.job import Sampler
from tuner.tuning.plan import Plan
from tuner.tuning.results import Results, held_back, judge, trials_of
from tuner.tuning.schedule import Schedule
from tuner.tuning.study_names import devices_by_shape, open_study

log = logging.getLogger(__name__)
_FROM_THE_FIRST_DIGIT = re.compile(r"\d.*")  # the names of one source's kernels agree up to there
_UNBEATABLE_US = 1e-9  # so that a trial takes its fewest samples


class Search:
    """This is the search for all of a run's shapes. It keeps what it has decided, for a run that is cut off."""

    def __init__(self, run: Run, plans: Sequence[Plan]) -> None:
        self._run, self._plans = run, _studies(run, plans)
        self._schedule = Schedule(run, self._plans)
        self.was_interrupted = False

    def run(self, salvage: bool) -> Results:
        """Searches and races. With `salvage`, a KeyboardInterrupt only hastens the races."""
        try:
            build_ahead(self._plans, self._run.runner, self._run.watcher)
            self._schedule.run()
        except KeyboardInterrupt:
            if not salvage:
                raise
            log.warning("interrupted: validating the best so far; interrupt again to stop at once")
            self.was_interrupted = True
            self._schedule.race_in_haste()
        return self._results()

    def cut_off(self) -> Results:
        """Returns the results of a run that ends before its proof does. None of them ships, unless it is a replay."""
        results = self._results()
        if self._run.job.replay:
            return results
        return {key: held_back(r, Status.UNPROVEN, CUT_OFF) if r.ships else r for key, r in results.items()}

    @property
    def unfinished(self) -> list[Shape]:
        return [study.shape for study in self._plans if study not in self._schedule.verdicts or not study.is_settled]

    def _results(self) -> Results:
        """Writes the trials, and judges each shape that has been raced."""
        run, verdicts = self._run, self._schedule.verdicts
        trials = [t for s, plan in self._plans.items() for t in trials_of(plan, s.outcomes, verdicts.get(s), run.scope)]
        run.output.write_trials(trials)
        if run.job.profile_file:
            write_text(run.job.profile_file, render_trials(trials))
        judged = (
            judge(plan, study.outcomes, verdicts[study], run.scope, run.output.tuned, study.is_settled)
            for study, plan in self._plans.items()
            if study in verdicts
        )
        return {result.key: result for result in judged}


def _studies(run: Run, plans: Sequence[Plan]) -> dict[ShapeStudy, Plan]:
    """Opens each shape's study, with the trials that earlier runs have stored in it."""
    job, scope, journal = run.job, run.scope, Journal(run.output.directory / "state")
    seen = devices_by_shape([*run.output.tuned.manifest.entries, *(trial.key for trial in run.output.trials)])
    stored = [open_study(journal, plan.shape, run.record, scope.conditions(plan.shape), seen) for plan in plans]
    resumed = {scope.key(plan.shape) for plan, old in zip(plans, stored, strict=True) if old.trials()}
    sampler = _sampler(job.sampler, job.settings.seed, run.runner, plans[0].history, resumed)
    groups = {name: group_name(family) for name, family in run.runner.families.items()}
    return {
        ShapeStudy(
            plan.shape,
            plan.candidates,
            plan.budget,
            sampler,
            old,
            plan.first,
            plan.incumbents.all(),
            plan.worthwhile,
            lambda name: groups.get(name, name),
        ): plan
        for plan, old in zip(plans, stored, strict=True)
    }


def _sampler(
    kind: Sampler, seed: int, runner: Runner, history: History, resumed: Collection[Key] = ()
) -> CandidateSampler:
    if kind is Sampler.SURROGATE:
        device = runner.machine.device
        compilers = max(runner.slots - SEARCH.timing_slots * runner.devices, (runner.slots + 1) // 2)
        return SurrogateSampler(seed, device.cu_num, *history.lessons(device, resumed), compilers)
    if kind is Sampler.TPE:
        return OptunaSampler(seed, TPESampler(seed=seed % 2**32, multivariate=True))
    return RandomSampler(seed)


def build_ahead(studies: Iterable[ShapeStudy], runner: Runner, progress: Watcher) -> None:
    trials = _one_of_each_kind(studies, runner) if runner.mode == "live" else []
    for done, (shape, candidate) in enumerate(trials):
        progress(Progress("building", done, len(trials), str(shape)))
        runner.run(shape, candidate, _UNBEATABLE_US)


def _one_of_each_kind(studies: Iterable[ShapeStudy], runner: Runner) -> list[tuple[Shape, Candidate]]:
    native = {name for name, family in runner.families.items() if family.in_aiter}
    smallest: dict[object, ShapeStudy] = {}
    for study in sorted((study for study in studies if study.remaining), key=lambda study: study.shape.work().flops):
        smallest.setdefault((study.shape.OP, *study.shape.unusual_cells().items()), study)
    return [
        (study.shape, candidate)
        for study in smallest.values()
        for candidate in one_of_each_source(
            candidate
            for candidate in chain(study.outsiders, study.candidates)
            if candidate.family in native and study.is_new(candidate)
        )
    ]


def one_of_each_source(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Returns the first that name a kernel from a new source, such as CK or FlyDSL, or are of a new family."""
    chosen = []
    seen: set[tuple[str, str]] = set()
    for candidate in candidates:
        names = [value for _, value in candidate.params if isinstance(value, str)] or [""]
        sources = {(candidate.family, _FROM_THE_FIRST_DIGIT.sub("", name)) for name in names}
        if sources - seen:
            chosen.append(candidate)
            seen |= sources
    return chosen
