"""Runs trials on this machine: compiling on all cores, and measuring in one isolated process for each GPU."""

import logging
import os
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

from tuner.candidate import Candidate
from tuner.deploy.proof import Proof
from tuner.deploy.verify import Verifier
from tuner.errors import SetupError
from tuner.families import FAMILIES, families_on
from tuner.families.base import Family
from tuner.machine import Machine, may_have_gpu
from tuner.measure.settings import Settings
from tuner.outcomes import Failed, Fault, Measured, Outcome
from tuner.runners.pool import Pool
from tuner.runners.worker import Remote, Worker
from tuner.shapes import Shape
from tuner.tables.table import Key

_MOST_COMPILERS = 64  # each holds torch and Triton in memory
_PROBES = 3
_PROBE_TIMEOUT_S = 60.0
_OWN_CONTEXT_BYTES = 2**30
_NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"}

log = logging.getLogger(__name__)


class Description(NamedTuple):
    machine: Machine
    gpus: int  # visible ones
    used_bytes: int = 0  # of this GPU's memory, by all processes


@dataclass(frozen=True)
class Rig:
    """What a live runner measures with."""

    settings: Settings = Settings()  # noqa: RUF009 (frozen)
    gpus: int | None = None  # at most this many
    family_types: Sequence[type[Family]] = FAMILIES
    station: Callable[..., object] = Remote("tuner.runners.station", "Station")  # noqa: RUF009 (frozen)


class LocalRunner:
    mode = "live"

    def __init__(self, rig: Rig, cores: int | None = None) -> None:
        self._rig, self._timeout, self._cancelled = rig, rig.settings.timeout_s, Event()
        cores = min(cores or len(os.sched_getaffinity(0)), _MOST_COMPILERS) * may_have_gpu()
        compiler = partial(Remote("tuner.runners.compiler", "Compiler"), rig.family_types)
        compilers = [Worker(compiler, {**os.environ, **_NO_GPU}, self._cancelled) for _ in range(cores)]
        self._verifier = Verifier(rig.settings, rig.family_types)
        self._gpu_of: dict[Worker, int] = {}
        self._compilers, self._stations = Pool(compilers, self._cancelled), Pool[Worker]([], self._cancelled)
        try:
            for worker in (*compilers, self._verifier.worker) if compilers else ():
                worker.spawn()  # they import torch while the stations do
            self.machine, stations = self._open_stations()
        except BaseException:
            self.close()
            raise
        self._stations = Pool(stations, self._cancelled)
        if self.machine.device.kind == "cpu":
            for worker in compilers:
                worker.close()
                self._compilers.retire(worker)
        self.families = families_on(self.machine, rig.family_types)
        self.devices, self.slots = len(stations), len(self._compilers.members) + len(stations)

    def _open_stations(self) -> tuple[Machine, list[Worker]]:
        """GPUs are numbered by torch, which honours HIP_, ROCR_ and CUDA_VISIBLE_DEVICES."""
        opened = [self._open(0)]
        visible = getattr(opened[0][1], "gpus", None) or self._count_gpus()
        with ThreadPoolExecutor(visible) as threads:
            opened += threads.map(self._open, range(1, min(visible, self._rig.gpus or visible)))
        sound = [description for _, description in opened if isinstance(description, Description)]
        if not sound:
            raise SetupError(f"the device could not be opened: {opened[0][1]}")
        machine, stations = sound[0].machine, []
        for index, (worker, description) in enumerate(opened):
            if isinstance(description, str) or not description.machine.measures_like(machine):
                cause = description if isinstance(description, str) else f"it is a {description.machine.device}"
                log.warning("GPU %d is left out: %s", index, cause)
                worker.close()
                continue
            if description.used_bytes > _OWN_CONTEXT_BYTES:
                gib = description.used_bytes / 2**30
                log.warning("another process is using GPU %d (%.1f GiB taken); its timings may be off", index, gib)
            stations.append(worker)
        return machine, stations

    def _open(self, index: int) -> tuple[Worker, Description | str]:
        rig = self._rig
        worker = Worker(partial(rig.station, rig.family_types, rig.settings, index), os.environ, self._cancelled)
        self._gpu_of[worker] = index
        try:
            description = worker.call("describe", timeout=_PROBE_TIMEOUT_S)
        except SetupError as error:
            return worker, str(error)
        return worker, description.detail if isinstance(description, Failed) else description

    def _count_gpus(self) -> int:
        """For when the first GPU does not open."""
        worker = Worker(Remote("importlib", "import_module", ("torch.cuda",)), os.environ, self._cancelled)
        try:
            count = worker.call("device_count", timeout=_PROBE_TIMEOUT_S)
        finally:
            worker.close()
        return 1 if isinstance(count, Failed) else max(int(count), 1)

    def run(self, shape: Shape, candidate: Candidate, best_us: float | None = None) -> Outcome:
        compile_s: float | Failed = 0.0
        if self._compilers.members and self.families[candidate.family].compiles:
            with self._compilers.taken() as compiler:
                compile_s = compiler.call("compile", self.machine, shape, candidate, timeout=self._timeout)
        if isinstance(compile_s, Failed):
            return replace(compile_s, detail=f"while compiling: {compile_s.detail}")
        outcome: Outcome = self._on_a_gpu("run", shape, candidate, best_us, timeout=self._timeout)
        return replace(outcome, compile_s=round(compile_s, 3))

    def audit(self, shape: Shape, candidate: Candidate) -> Failed | None:
        failure: Failed | None = self._on_a_gpu("audit", shape, candidate, timeout=2 * self._timeout)
        return failure

    def race(self, shape: Shape, candidates: Sequence[Candidate]) -> list[Measured] | Failed:
        timeout = len(candidates) * self._timeout
        times: list[Measured] | Failed = self._on_a_gpu("race", shape, candidates, timeout=timeout)
        return times

    def _on_a_gpu(self, method: str, *args: object, timeout: float) -> Any:
        """A failure on a GPU that then proves sick is not the kernel's, unless it takes a second GPU with it."""
        is_retry = False
        while True:
            with self._stations.taken() as station:
                try:
                    result = station.call(method, *args, timeout=timeout)
                except SetupError as error:
                    self._retire(station, str(error))
                    continue
                if not isinstance(result, Failed) or result.fault is Fault.UNSUPPORTED:
                    return result
                if not (sickness := self._sickness(station)):
                    return result
                self._retire(station, sickness)
            if is_retry:
                return result
            is_retry = True

    def _sickness(self, station: Worker) -> str:
        for _ in range(_PROBES):
            try:
                failure = station.call("probe", timeout=_PROBE_TIMEOUT_S)
            except SetupError as error:
                failure = error
            if not failure:
                return ""
            station.close()
        return f"it failed {_PROBES} health probes: {failure}"

    def _retire(self, station: Worker, cause: str) -> None:
        log.warning("GPU %d is retired, and its work moves to the others: %s", self._gpu_of[station], cause)
        station.close()
        self._stations.retire(station)

    def verify(self, directory: Path, keys: Collection[Key]) -> list[Proof]:
        self._close_workers()  # they hold the GPU's memory, and start again when needed
        with self._stations.taken() as station:
            return self._verifier.verify(directory, keys, self._gpu_of[station])

    def cancel(self) -> None:
        self._cancelled.set()
        self._compilers.wait_until_idle()
        self._stations.wait_until_idle()

    def resume(self) -> None:
        self._cancelled.clear()

    def close(self) -> None:
        self.cancel()
        self._close_workers()
        self._verifier.worker.close()

    def _close_workers(self) -> None:
        for worker in (*self._gpu_of, *self._compilers.members):
            worker.close()
