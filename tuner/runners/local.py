"""Runs trials on this machine: compiling on all cores, and measuring in one isolated process for each GPU."""

import logging
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from threading import Event
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from tuner.core.candidate import Candidate
from tuner.core.machine import Machine, may_have_gpu
from tuner.core.outcomes import Failed, Fault, Measured, Outcome
from tuner.core.settings import Settings
from tuner.core.shape import Shape, served_extremes
from tuner.core.table import Row
from tuner.measure import interface
from tuner.measure.interface import Description, DeviceCalls, TimerCheck, Uncompiled
from tuner.measure.proof import Claim, Place, Proof, StepQuery, StepTimes
from tuner.ops import registry
from tuner.ops.family import Family, Space
from tuner.runners.gpus import count_gpus
from tuner.runners.pool import Pool
from tuner.runners.verifier import Verifier
from tuner.runners.worker import LazyFactory, Worker
from tuner.support import run_log
from tuner.support.errors import SetupError

_MOST_COMPILERS = 64  # each holds torch and Triton in memory
_MOST_REPORTS = 5
_PROBES = 3
_PROBE_TIMEOUT_S = 60.0
_NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"}

log = logging.getLogger(__name__)


Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_Device = Worker[DeviceCalls]


class _CompilerCalls(Protocol):
    def compile(
        self, machine: Machine, shape: Shape, candidate: Candidate, launches: Sequence[Uncompiled]
    ) -> float | Failed: ...


@dataclass(frozen=True)
class RunnerConfig:
    """Says what a live runner measures with."""

    settings: Settings = Settings()  # noqa: RUF009 (frozen)
    gpus: int | None = None  # at most this many
    family_types: Sequence[type[Family]] = field(default_factory=registry.family_types)
    device_worker: Callable[..., object] = LazyFactory("tuner.measure.device_worker", "DeviceWorker")  # noqa: RUF009 (frozen)
    first_gpu: int = 0  # of the visible ones


class LocalRunner:
    mode = "live"

    def __init__(self, config: RunnerConfig, cores: int | None = None) -> None:
        self._config, self._timeout, self._cancelled = config, config.settings.timeout_s, Event()
        cores = min(cores or len(os.sched_getaffinity(0)), _MOST_COMPILERS) if may_have_gpu() else 0
        compiler = partial(LazyFactory("tuner.runners.compiler", "Compiler"), config.family_types)
        self._failed_builds: dict[Path, str] = {}
        self._reported: set[str] = set()
        self._prepared: set[Shape] = set()
        self._busy_s, self._first_call, self._last_answer = 0.0, math.inf, 0.0  # of the GPUs' workers
        compilers = [
            Worker[_CompilerCalls](compiler, {**os.environ, **_NO_GPU}, self._cancelled, self._failed_builds)
            for _ in range(cores)
        ]
        self._verifier = Verifier(config.settings, config.family_types)
        self._gpu_of: dict[_Device, int] = {}
        self._compilers, self._devices = Pool(compilers, self._cancelled), Pool[_Device]([], self._cancelled)
        try:
            if compilers:  # they import torch while the devices' workers do
                self._verifier.worker.spawn()
            for worker in compilers:
                worker.spawn()
            self.machine, workers = self._open_devices()
        except BaseException:
            self.close()
            raise
        self._devices = Pool(workers, self._cancelled)
        if self.machine.device.kind == "cpu":
            for worker in compilers:
                worker.close()
                self._compilers.retire(worker)
        self.families = registry.families_on(self.machine, config.family_types)
        self.devices, self.slots = len(workers), len(self._compilers.members) + len(workers)

    def _open_devices(self) -> tuple[Machine, list[_Device]]:
        """Returns a worker for each usable GPU, as torch numbers them.

        It honours HIP_, ROCR_ and CUDA_VISIBLE_DEVICES.
        """
        first = self._config.first_gpu
        opened = [self._open(first)]
        visible = getattr(opened[0][1], "gpus", None) or count_gpus()
        with ThreadPoolExecutor(visible) as threads:
            opened += threads.map(self._open, range(first + 1, min(visible, first + (self._config.gpus or visible))))
        sound = [description for _, description in opened if isinstance(description, Description)]
        if not sound:
            raise SetupError(f"the device could not be opened: {opened[0][1]}")
        machine, workers = sound[0].machine, []
        for index, (worker, description) in enumerate(opened, first):
            if isinstance(description, str) or not description.machine.measures_like(machine):
                cause = description if isinstance(description, str) else f"it is a {description.machine.device}"
                log.warning("GPU %d is left out: %s", index, cause)
                worker.close()
                continue
            workers.append(worker)
        return machine, workers

    def _open(self, index: int) -> tuple[_Device, Description | str]:
        config = self._config
        factory = partial(config.device_worker, config.family_types, config.settings, index)
        worker = _Device(factory, os.environ, self._cancelled, self._failed_builds)
        self._gpu_of[worker] = index
        try:
            description = worker.call(_PROBE_TIMEOUT_S, DeviceCalls.describe)
        except SetupError as error:
            return worker, str(error)
        return worker, description.detail if isinstance(description, Failed) else description

    def _compiles_ahead(self, candidate: Candidate) -> bool:
        family = self.families.get(candidate.family)
        return bool(self._compilers.members and family and family.needs_compiling(candidate))

    def _compile(self, shape: Shape, candidate: Candidate) -> float | Failed:
        """Returns the seconds that an idle compiler took over it, if it needs one."""
        if not self._compiles_ahead(candidate):
            return 0.0
        with self._compilers.taken() as compiler:

            def call(launches: Sequence[Uncompiled]) -> float | Failed:
                return compiler.call(self._timeout, _CompilerCalls.compile, self.machine, shape, candidate, launches)

            seconds = call(())
            if isinstance(seconds, Failed) or not self.families[candidate.family].watched_kernels:
                return seconds
            launches = self._on_a_gpu(self._timeout, DeviceCalls.uncompiled, shape, candidate)
            return 0.0 if isinstance(launches, Failed) else call(launches)  # the trial meets any fault again

    def run(self, shape: Shape, candidate: Candidate, best_us: float | None = None) -> Outcome:
        if shape in self._prepared or not self._compiles_ahead(candidate):
            compile_s = self._compile(shape, candidate)
        else:
            self._prepared.add(shape)
            with ThreadPoolExecutor(1) as thread:
                compiling = thread.submit(self._compile, shape, candidate)
                self._on_a_gpu(self._timeout, DeviceCalls.prepare, shape, candidate)
                compile_s = compiling.result()
        if isinstance(compile_s, Failed):
            return replace(compile_s, detail=f"while compiling: {compile_s.detail}")
        outcome = self._on_a_gpu(self._timeout, DeviceCalls.run, shape, candidate, best_us)
        return replace(outcome, compile_s=round(compile_s, 3))

    def audit(self, shape: Shape, candidate: Candidate) -> Failed | None:
        # Other batch sizes can be other kernels, which the GPU's worker would compile one after another.
        for batch in served_extremes(shape, self.machine.aiter):
            self._compile(shape.with_batch(batch), candidate)
        return self._on_a_gpu(2 * self._timeout, DeviceCalls.audit, shape, candidate)

    def race(self, shape: Shape, candidates: Sequence[Candidate]) -> list[Measured] | Failed:
        return self._on_a_gpu(len(candidates) * self._timeout, DeviceCalls.race, shape, candidates)

    def listed(self, shape: Shape, family: str, space: Space, seconds: float) -> list[Candidate] | Failed:
        return self._on_a_gpu(self._timeout + seconds, DeviceCalls.listed, shape, family, space, seconds)

    def check_timers(self) -> list[TimerCheck] | Failed:
        return self._on_a_gpu(self._timeout, DeviceCalls.check_timers)

    def _on_a_gpu(
        self,
        timeout: float,
        method: Callable[Concatenate[DeviceCalls, Arguments], Result],
        *args: Arguments.args,
        **options: Arguments.kwargs,
    ) -> Result | Failed:
        """Returns the call's result on the next free GPU.

        A failure on a GPU that then proves sick is not the kernel's, unless it takes a second GPU with it.
        """
        is_retry = False
        while True:
            with self._devices.taken() as worker:
                try:
                    # The last GPU is waited for. Any other is left to the process that has taken it.
                    wait_s = interface.WAIT_S if len(self._devices.members) == 1 else 0.0
                    call = partial(worker.call, timeout, method, *args, **options)
                    began = time.monotonic()
                    result = interface.undisturbed(call, self._gpu_of[worker], wait_s)
                    self._first_call, self._last_answer = min(began, self._first_call), time.monotonic()
                    self._busy_s += self._last_answer - began
                except SetupError as error:
                    self._retire(worker, str(error))
                    continue
                if not isinstance(result, Failed) or result.fault is Fault.UNSUPPORTED:
                    return result
                if worker.has_survivor:  # the kernel would take any other GPU with it too
                    self._retire(worker, "a process is stuck on it")
                    return result
                if not (sickness := self._sickness(worker)):
                    self._report(result)
                    return result
                self._retire(worker, sickness)
            if is_retry:
                return result
            is_retry = True

    def _report(self, failure: Failed) -> None:
        """Warns of a fault of our own, which would otherwise pass for one candidate's bad luck."""
        if failure.fault is Fault.INTERNAL_ERROR and len(self._reported) < _MOST_REPORTS:
            if failure.detail not in self._reported:
                log.warning("an error in aiter-tuner itself: %s; see %s", failure.detail, run_log.FILE_NAME)
            self._reported.add(failure.detail)

    def _sickness(self, worker: _Device) -> str:
        failure: Failed | SetupError | None
        for _ in range(_PROBES):
            try:
                failure = worker.call(_PROBE_TIMEOUT_S, DeviceCalls.probe)
            except SetupError as error:
                failure = error
            if not failure:
                return ""
            worker.close()
            if worker.has_survivor:
                return "a process is stuck on it"
        return f"it failed {_PROBES} health probes: {failure}"

    def _retire(self, worker: _Device, cause: str) -> None:
        log.warning("GPU %d is retired, and its work moves to the others: %s", self._gpu_of[worker], cause)
        worker.close()
        self._devices.retire(worker)

    def build(self, files: Mapping[str, str], module: str, rows: Sequence[Row]) -> bytes | Failed:
        self._close_workers()
        with closing(self._verifier):
            self._verifier.load_modules({}, left_out=[module])
            return self._verifier.build(self._place(files), module, rows)

    def load_modules(self, contents: Mapping[str, bytes]) -> None:
        self._verifier.load_modules(contents)

    def prove(self, files: Mapping[str, str], claims: Sequence[Claim]) -> list[Proof]:
        self._close_workers()  # they hold the GPU's memory, and start again when needed
        return self._verifier.prove(self._place(files), claims)

    def time_step(self, before: Mapping[str, str], after: Mapping[str, str], query: StepQuery) -> StepTimes | Failed:
        return self._verifier.time_step(self._place(after), self._verifier.staged(before), query)

    def _place(self, files: Mapping[str, str]) -> Place:
        with self._devices.taken() as worker:
            return Place(self._verifier.staged(files), self._gpu_of[worker])

    def end_proofs(self) -> None:
        self._verifier.close()

    def cancel(self) -> None:
        self._cancelled.set()
        self._compilers.wait_until_idle()
        self._devices.wait_until_idle()

    def resume(self) -> None:
        self._cancelled.clear()

    def close(self) -> None:
        self.cancel()
        self._close_workers()
        self._verifier.close()
        if self._busy_s:
            seconds = self._last_answer - self._first_call
            percent = 100 * self._busy_s / seconds / self.devices
            log.debug("the GPUs had work for %.0f%% of %.1f s of trials and races", percent, seconds)

    def _close_workers(self) -> None:
        with ThreadPoolExecutor() as threads:  # a process that holds torch is slow to die
            list(threads.map(Worker.close, [*self._gpu_of, *self._compilers.members]))
