"""Families as a recording shows them."""

from collections.abc import Iterable

from tuner.candidate import Candidate, parse_value
from tuner.csv_files import Cells
from tuner.families import FAMILIES
from tuner.families.base import Family, Launcher, Space, Unsupported, named_cells
from tuner.machine import Machine
from tuner.shapes import Shape
from tuner.tables.trials import Trial

_IN_AITER = {family.name: family.parameters for family in FAMILIES if family.in_aiter}


class _Recorded(Family):
    parameters = ()

    def __init__(self, machine: Machine, trials: Iterable[Trial]) -> None:
        super().__init__(machine)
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
            return named_cells(self.op, candidate)
        cells = {key: str(value) for key, value in candidate.params}
        return {**cells, "kernelId": self._kernel_ids.get(candidate, "-1")} if self.op == "gemm" else cells

    def from_cells(self, cells: Cells) -> Candidate | None:
        if not self.in_aiter:
            return super().from_cells(cells)
        candidate = Candidate.of(self.name, {key: parse_value(cells.get(key, "0")) for key in _IN_AITER[self.name]})
        return candidate if any(candidate in recorded for recorded in self._by_shape.values()) else None


def recorded_families(machine: Machine, trials: Iterable[Trial]) -> dict[str, Family]:
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(trial.candidate.family, []).append(trial)
    families = {}
    for name, group in groups.items():
        traits = {"name": name, "op": group[0].key.shape.OP, "in_aiter": name in _IN_AITER}
        families[name] = type(name, (_Recorded,), traits)(machine, group)
    return families
