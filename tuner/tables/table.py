"""A tuned table in memory: reading, aiter's lookup, and writing."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tuner.aiter.tree import AiterTree
from tuner.csv_files import Cells, CsvFile, Record, read_csv, render_csv, whole_number
from tuner.errors import InputError
from tuner.shape import Shape
from tuner.tables.format import GFX_BY_CU_NUM, TableFormat


class Key(NamedTuple):
    gfx: str
    cu_num: int
    shape: Shape
    fallback: bool = False  # a second row that aiter keeps under one key

    def cells(self) -> dict[str, str]:
        return {"gfx": self.gfx, "cu_num": str(self.cu_num), **self.shape.cells()}

    def stored_cells(self) -> dict[str, str]:
        return {"gfx": self.gfx, "cu_num": str(self.cu_num), **self.shape.stored_cells()}

    def order(self) -> tuple[object, ...]:
        """Sorts each layer's rows together, by rising batch size."""
        return (self.gfx, self.cu_num, self.shape.OP, self.shape.with_batch(0), self.shape.batch, self.fallback)

    def __str__(self) -> str:
        return f"{self.shape} on {self.gfx}"


@dataclass(frozen=True, slots=True)
class Row:
    key: Key
    cells: Cells
    origin: str = ""  # file:line


@dataclass(frozen=True)
class Table:
    format: TableFormat
    rows: tuple[Row, ...] = ()

    @cached_property
    def by_key(self) -> dict[Key, Row]:
        """The first row under each key, which is the one that aiter takes."""
        return {row.key: row for row in reversed(self.rows)}

    def lookup(self, gfx: str, cu_num: int, shape: Shape, tree: AiterTree | None = None) -> Row | None:
        """The row that aiter uses for a call of this shape."""
        keys = (Key(gfx, cu_num, padded) for padded in shape.lookup_order(tree))
        return next((self.by_key[key] for key in keys if key in self.by_key), None)

    def fastest(self) -> "Table":
        """Where rows share a key, only the one with the lowest `us` stays, as in aiter's merge."""
        best = Table(self.format, tuple(sorted(self.rows, key=_recorded_us))).by_key
        return Table(self.format, tuple(row for row in self.rows if best[row.key] is row))

    def updated(self, add: Iterable[Row] = (), drop: Iterable[Key] = ()) -> "Table":
        rows = self.by_key | {row.key: row for row in add}
        return Table(self.format, tuple(rows[key] for key in sorted(rows.keys() - set(drop), key=Key.order)))

    def render(self) -> str:
        columns = dict.fromkeys(self.format.columns)
        for row in self.rows:
            columns.update(dict.fromkeys(row.cells))
        zeros = dict.fromkeys(self.format.integer_columns, "0")
        return render_csv(list(columns), ({**zeros, **row.cells} for row in self.rows))


def read_table(path: Path, fmt: TableFormat) -> Table:
    """A file that is known to be of this format."""
    return parse_table(read_csv(path, fmt.known_columns), fmt)


def parse_table(file: CsvFile, fmt: TableFormat) -> Table:
    file.require(("cu_num", *fmt.shape_type.COLUMNS, *fmt.choice_columns))
    rows = []
    for record in file.records:
        origin = f"{file.path}:{record.line}"
        try:
            rows.append(parse_row(fmt, record, origin))
        except ValueError as error:
            raise InputError(f"{origin}: {error}") from None
    return Table(fmt, tuple(rows))


def parse_key(cells: Cells, shape: Shape, fallback: bool = False) -> Key:
    """The key of `shape` on the device that the cells name. Raises ValueError."""
    cu_num = whole_number(cells, "cu_num")
    gfx = cells.get("gfx", "").lower()
    if gfx in ("", "0", "nan"):  # aiter's own merge fills an absent column with zeros
        if cu_num not in GFX_BY_CU_NUM:
            raise ValueError(f"no gfx, and cu_num = {cu_num} does not tell which GPU this is; add a gfx column")
        gfx = GFX_BY_CU_NUM[cu_num]
    return Key(gfx, cu_num, shape, fallback)


def parse_row(fmt: TableFormat, record: Record, origin: str) -> Row:
    """A record as a row, or ValueError. Cells that aiter reads correctly keep their spelling."""
    if record.fault:
        raise ValueError(record.fault)
    cells = record.cells
    key = parse_key(cells, fmt.shape_type.from_cells(cells), fmt.is_fallback(cells))
    integers = {column: _integer(fmt, cells, column) for column in fmt.integer_columns if column in cells}
    return Row(key, {**cells, **key.cells(), **integers}, origin)


def _integer(fmt: TableFormat, cells: Cells, column: str) -> str:
    word = cells[column].lower()
    if word in ("", "false", "true"):
        return str(int(word == "true"))
    if not fmt.is_read(cells, column):
        return cells[column]
    return str(whole_number(cells, column, minimum=-1))


def _recorded_us(row: Row) -> float:
    try:
        us = float(row.cells["us"])
    except (KeyError, ValueError):
        return math.inf
    return us if us > 0 else math.inf
