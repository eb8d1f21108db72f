"""Runs trials on this machine: compiling on all cores, and measuring in an isolated process."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from queue import LifoQueue
from threading import Event
from typing import Any

from tuner.candidate import Candidate
from tuner.errors import SetupError
from tuner.families import FAMILIES
from tuner.families.base import Family
from tuner.machine import Machine
from tuner.measure.settings import Settings
from tuner.outcomes import Failed, Measured, Outcome
from tuner.runners.worker import Worker
from tuner.shapes import Shape

DEFAULT_TIMEOUT_S = 120.0
_MOST_COMPILERS = 64  # each holds torch and Triton in memory
_NO_GPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "0",
    "OMP_NUM_THREADS": "1",
}


def _station(*args: Any) -> object:
    from tuner.runners.station import Station

    return Station(*args)


def _compiler(*args: Any) -> object:
    from tuner.runners.compiler import Compiler

    return Compiler(*args)


class Pool:
    """Workers that serve one call each at a time. The last one used is used next, so few ever start."""

    def __init__(self, workers: Sequence[Worker], cancelled: Event) -> None:
        self.workers, self._cancelled = workers, cancelled
        self._idle: LifoQueue[Worker] = LifoQueue()
        for worker in workers:
            self._idle.put(worker)

    def call(self, method: str, *args: object, timeout: float) -> Any:
        with self._taken() as worker:
            if self._cancelled.is_set():
                raise CancelledError
            return worker.call(method, *args, timeout=timeout)

    def wait_until_idle(self) -> None:
        for worker in [self._idle.get() for _ in self.workers]:
            self._idle.put(worker)

    @contextmanager
    def _taken(self) -> Iterator[Worker]:
        worker = self._idle.get()
        try:
            yield worker
        finally:
            self._idle.put(worker)


class LocalRunner:
    mode = "live"

    def __init__(
        self,
        settings: Settings,
        timeout: float = DEFAULT_TIMEOUT_S,
        family_types: Sequence[type[Family]] = FAMILIES,
    ) -> None:
        self._timeout, self._cancelled = timeout, Event()
        station = Worker(partial(_station, family_types, settings), {}, self._cancelled)
        self._stations = Pool([station], self._cancelled)
        machine: Machine | Failed = self._stations.call("describe", timeout=DEFAULT_TIMEOUT_S)
        if isinstance(machine, Failed):
            raise SetupError(f"the device could not be opened: {machine.detail}")
        self.machine = machine
        self.families = {family.name: family(machine) for family in family_types}

        cores = 0 if machine.device.kind == "cpu" else min(len(os.sched_getaffinity(0)), _MOST_COMPILERS)
        compiler = partial(_compiler, family_types, machine)
        self._compilers = Pool(
            [Worker(compiler, _NO_GPU, self._cancelled) for _ in range(cores)], self._cancelled
        )
        self.slots = cores + 1

    def run(self, shape: Shape, candidate: Candidate, best_us: float | None = None) -> Outcome:
        compile_s: float | Failed = 0.0
        if self._compilers.workers and self.families[candidate.family].compiles:
            compile_s = self._compilers.call("compile", shape, candidate, timeout=self._timeout)
        if isinstance(compile_s, Failed):
            return replace(compile_s, detail=f"while compiling: {compile_s.detail}")
        outcome: Outcome = self._stations.call("run", shape, candidate, best_us, timeout=self._timeout)
        return replace(outcome, compile_s=round(compile_s, 3))

    def audit(self, shape: Shape, candidate: Candidate) -> Failed | None:
        failure: Failed | None = self._stations.call("audit", shape, candidate, timeout=2 * self._timeout)
        return failure

    def race(self, shape: Shape, candidates: Sequence[Candidate]) -> list[Measured] | Failed:
        timeout = len(candidates) * self._timeout
        times: list[Measured] | Failed = self._stations.call("race", shape, candidates, timeout=timeout)
        return times

    def cancel(self) -> None:
        self._cancelled.set()
        self._compilers.wait_until_idle()
        self._stations.wait_until_idle()
        self._cancelled.clear()

    def close(self) -> None:
        self.cancel()
        for worker in (*self._stations.workers, *self._compilers.workers):
            worker.close()
