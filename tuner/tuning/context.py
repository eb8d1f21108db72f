"""What every stage of one run works with, and how it tells of its progress."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tuner.deploy.server import Server
from tuner.ops.registry import sole
from tuner.runners import Runner
from tuner.tables.manifest import RunDevice, RunRecord, RunSettings
from tuner.tuning.job import Job
from tuner.tuning.output import Output
from tuner.tuning.scope import Scope
from tuner.workload.models.model import Model
from tuner.workload.observation import Observation
from tuner.workload.observed_calls import match_device
from tuner.workload.requests import Workload

_STEP_CHECK_SHARE = 0.1  # of a time budget


class Progress(NamedTuple):
    phase: str
    done: int = 0
    total: int | None = None
    subject: str = ""  # what was done last
    seconds_left: float | None = None  # where a time budget says


Watcher = Callable[[Progress], None]


class Run:
    """This is one job on one runner, into one output. The caller holds the output directory."""

    def __init__(
        self,
        job: Job,
        runner: Runner,
        watcher: Watcher = lambda progress: None,
        started: float | None = None,
        workload: Workload | None = None,
    ) -> None:
        self.job, self.runner, self.watcher, self.workload = job, runner, watcher, workload or Workload()
        match_device(self.workload, runner.machine.device, job.ops)
        self._models: list[Model | Observation] = [*self.workload.models, *self.workload.observations]
        share = 1 - _STEP_CHECK_SHARE if self._models and not job.replay else 1
        self.deadline = (started or time.monotonic()) + share * job.time_budget_s if job.time_budget_s else None
        self.scope, self.output = Scope(job, runner.machine, runner.families), Output(job.out, sole(job.ops))
        self.record = self._record()
        self.warnings: list[str] = []  # of what makes the search smaller or less sure than it should be
        self.server = Server.found(
            self.output.directory, runner.machine.aiter, self.record, asked=self.workload.engine_roots
        )
        if runner.machine.rocm_build:  # which may be another machine's
            self.server = replace(self.server, rocm_build=runner.machine.rocm_build)

    def _record(self) -> RunRecord:
        job, machine = self.job, self.runner.machine
        spaces = {family.name: self.scope.spaces[family.name] for family in self.scope.searched}
        engines = {str(seen.engine) for seen in self.workload.observations}
        if self.workload.models or not engines:
            engines.add(job.serving.engine.value if job.serving.engine else "")
        return RunRecord(
            mode=self.runner.mode,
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
            engine=engines.pop() if len(engines) == 1 else "",
            architecture=self._models[0].architecture if len(self._models) == 1 else "",
            untuned=self.workload.untuned,
        )
