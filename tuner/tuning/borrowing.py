"""Rows whose kernels are in no catalogue that we can read. Each is tried as it is written, for shapes like its own."""

import math
from collections.abc import Iterable
from itertools import islice

from tuner.core.candidate import Candidate
from tuner.core.shape import Shape
from tuner.core.table import Row, Table, beyond_sizes
from tuner.deploy.builds import family_of
from tuner.ops import as_written
from tuner.ops.family import table_families
from tuner.ops.registry import op_of
from tuner.tuning.scope import Scope


class UnlistedRows:
    """These are the rows of some tables, of aiter, the engine or the user, that the families have no kernel for."""

    def __init__(self, tables: Iterable[Table], scope: Scope, is_narrowed: bool) -> None:
        """`is_narrowed` says that the user has named the families, so that no other library is tried."""
        self._is_narrowed = is_narrowed
        self._scope, self._tree, device = scope, scope.machine.aiter, scope.machine.device
        self._rows: dict[tuple[object, ...], list[tuple[Row, str]]] = {}
        is_unlisted: dict[tuple[object, ...], bool] = {}
        for table in tables if self._tree and device.is_amd else ():
            for row in (row for row in table.rows if row.key.gfx == device.gfx and not row.key.fallback):
                types, choice = _types(row.key.shape), table.format.choice(row.cells)
                if (types, choice) not in is_unlisted:
                    is_unlisted[types, choice] = self._is_unlisted(row)
                if is_unlisted[types, choice]:
                    self._rows.setdefault(types, []).append((row, choice))

    def _is_unlisted(self, row: Row) -> bool:
        if not op_of(row.key.shape).table.is_aiters:
            return False
        row = Row(self._scope.key(row.key.shape), row.cells)
        searched = [family for family in table_families(self._scope.searched) if family.does(row.key.shape)]
        if family := family_of(row, self._tree):
            return any(each.name == family.name and not each.knows(row) for each in searched)
        return not self._is_narrowed or any(family.libtype == row.cells.get("libtype") for family in searched)

    def nearest(self, shape: Shape, most: int, serving: Iterable[Candidate]) -> list[Candidate]:
        """Returns the choices of the rows whose sizes are closest, but for those of the rows that serve it now."""
        rows = sorted(self._rows.get(_types(shape), ()), key=lambda pair: _distance(pair[0].key.shape, shape))
        firsts = {choice: row for row, choice in reversed(rows)}
        new = (firsts[choice] for choice in dict.fromkeys(choice for _, choice in rows))
        known = list(map(str, serving))
        others = (row for row in new if not any(as_written.is_row(name, row) for name in known))
        return [as_written.candidate_of(row, as_written.BORROWED) for row in islice(others, most)]


def _types(shape: Shape) -> tuple[object, ...]:
    return (shape.OP, *beyond_sizes(shape.with_call({})))


def _distance(one: Shape, other: Shape) -> float:
    return sum(abs(math.log2(a / b)) for a, b in zip(one.sizes, other.sizes, strict=True) if a and b)
