"""Which kernel serves a shape: by dispatch.csv, else by aiter's table, else the default."""

from collections.abc import Mapping
from pathlib import Path

from tuner.aiter.tree import merge_over_shipped
from tuner.candidate import Candidate
from tuner.families import available, chosen_by, default_for
from tuner.families.base import Family, Launcher
from tuner.machine import Machine
from tuner.shapes import GemmShape, Shape
from tuner.shapes.padding import lookup_order
from tuner.tables import dispatch
from tuner.tables.formats import Format, format_for
from tuner.tables.merge import merge_tables
from tuner.tables.table import Key, Table, read_table


class Router:
    """Reads the files that the variables name, each once."""

    def __init__(
        self, machine: Machine, families: Mapping[str, Family], variables: Mapping[str, str], detours: bool = True
    ) -> None:
        self.machine, self.families, self._variables = machine, families, variables
        self._usable = available(families.values())
        self.has_aiter = any(family.in_aiter for family in self._usable)
        path = variables.get(dispatch.VARIABLE)
        self._routes = dispatch.read_dispatch(Path(path)) if path and detours else {}
        self._tables: dict[Format, Table] = {}
        self.warned: set[tuple[Candidate | None, Shape]] = set()

    def tuned(self, shape: Shape) -> tuple[Candidate | None, bool]:
        """The kernel, or None for aiter's public op; and whether any tuning covers the shape."""
        device, table = self.machine.device, self._table(format_for(shape))
        is_covered = False
        for key in (Key(device.gfx, device.cu_num, padded) for padded in lookup_order(shape, self.machine.pad_tokens)):
            route, row = self._routes.get(key), table.by_key.get(key)
            if route and route.detour and not is_covered:
                return route.detour, True
            if row and self.has_aiter:
                return None, True
            if row:
                name = row.cells.get("kernelName") or row.cells.get("kernelName1", "")
                return chosen_by(self._usable, row) or Candidate(name), True
            is_covered |= route is not None
        return self.default(shape), is_covered

    def default(self, shape: Shape) -> Candidate | None:
        # aiter's ASM kernels, its default, are wrong unless K is a multiple of 256.
        if self.has_aiter and not (isinstance(shape, GemmShape) and shape.k % 256):
            return None
        return self.own_default(shape)

    def own_default(self, shape: Shape) -> Candidate | None:
        return default_for((family for family in self._usable if not family.in_aiter), shape)

    def bind(self, shape: Shape, candidate: Candidate | None) -> Launcher:
        if candidate is None:
            from tuner.aiter import gemm_ops, moe_ops

            return gemm_ops.PUBLIC if isinstance(shape, GemmShape) else moe_ops.PUBLIC
        family = self.families.get(candidate.family)
        if family not in self._usable or family.in_aiter or family.op != shape.OP:
            raise LookupError("no such kernel can run here")
        return family.bind(shape, candidate)

    def _table(self, fmt: Format) -> Table:
        if fmt not in self._tables:
            paths = [Path(name) for name in self._variables.get(fmt.variable, "").split(":") if name]
            if paths:
                self._tables[fmt] = merge_tables([read_table(path, fmt) for path in paths]).table
            else:
                self._tables[fmt] = merge_over_shipped(
                    [Table(fmt)], self.machine.aiter if self.has_aiter else None
                ).table
        return self._tables[fmt]
