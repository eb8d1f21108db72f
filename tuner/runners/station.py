"""What runs in a device's worker process: the bench, with every failure turned into an outcome."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tuner.candidate import Candidate
from tuner.families.base import Family, Launcher
from tuner.machine import Machine
from tuner.measure.bench import Bench, Wrong
from tuner.measure.device import describe_machine
from tuner.measure.guards import Trespass
from tuner.measure.settings import Settings
from tuner.outcomes import Failed, Fault
from tuner.runners.worker import Tainted
from tuner.shapes import Shape


class Station:
    def __init__(self, family_types: Sequence[type[Family]], settings: Settings) -> None:
        self._machine = describe_machine()
        self._families = {family.name: family(self._machine) for family in family_types}
        self._bench = Bench(self._machine, settings)

    def describe(self) -> Machine:
        return self._machine

    def run(self, shape: Shape, candidate: Candidate, best_us: float | None) -> Any:
        return self._contained(lambda: self._bench.trial(shape, self._bind(shape, candidate), best_us))

    def audit(self, shape: Shape, candidate: Candidate) -> Any:
        return self._contained(lambda: self._bench.audit(shape, self._bind(shape, candidate)))

    def race(self, shape: Shape, candidates: Sequence[Candidate]) -> Any:
        return self._contained(lambda: self._bench.race(shape, [self._bind(shape, c) for c in candidates]))

    def _bind(self, shape: Shape, candidate: Candidate) -> Launcher:
        return self._families[candidate.family].bind(shape, candidate)

    def _contained(self, task: Callable[[], object]) -> object:
        try:
            result = task()
        except Wrong as error:
            result = Failed(Fault.WRONG, str(error), error.rel_err)
        except Trespass as error:
            return Tainted(Failed(Fault.WRONG, str(error)))
        except Exception as error:
            exhausted = type(error).__name__ in ("OutOfMemoryError", "OutOfResources", "MemoryError")
            result = Failed(Fault.OUT_OF_RESOURCES if exhausted else Fault.UNSUPPORTED, _headline(error))
        if self._machine.device.kind != "cpu":
            try:
                torch.cuda.synchronize()
                torch.cuda.empty_cache()  # each graph's memory pool lingers until this
            except RuntimeError as error:  # a sticky error: every later call would fail too
                return Tainted(Failed(Fault.CRASHED, _headline(error)))
        return result


def _headline(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    # Triton's compile errors quote the source first and give the cause last.
    return (lines[-1] if lines[0].startswith("at ") else lines[0])[:300]
