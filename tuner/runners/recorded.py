"""Families as a recording shows them."""

from collections.abc import Iterable

from tuner.candidate import Candidate, parse_value
from tuner.csv_files import Cells
from tuner.machine import Machine
from tuner.ops.family import Family, Launcher, Space, Unsupported
from tuner.ops.registry import family_types, op_of
from tuner.shape import Shape
from tuner.tables.trial import Trial


class _Recorded(Family):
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
            return super().to_cells(candidate)
        cells = {key: str(value) for key, value in candidate.params}
        if self.fixed_cells and not cells.keys() <= set(self.table.columns):  # parameters that no column holds
            cells = self.table.named_cells(candidate)
        if self.table.id_column:
            cells.setdefault(self.table.id_column, self._kernel_ids.get(candidate, "-1"))
        return {**cells, **self.fixed_cells}

    def from_cells(self, cells: Cells) -> Candidate | None:
        if not self.in_aiter:
            return super().from_cells(cells)
        if any(cells.get(column) != cell for column, cell in self.fixed_cells.items()):
            return None
        candidate = super().from_cells(cells) or Candidate.of(
            self.name, {key: parse_value(cells.get(key, "0")) for key in self.parameters}
        )
        return candidate if any(candidate in recorded for recorded in self._by_shape.values()) else None


def recorded_families(machine: Machine, trials: Iterable[Trial]) -> dict[str, Family]:
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(trial.candidate.family, []).append(trial)
    families, native = {}, {family.name: family for family in family_types() if family.in_aiter}
    for name, group in groups.items():
        traits = {
            "name": name,
            "table": op_of(group[0].key.shape).table,
            "parameters": native[name].parameters if name in native else (),
            "fixed_cells": native[name].fixed_cells if name in native else {},
            "in_aiter": name in native,
        }
        families[name] = type(name, (_Recorded,), traits)(machine, group)
    return families
