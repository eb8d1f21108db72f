"""Rows whose kernels are in no catalogue that we can read. Each is tried as it is written, for shapes like its own."""

import math
from collections.abc import Collection, Iterable

from tuner.core.candidate import Candidate
from tuner.core.shape import Shape
from tuner.core.table import Row, Table, beyond_sizes
from tuner.deploy.builds import families_for, family_of
from tuner.ops import as_written
from tuner.ops.family import chosen_by
from tuner.tuning.scope import Scope


class UnlistedRows:
    """These are the rows of some tables, of aiter, the engine or the user, that the families have no kernel for."""

    def __init__(self, tables: Iterable[Table], scope: Scope) -> None:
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
        row = Row(self._scope.key(row.key.shape), row.cells)
        family = family_of(row, self._tree)
        return not (family and family.knows(row))

    def nearest(self, shape: Shape, most: int, known: Collection[Candidate]) -> list[Candidate]:
        """Returns the choices of the rows whose sizes are closest, but for those among `known`."""
        key, found = self._scope.key(shape), dict[str, Candidate | None]()
        families, searched = families_for(*key[:2], self._tree), {f.name for f in self._scope.searched}
        rows = sorted(self._rows.get(_types(shape), ()), key=lambda pair: _distance(pair[0].key.shape, shape))
        for row, choice in rows:
            if sum(map(bool, found.values())) >= most:
                break
            if choice not in found:
                candidate, parsed = as_written.candidate_of(row), chosen_by(families, row)
                is_wanted = parsed is None or parsed.family in searched
                found[choice] = candidate if is_wanted and candidate not in known and parsed not in known else None
        return list(filter(None, found.values()))


def _types(shape: Shape) -> tuple[object, ...]:
    return (shape.OP, *beyond_sizes(shape.with_call({})))


def _distance(one: Shape, other: Shape) -> float:
    return sum(abs(math.log2(a / b)) for a, b in zip(one.sizes, other.sizes, strict=True) if a and b)
