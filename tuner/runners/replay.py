"""Answers from a recording, with no GPU and no torch."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.core.candidate import Candidate, parse_value
from tuner.core.machine import Device, Machine
from tuner.core.outcomes import Failed, Fault, Measured, Outcome
from tuner.core.shape import Shape
from tuner.core.table import Trial
from tuner.ops.family import Family, Launcher, Space, TableFamily, Unsupported
from tuner.ops.operation import Operation
from tuner.ops.registry import family_types, op_of
from tuner.runners import Runner
from tuner.support.csv_files import Cells
from tuner.support.errors import InputError
from tuner.tables.trials import read_recording


class _Recorded(Family):
    """Its candidates are those that were tried. It writes rows as the live family of its name would."""

    def __init__(self, machine: Machine, trials: Sequence[Trial]) -> None:
        super().__init__(machine)
        self.name, self.table = trials[0].candidate.family, op_of(trials[0].key.shape).table
        live = next((kind for kind in family_types() if kind.name == self.name and issubclass(kind, TableFamily)), None)
        self.in_aiter, self.parameters = bool(live), live.parameters if live else ()
        self._fixed_cells = {"libtype": live.libtype} if live and "libtype" in self.table.columns else {}
        self._by_shape: dict[Shape, dict[Candidate, None]] = {}
        self._kernel_ids: dict[Candidate, str] = {}
        for trial in trials:
            self._by_shape.setdefault(trial.key.shape, {})[trial.candidate] = None
            if trial.kernel_id:
                self._kernel_ids[trial.candidate] = trial.kernel_id

    def candidates(self, shape: Shape, space: Space) -> list[Candidate]:
        return [candidate for candidate in self._by_shape.get(shape, ()) if candidate.params]

    def default(self, shape: Shape) -> Candidate | None:
        heuristic = Candidate(self.name)
        return heuristic if heuristic in self._by_shape.get(shape, ()) else None

    def bind(self, shape: Shape, candidate: Candidate) -> Launcher:
        raise Unsupported("a recording launches nothing")

    def to_cells(self, candidate: Candidate) -> dict[str, str]:
        if not self.in_aiter:
            return super().to_cells(candidate)
        cells = {key: str(value) for key, value in candidate.params}
        if self._fixed_cells and not cells.keys() <= set(self.table.columns):  # parameters that no column holds
            cells = self.table.named_cells(candidate)
        if self.table.id_column:
            cells.setdefault(self.table.id_column, self._kernel_ids.get(candidate, "-1"))
        return {**cells, **self._fixed_cells}

    def from_cells(self, cells: Cells) -> Candidate | None:
        if not self.in_aiter:
            return super().from_cells(cells)
        if any(cells.get(column) != cell for column, cell in self._fixed_cells.items()):
            return None
        candidate = super().from_cells(cells) or Candidate.of(
            self.name, {key: parse_value(cells.get(key, "0")) for key in self.parameters}
        )
        return candidate if any(candidate in recorded for recorded in self._by_shape.values()) else None


def recorded_families(machine: Machine, trials: Iterable[Trial]) -> dict[str, Family]:
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(trial.candidate.family, []).append(trial)
    return {name: _Recorded(machine, group) for name, group in groups.items()}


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
