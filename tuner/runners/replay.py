"""Answers from a recording, with no GPU and no torch."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.candidate import Candidate
from tuner.errors import InputError
from tuner.machine import Device, Machine
from tuner.ops.operation import Operation
from tuner.outcomes import Failed, Fault, Measured, Outcome
from tuner.runners import Runner
from tuner.runners.recorded import recorded_families
from tuner.shape import Shape
from tuner.store.recordings import read_recording


class ReplayRunner(Runner):
    mode = "replayed"
    devices = slots = 1  # so that a seed fixes the result

    def __init__(self, path: Path, err_ratio: float, named: Operation | None = None) -> None:
        trials = read_recording(path, err_ratio, named)
        devices = sorted({(trial.key.gfx, trial.key.cu_num) for trial in trials})
        if len(devices) != 1:
            found = " and ".join(f"{gfx} with {cu_num} CU" for gfx, cu_num in devices) or "no trials"
            raise InputError(f"{path}: a replay needs the trials of one device, and this holds {found}")
        digest = hashlib.sha256(path.read_bytes()).hexdigest()[:10]
        self.machine = Machine(Device(*devices[0], name="recording"), {"recording": digest}, AiterTree.installed())
        self.families = recorded_families(self.machine, trials)
        self._outcomes = {(trial.key.shape, trial.candidate): trial.outcome for trial in trials}
        self.shapes = list(dict.fromkeys(shape for shape, _ in self._outcomes))

    def run(self, shape: Shape, candidate: Candidate, best_us: float | None = None) -> Outcome:
        return self._outcomes.get((shape, candidate), Failed(Fault.UNSUPPORTED, "not in the recording"))

    def audit(self, shape: Shape, candidate: Candidate) -> Failed | None:
        outcome = self.run(shape, candidate)
        return outcome if isinstance(outcome, Failed) else None

    def race(self, shape: Shape, candidates: Sequence[Candidate]) -> list[Measured] | Failed:
        outcomes = [self.run(shape, candidate) for candidate in candidates]
        failures = [outcome for outcome in outcomes if isinstance(outcome, Failed)]
        return failures[0] if failures else [outcome for outcome in outcomes if isinstance(outcome, Measured)]
