"""Which kernel serves a shape: by dispatch.csv, else by aiter's table, else the default."""

from collections.abc import Mapping
from pathlib import Path

from tuner.core.candidate import Candidate
from tuner.core.machine import Machine
from tuner.core.merge import merge_over_shipped, merge_tables
from tuner.core.shape import Shape
from tuner.core.table import Key, Row, Table, TableFormat, read_table
from tuner.ops import as_written
from tuner.ops.family import Family, Launcher, available, chosen_by, default_for
from tuner.ops.registry import op_of
from tuner.tables import dispatch


class Router:
    """Chooses kernels by the files that the variables name, and reads each of them once."""

    def __init__(
        self,
        machine: Machine,
        families: Mapping[str, Family],
        variables: Mapping[str, str],
        follows_dispatch: bool = True,
    ) -> None:
        self.machine, self.families, self._variables = machine, families, variables
        self._usable = available(families.values())
        self.has_aiter = any(family.in_aiter for family in self._usable)
        path = variables.get(dispatch.VARIABLE)
        self._routes = dispatch.read_dispatch(Path(path)) if path and follows_dispatch else {}
        self._tables: dict[TableFormat, Table] = {}
        self.warned: set[tuple[Candidate | None, Shape]] = set()

    def asks_aiter(self, shape: Shape) -> bool:
        return self.has_aiter and op_of(shape).table.is_aiters

    def tuned(self, shape: Shape) -> tuple[Candidate | None, bool]:
        """Returns the kernel, or None for aiter's public op; and whether any tuning covers the shape."""
        device, table = self.machine.device, self._table(op_of(shape).table)
        is_covered = False
        for key in (Key(device.gfx, device.cu_num, padded) for padded in shape.lookup_order(self.machine.aiter)):
            route, row = self._routes.get(key), table.by_key.get(key)
            if route and route.runtime_kernel and not is_covered:
                return route.runtime_kernel, True
            if row and self.asks_aiter(shape):
                return None, True
            if row:
                return chosen_by(self._usable, row) or Candidate(table.format.kernel_name(row.cells)), True
            is_covered |= route is not None
        return self.default(shape), is_covered

    def choice(self, shape: Shape) -> str:
        """Returns a text that is equal where two routers launch the same for the shape."""
        row = self._row(shape)
        return str(self.tuned(shape)[0] or (row and op_of(shape).table.choice(row.cells)))

    def kernel(self, shape: Shape) -> Candidate:
        """Returns what runs for the shape, to show it to a user, even where it is aiter that launches it."""
        if candidate := self.tuned(shape)[0]:
            return candidate
        if not (row := self._row(shape)):
            return Candidate("aiter")
        return chosen_by(self._usable, row) or as_written.candidate_of(row)

    def _row(self, shape: Shape) -> Row | None:
        device = self.machine.device
        return self._table(op_of(shape).table).lookup(device.gfx, device.cu_num, shape, self.machine.aiter)

    def default(self, shape: Shape) -> Candidate | None:
        if self.asks_aiter(shape) and op_of(shape).aiter.has_sound_default(shape):
            return None
        return self.own_default(shape)

    def own_default(self, shape: Shape) -> Candidate | None:
        return default_for((family for family in self._usable if not family.in_aiter), shape)

    def bind(self, shape: Shape, candidate: Candidate | None) -> Launcher:
        if candidate is None:
            return op_of(shape).aiter.public(shape)
        family = self.families.get(candidate.family)
        if family not in self._usable or family.in_aiter or not family.does(shape):
            raise LookupError("no such kernel can run here")
        return family.bind(shape, candidate)

    def _table(self, fmt: TableFormat) -> Table:
        if fmt not in self._tables:
            paths = [Path(name) for name in self._variables.get(fmt.variable, "").split(":") if name]
            if paths:
                self._tables[fmt] = merge_tables([read_table(path, fmt) for path in paths]).table
            else:
                self._tables[fmt] = merge_over_shipped(
                    [Table(fmt)], self.machine.aiter if self.has_aiter else None
                ).table
        return self._tables[fmt]
