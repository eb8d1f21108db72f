"""Search, race, write, verify."""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path

from tuner.errors import SetupError
from tuner.files import write_text
from tuner.machine import Machine
from tuner.ops.registry import op_of, sole
from tuner.runners import Runner
from tuner.search.journal import Journal
from tuner.search.loop import search
from tuner.search.race import FINALISTS, Verdict, final_race
from tuner.search.samplers import CandidateSampler, RandomSampler, TpeSampler
from tuner.search.shipped_winners import space_warnings
from tuner.search.study import ShapeStudy
from tuner.search.surrogate import SurrogateSampler
from tuner.sources.reading import Refusal, Request
from tuner.store.manifest import RunDevice, RunRecord, RunSettings
from tuner.store.trials import render_trials
from tuner.tuning import costs
from tuner.tuning.baseline import variables_before
from tuner.tuning.building import build_ahead
from tuner.tuning.job import Job, Sampler
from tuner.tuning.output import Output
from tuner.tuning.plan import Plan, make_plans
from tuner.tuning.progress import Step, Watcher
from tuner.tuning.results import Result, judge, trials_of, unverified, with_results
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
        for plan in make_plans(self._job, usable, self.scope, self.output):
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
        verdicts: dict[ShapeStudy, Verdict] = {}
        try:
            try:
                build_ahead(studies, self._runner, self._progress)
                self._search(list(studies))
            except KeyboardInterrupt:
                if not salvage:
                    raise
                summary.interrupted = True
                log.warning("interrupted: validating the best so far; interrupt again to stop at once")
            self._race(studies, verdicts, summary.interrupted)
        except KeyboardInterrupt:
            if not salvage:
                raise
            summary.interrupted = True
        except SetupError:
            self._write(studies, verdicts, is_complete=True)
            raise
        summary.results = self._write(studies, verdicts, is_complete=not summary.interrupted)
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
        sampler, studies = make_sampler(job.sampler, job.settings.seed, self._runner.machine), {}
        for plan in plans:
            stored = journal.open(study_name(plan.shape, record, self.scope.conditions(plan.shape)))
            study = ShapeStudy(
                plan.shape, plan.candidates, plan.budget, sampler, stored, plan.first, plan.hints, plan.incumbents.all()
            )
            studies[study] = plan
        return studies

    def _search(self, studies: Sequence[ShapeStudy]) -> None:
        is_open_ended = self._deadline and not self._job.trials
        total = None if is_open_ended else sum(study.asked + study.remaining for study in studies)

        def on_trial(last: ShapeStudy | None = None) -> None:
            left = self._deadline - time.monotonic() if self._deadline and is_open_ended else None
            done = sum(len(study.outcomes) for study in studies)
            self._progress(Step("searching", done, total, str(last.shape) if last else "", left))

        on_trial()
        has_time = (lambda: self._spare_seconds(studies, self._places(studies)) > 0) if self._deadline else None
        search(studies, self._runner, on_trial, has_time, stop_early=not self._job.exhaustive)

    def _places(self, studies: Sequence[ShapeStudy]) -> int:
        """How many finalists race. A short budget is better spent on trials."""
        budget = self._job.time_budget_s
        return 1 if budget and self._finishing_seconds(studies, FINALISTS) > budget / 3 else FINALISTS

    def _spare_seconds(self, studies: Sequence[ShapeStudy], places: int) -> float:
        assert self._deadline
        return self._deadline - time.monotonic() - self._finishing_seconds(studies, places)

    def _finishing_seconds(self, studies: Sequence[ShapeStudy], places: int) -> float:
        if self._job.replay:
            return 0.02 * len(studies)
        device = self._runner.machine.device
        each = (costs.finish_seconds(s.shape, device, places, s.best_us and s.best_us / 1e6) for s in studies)
        return costs.START_S + sum(each) / self._runner.devices

    def _race(self, studies: dict[ShapeStudy, Plan], verdicts: dict[ShapeStudy, Verdict], in_haste: bool) -> None:
        entered = [study for study in studies if study.best_us or not in_haste]
        places = 1 if in_haste else self._places(entered)
        self._progress(Step("racing", 0, len(entered)))
        with ThreadPoolExecutor(self._runner.slots) as threads:
            races = {
                threads.submit(
                    final_race, study, self._runner, studies[study].incumbents, self.scope.fits_table, places
                ): study
                for study in entered
            }
            try:
                for race in as_completed(races):
                    verdicts[races[race]] = race.result()
                    self._progress(Step("racing", len(verdicts), len(entered), str(races[race].shape)))
            except BaseException:
                self._runner.cancel()
                threads.shutdown(cancel_futures=True)
                self._runner.resume()
                raise

    def _write(
        self, studies: dict[ShapeStudy, Plan], verdicts: dict[ShapeStudy, Verdict], is_complete: bool
    ) -> list[Result]:
        results, trials = [], []
        for study, plan in studies.items():
            trials += trials_of(plan, study.outcomes, verdicts.get(study), self.scope)
            if study in verdicts:
                complete = is_complete or not study.remaining
                results.append(judge(plan, study.outcomes, verdicts[study], self.scope, self.output.tuned, complete))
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


def make_sampler(kind: Sampler, seed: int, machine: Machine) -> CandidateSampler:
    if kind is Sampler.SURROGATE:
        return SurrogateSampler(seed, machine.device.cu_num)
    return (TpeSampler if kind is Sampler.TPE else RandomSampler)(seed)
