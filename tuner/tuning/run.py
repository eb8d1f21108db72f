"""Search, race, write, verify."""

import logging
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from optuna.samplers import TPESampler

from tuner.deploy.overlay import Overlay
from tuner.deploy.server import Server
from tuner.errors import SetupError
from tuner.files import write_text
from tuner.machine import Machine
from tuner.models.model import Model
from tuner.ops.family import table_families
from tuner.ops.registry import sole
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
from tuner.store.comparison import Comparison, StepGain, write_comparison
from tuner.store.directory import Tuned
from tuner.store.manifest import CUT_OFF, RunDevice, RunRecord, RunSettings, Status
from tuner.store.trials import render_trials
from tuner.tables.table import Key
from tuner.tuning.building import build_ahead
from tuner.tuning.history import History
from tuner.tuning.job import Job, Sampler
from tuner.tuning.output import Output
from tuner.tuning.plan import Plan, make_plans
from tuner.tuning.progress import Step, Watcher
from tuner.tuning.proving import Results, StepCheck, prove
from tuner.tuning.results import Result, held_back, judge, trials_of, with_results
from tuner.tuning.schedule import Schedule
from tuner.tuning.scope import Scope
from tuner.tuning.steps import TunedModel
from tuner.tuning.study_names import devices_by_shape, open_study
from tuner.verify.proof import Proof

_STEP_CHECK_SHARE = 0.1  # of a time budget

log = logging.getLogger(__name__)


@dataclass
class Summary:
    machine: Machine
    mode: str
    directory: Path
    refusals: list[Refusal]
    results: list[Result] = field(default_factory=list)
    comparison: Comparison | None = None  # the steps of the model, where one is known
    overlay: Overlay | None = None  # what env.sh gives this shell's server; None where there is no env.sh
    interrupted: bool = False
    unfinished: list[Shape] = field(default_factory=list)  # for want of time; some may have a result all the same

    @property
    def is_clean(self) -> bool:
        return not self.refusals and all(r.entry and r.entry.status is not Status.UNPROVEN for r in self.results)

    @property
    def proofs(self) -> list[Proof]:
        return [proof for result in self.results for proof in result.proofs]


class Run:
    """One job on one runner. The caller holds the output directory."""

    def __init__(
        self,
        job: Job,
        runner: Runner,
        progress: Watcher = lambda step: None,
        started: float | None = None,
        models: Sequence[Model] = (),
    ) -> None:
        self._models = models
        self._job, self._runner, self._progress = job, runner, progress
        share = 1 - _STEP_CHECK_SHARE if models and not job.replay else 1
        self._deadline = (started or time.monotonic()) + share * job.time_budget_s if job.time_budget_s else None
        self.scope, self.output = Scope(job, runner.machine, runner.families), Output(job.out, sole(job.ops))
        self.server = Server.found(self.output.directory, runner.machine.aiter, self._record())

    def plan(self, requests: Sequence[Request], probe: bool = True) -> tuple[list[Plan], list[Refusal]]:
        usable, refusals = self.scope.screen(requests)
        self.output.accept(self._runner.mode, [request.shape for request in usable])
        for family in table_families(self.scope.searched):
            is_needed = probe and any(family.does(request.shape) for request in usable)
            if is_needed and (missing := family.probe(self._runner.run)):
                log.warning(
                    "this build of aiter lacks %d %s kernels: %s", len(missing), family.name, ", ".join(missing)
                )
        if not self._job.replay:
            in_use = [family for family in self.scope.searched if any(family.does(request.shape) for request in usable)]
            for warning in space_warnings(self._runner.machine, in_use):
                log.warning("%s", warning)
        plans = []
        for plan in make_plans(self._job, usable, self.scope, self.output, self.server, self._runner):
            has_space = any(family.parameters for family in self.scope.searched if family.does(plan.shape))
            if plan.candidates or (plan.first and not has_space):
                plans.append(plan)
            else:
                refusals.append(Refusal(plan.request.origin, f"{plan.shape}: no candidate of the search space fits it"))
        return plans, refusals

    def tune(self, requests: Sequence[Request], salvage: bool = True) -> Summary:
        """With `salvage`, a KeyboardInterrupt ends the search, and what it has found is proven. Another ends that."""
        plans, refusals = self.plan(requests)
        summary = Summary(self._runner.machine, self._runner.mode, self.output.directory, refusals)
        if not plans:
            if self.output.tuned.tables and not refusals:
                summary.overlay = self.output.write(self.output.tuned, self._runner.machine.aiter)
            return summary
        studies = self._studies(plans)
        schedule = Schedule(self._job, self._runner, studies, self.scope.fits_table, self._progress, self._deadline)
        steps: list[tuple[TunedModel, list[StepGain]]] = []
        results = None
        try:
            summary.interrupted = self._search(studies, schedule, salvage)
            self._write_trials(studies, schedule.verdicts)
            results, steps = self._prove(self._judge(studies, schedule.verdicts))
        except KeyboardInterrupt:
            if not salvage:
                raise
            summary.interrupted = True
        except SetupError:
            self._write(studies, schedule.verdicts, None)
            raise
        summary.results, summary.overlay = self._write(studies, schedule.verdicts, results)
        summary.unfinished = [s.shape for s in studies if s not in schedule.verdicts or not s.is_settled]
        if measured := next(((model, found) for model, found in steps if found), None):
            summary.comparison = measured[0].comparison(self.output.directory, measured[1])
            write_comparison(self.output.directory, summary.comparison)
        return summary

    def _search(self, studies: dict[ShapeStudy, Plan], schedule: Schedule, salvage: bool) -> bool:
        """Returns whether it was interrupted."""
        try:
            build_ahead(studies, self._runner, self._progress)
            schedule.run()
        except KeyboardInterrupt:
            if not salvage:
                raise
            log.warning("interrupted: validating the best so far; interrupt again to stop at once")
            schedule.race_in_haste()
            return True
        return False

    def _judge(self, studies: dict[ShapeStudy, Plan], verdicts: dict[ShapeStudy, Verdict]) -> Results:
        judged = (
            judge(plan, study.outcomes, verdicts[study], self.scope, self.output.tuned, study.is_settled)
            for study, plan in studies.items()
            if study in verdicts
        )
        return {result.key: result for result in judged}

    def _prove(self, results: Results) -> tuple[Results, list[tuple[TunedModel, list[StepGain]]]]:
        if self._job.replay or not any(result.ships for result in results.values()):
            return results, []
        self._progress(Step("verifying"))
        try:
            results = prove(results, self._applied, self.server, self._runner)
            if not self._models:
                return results, []
            entries, serving = self._applied(results.values()).manifest.entries, self._job.serving
            models = [
                TunedModel(model, replace(serving, engine=engine), self.server, entries, self._record().device)
                for model in self._models
                for engine in serving.engines
            ]
            check = StepCheck(results, self._applied, self.server, self._runner, self._progress)
            steps = check.run(models)
            return check.results, list(zip(models, steps, strict=True))
        finally:
            self._runner.end_proofs()

    def _applied(self, results: Iterable[Result]) -> Tuned:
        return with_results(self.output.tuned, results, self._record(), self.scope.usable)

    def _studies(self, plans: Sequence[Plan]) -> dict[ShapeStudy, Plan]:
        job, record, journal = self._job, self._record(), Journal(self.output.directory / "state")
        seen = devices_by_shape([*self.output.tuned.manifest.entries, *(trial.key for trial in self.output.trials)])
        stored = [open_study(journal, plan.shape, record, self.scope.conditions(plan.shape), seen) for plan in plans]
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

    def _write_trials(self, studies: dict[ShapeStudy, Plan], verdicts: dict[ShapeStudy, Verdict]) -> None:
        trials = [t for s, plan in studies.items() for t in trials_of(plan, s.outcomes, verdicts.get(s), self.scope)]
        self.output.write_trials(trials)
        if self._job.profile_file:
            write_text(self._job.profile_file, render_trials(trials))

    def _write(
        self, studies: dict[ShapeStudy, Plan], verdicts: dict[ShapeStudy, Verdict], results: Results | None
    ) -> tuple[list[Result], Overlay | None]:
        """Without `results`, the run was cut off before its proof ended, and none of its verdicts ships."""
        if results is None:
            self._write_trials(studies, verdicts)
            results = self._judge(studies, verdicts)
            if not self._job.replay:
                results = {k: held_back(r, Status.UNPROVEN, CUT_OFF) if r.ships else r for k, r in results.items()}
        return list(results.values()), self.output.write(self._applied(results.values()), self._runner.machine.aiter)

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
            engine=job.serving.engine.value if job.serving.engine else "",
            architecture=self._models[0].architecture if len(self._models) == 1 else "",
        )


def make_sampler(
    kind: Sampler, seed: int, machine: Machine, history: History, resumed: Collection[Key] = ()
) -> CandidateSampler:
    if kind is Sampler.SURROGATE:
        return SurrogateSampler(seed, machine.device.cu_num, *history.lessons(machine.device, resumed))
    if kind is Sampler.TPE:
        return OptunaSampler(seed, TPESampler(seed=seed % 2**32, multivariate=True))
    return RandomSampler(seed)
