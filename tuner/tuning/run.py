"""Search, race, write, verify."""

import logging
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from optuna.samplers import TPESampler

from tuner.errors import SetupError
from tuner.files import write_text
from tuner.machine import Machine
from tuner.ops.registry import op_of, sole
from tuner.runners import Runner
from tuner.search.contest import contest_name
from tuner.search.journal import Journal
from tuner.search.race import Verdict
from tuner.search.samplers import CandidateSampler, OptunaSampler, RandomSampler
from tuner.search.shipped_winners import space_warnings
from tuner.search.study import ShapeStudy
from tuner.search.surrogate import SurrogateSampler
from tuner.shape import Shape
from tuner.sources.reading import Refusal, Request
from tuner.store.manifest import RunDevice, RunRecord, RunSettings
from tuner.store.trials import render_trials
from tuner.tables.table import Key
from tuner.tuning.baseline import variables_before
from tuner.tuning.building import build_ahead
from tuner.tuning.history import History
from tuner.tuning.job import Job, Sampler
from tuner.tuning.output import Output
from tuner.tuning.plan import Plan, make_plans
from tuner.tuning.progress import Step, Watcher
from tuner.tuning.results import Result, judge, trials_of, unverified, with_results
from tuner.tuning.schedule import Schedule
from tuner.tuning.scope import Scope
from tuner.tuning.study_names import study_name
from tuner.verify.proof import Proof

_NOT_VERIFIED = "its run ended before it was verified"

log = logging.getLogger(__name__)


@dataclass
class Summary:
    machine: Machine
    mode: str
    directory: Path
    refusals: list[Refusal]
    results: list[Result] = field(default_factory=list)
    proofs: list[Proof] = field(default_factory=list)
    interrupted: bool = False
    unfinished: list[Shape] = field(default_factory=list)  # for want of time; some may have a result all the same

    @property
    def is_clean(self) -> bool:
        return not self.refusals and all(r.entry and not r.entry.unverified for r in self.results)


class Run:
    """One job on one runner. The caller holds the output directory."""

    def __init__(
        self, job: Job, runner: Runner, progress: Watcher = lambda step: None, started: float | None = None
    ) -> None:
        self._job, self._runner, self._progress = job, runner, progress
        self._deadline = (started or time.monotonic()) + job.time_budget_s if job.time_budget_s else None
        self.scope, self.output = Scope(job, runner.machine, runner.families), Output(job.out, sole(job.ops))

    def plan(self, requests: Sequence[Request], probe: bool = True) -> tuple[list[Plan], list[Refusal]]:
        usable, refusals = self.scope.screen(requests)
        self.output.accept(self._runner.mode, [request.shape for request in usable])
        for family in self.scope.searched:
            is_needed = probe and any(family.does(request.shape) for request in usable)
            if is_needed and (missing := family.probe(self._runner.run)):
                log.warning(
                    "this build of aiter lacks %d %s kernels: %s", len(missing), family.name, ", ".join(missing)
                )
        if not self._job.replay:
            in_use = [family for family in self.scope.searched if any(family.does(request.shape) for request in usable)]
            for warning in space_warnings(self._runner.machine, in_use):
                log.warning("%s", warning)
        for variable, value in variables_before(self.output.directory).items():
            if variable in {op_of(request.shape).table.variable for request in usable}:
                log.warning(
                    "%s is the baseline, and env.sh replaces it; to keep its other rows, merge %s", variable, value
                )
        plans = []
        for plan in make_plans(self._job, usable, self.scope, self.output, self._runner):
            has_space = any(family.parameters for family in self.scope.searched if family.does(plan.shape))
            if plan.candidates or (plan.first and not has_space):
                plans.append(plan)
            else:
                refusals.append(Refusal(plan.request.origin, f"{plan.shape}: no candidate of the search space fits it"))
        return plans, refusals

    def tune(self, requests: Sequence[Request], salvage: bool = True) -> Summary:
        """With `salvage`, a KeyboardInterrupt ends the search, a second the races, and what is validated is written."""
        plans, refusals = self.plan(requests)
        summary = Summary(self._runner.machine, self._runner.mode, self.output.directory, refusals)
        if not plans:
            return summary
        studies = self._studies(plans)
        schedule = Schedule(self._job, self._runner, studies, self.scope.fits_table, self._progress, self._deadline)
        try:
            build_ahead(studies, self._runner, self._progress)
            schedule.run()
        except KeyboardInterrupt:
            if not salvage:
                raise
            summary.interrupted = True
            log.warning("interrupted: validating the best so far; interrupt again to stop at once")
            with suppress(KeyboardInterrupt):
                schedule.race_in_haste()
        except SetupError:
            self._write(studies, schedule.verdicts)
            raise
        summary.results = self._write(studies, schedule.verdicts)
        summary.unfinished = [
            study.shape for study in studies if study not in schedule.verdicts or not study.is_settled
        ]
        if not summary.interrupted and (keys := {result.key for result in summary.results if result.entry}):
            self._progress(Step("verifying"))
            summary.proofs = self._runner.verify(self.output.directory, keys)
            summary.results = self._vouch(summary.results, summary.proofs)
        return summary

    def _vouch(self, results: list[Result], proofs: list[Proof]) -> list[Result]:
        """Marks as done the results that are proven."""
        if self._job.replay:
            return results
        causes = {proof.key: proof.objection for proof in sorted(proofs, key=lambda proof: bool(proof.objection))}
        results = [unverified(result, causes.get(result.key, _NOT_VERIFIED)) for result in results]
        self.output.write(with_results(self.output.tuned, results, self._record()), [], self._runner.machine.aiter)
        return results

    def _studies(self, plans: Sequence[Plan]) -> dict[ShapeStudy, Plan]:
        job, record, journal = self._job, self._record(), Journal(self.output.directory / "state")
        stored = [journal.open(study_name(plan.shape, record, self.scope.conditions(plan.shape))) for plan in plans]
        resumed = {self.scope.key(plan.shape) for plan, old in zip(plans, stored, strict=True) if old.trials()}
        sampler = make_sampler(job.sampler, job.settings.seed, self._runner.machine, plans[0].history, resumed)
        contests, studies = {name: contest_name(family) for name, family in self._runner.families.items()}, {}
        for plan, old in zip(plans, stored, strict=True):
            study = ShapeStudy(
                plan.shape,
                plan.candidates,
                plan.budget,
                sampler,
                old,
                plan.first,
                plan.incumbents.all(),
                plan.patience,
                contests.__getitem__,
            )
            studies[study] = plan
        return studies

    def _write(self, studies: dict[ShapeStudy, Plan], verdicts: dict[ShapeStudy, Verdict]) -> list[Result]:
        results, trials = [], []
        for study, plan in studies.items():
            trials += trials_of(plan, study.outcomes, verdicts.get(study), self.scope)
            if study in verdicts:
                results.append(
                    judge(plan, study.outcomes, verdicts[study], self.scope, self.output.tuned, study.is_settled)
                )
        written = results if self._job.replay else [unverified(result, _NOT_VERIFIED) for result in results]
        self.output.write(with_results(self.output.tuned, written, self._record()), trials, self._runner.machine.aiter)
        if self._job.profile_file:
            write_text(self._job.profile_file, render_trials(trials))
        return results

    def _record(self) -> RunRecord:
        job, machine = self._job, self._runner.machine
        spaces = {family.name: self.scope.spaces[family.name] for family in self.scope.searched}
        return RunRecord(
            mode=self._runner.mode,
            device=RunDevice(machine.device.gfx, machine.device.cu_num, machine.device.name),
            versions=dict(machine.versions),
            search_spaces={
                name: {key: list(values) for key, values in space.items()} for name, space in spaces.items()
            },
            settings=RunSettings(
                **vars(job.settings),
                sampler=job.sampler.value,
                trials=job.trials,
                time_budget_s=job.time_budget_s,
                exhaustive=job.exhaustive,
            ),
        )


def make_sampler(
    kind: Sampler, seed: int, machine: Machine, history: History, resumed: Collection[Key] = ()
) -> CandidateSampler:
    if kind is Sampler.SURROGATE:
        return SurrogateSampler(seed, machine.device.cu_num, *history.lessons(machine.device, resumed))
    if kind is Sampler.TPE:
        return OptunaSampler(seed, TPESampler(seed=seed % 2**32, multivariate=True))
    return RandomSampler(seed)
