"""How two tables differ. Spelling and the order of rows and columns do not count."""

from dataclasses import dataclass

from tuner.core.table import Key, Row, Table, TableFormat


@dataclass(frozen=True)
class Change:
    key: Key
    before: Row | None
    after: Row | None
    cells: dict[str, tuple[str, str]]  # where both rows exist: each cell that differs

    @property
    def kind(self) -> str:
        return "added" if not self.before else "removed" if not self.after else "changed"


def diff_tables(before: Table, after: Table) -> list[Change]:
    changes = []
    for key in sorted(before.by_key.keys() | after.by_key.keys(), key=Key.order):
        old, new = before.by_key.get(key), after.by_key.get(key)
        cells = _changed_cells(old, new, before.format) if old and new else {}
        if cells or not (old and new):
            changes.append(Change(key, old, new, cells))
    return changes


def _changed_cells(old: Row, new: Row, fmt: TableFormat) -> dict[str, tuple[str, str]]:
    def cell(row: Row, column: str) -> str:
        return row.cells.get(column, "0" if column in fmt.integer_columns else "")

    pairs = {column: (cell(old, column), cell(new, column)) for column in {**old.cells, **new.cells}}
    return {column: pair for column, pair in pairs.items() if not _is_same(*pair)}


def _is_same(a: str, b: str) -> bool:
    try:
        return a == b or float(a) == float(b)
    except ValueError:
        return False
