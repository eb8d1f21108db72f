"""GPUs that exist on paper. Their workers need no torch, wait instead of measuring, and can fall sick."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from tuner.core.machine import Device, Machine
from tuner.core.outcomes import Failed, Fault, Measured
from tuner.measure.interface import Description, Disturbed


@dataclass(frozen=True)
class PaperGpus:
    """Goes where a RunnerConfig takes its worker. Every call is noted in `directory`, as it begins and as it ends."""

    directory: Path
    count: int = 1
    seconds: object = 0.0  # for each trial, or a mapping from shape and candidate
    sick: tuple = ()  # these GPUs fail from their second trial on
    dead: tuple = ()  # these never open
    shared: dict = field(default_factory=dict)  # for how many trials another process computes on each GPU
    names: dict = field(default_factory=dict)

    def __call__(self, family_types, settings, gpu):
        if gpu in self.dead:
            raise RuntimeError("no such device")
        return _DeviceWorker(self, gpu)

    def calls(self, gpu):
        path = self.directory / f"gpu{gpu}"
        return path.read_text().splitlines() if path.exists() else []


class _DeviceWorker:
    def __init__(self, gpus, gpu):
        self.gpus, self.gpu = gpus, gpu
        variables = {name: value for name, value in os.environ.items() if name.endswith("_VISIBLE_DEVICES")}
        print(f"paper GPU {gpu} is open, with {variables}")

    def describe(self):
        name = self.gpus.names.get(self.gpu, os.environ.get("PAPER_NAME", "paper"))
        return Description(Machine(Device("paper", 1, name, "cpu")), self.gpus.count)

    def _note(self, line):
        with (self.gpus.directory / f"gpu{self.gpu}").open("a") as file:
            file.write(f"{line}\n")

    def _is_sick(self):
        return self.gpu in self.gpus.sick and len(self.gpus.calls(self.gpu)) > 2

    def probe(self):
        return Failed(Fault.WRONG, "a plain product is wrong") if self._is_sick() else None

    def run(self, shape, candidate, best_us):
        self._note(f"begin {candidate}")
        if candidate.values().get("kind") == "segfault" or self._is_sick():
            os.abort()
        if len(self.gpus.calls(self.gpu)) <= self.gpus.shared.get(self.gpu, 0):
            return Disturbed(Fault.TIMED_OUT)
        seconds = self.gpus.seconds
        time.sleep(seconds if isinstance(seconds, float) else seconds[shape, candidate])
        self._note(f"end {candidate}")
        return Measured((1.0 + self.gpu,), 0.0)

    def audit(self, shape, candidate):
        return None

    def race(self, shape, candidates):
        return [self.run(shape, candidate, None) for candidate in candidates]
