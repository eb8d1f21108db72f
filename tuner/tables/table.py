"""A tuned table in memory: reading, aiter's lookup, and writing."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tuner.csv_files import Cells, CsvFile, Record, read_csv, render_csv, whole_number
from tuner.errors import InputError
from tuner.shapes import MoeShape, Shape, shape_from_cells
from tuner.shapes.padding import PadTokens, lookup_order, pad_tokens
from tuner.tables.formats import FORMATS, GEMM, GFX_BY_CU_NUM, MOE, Format

FALLBACK_TAG = "flydsl_fallback"
KNOWN_COLUMNS = frozenset(column for fmt in FORMATS for column in fmt.columns + fmt.integer_columns)


class Key(NamedTuple):
    gfx: str
    cu_num: int
    shape: Shape
    fallback: bool = False  # aiter keeps a second row under one key, for machines without FlyDSL

    def cells(self) -> dict[str, str]:
        return {"gfx": self.gfx, "cu_num": str(self.cu_num), **self.shape.cells()}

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
    format: Format
    rows: tuple[Row, ...] = ()

    @cached_property
    def by_key(self) -> dict[Key, Row]:
        """The first row under each key, which is the one that aiter takes."""
        return {row.key: row for row in reversed(self.rows)}

    def lookup(self, gfx: str, cu_num: int, shape: Shape, pad: PadTokens = pad_tokens) -> Row | None:
        """The row that aiter uses for a call of this shape."""
        keys = (Key(gfx, cu_num, padded) for padded in lookup_order(shape, pad))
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


def format_of(file: CsvFile) -> Format:
    return MOE if any(column in file.columns for column in MoeShape.SIZES) else GEMM


def read_table(path: Path, expected: Format | None = None) -> Table:
    file = read_csv(path, KNOWN_COLUMNS)
    fmt = format_of(file)
    if expected and fmt is not expected:
        raise InputError(f"{path}: a {fmt.op.upper()} table, where a {expected.op.upper()} table is needed")
    file.require(("cu_num", *fmt.shape_type.COLUMNS, *fmt.choice_columns))
    rows = []
    for record in file.records:
        origin = f"{path}:{record.line}"
        try:
            rows.append(parse_row(fmt, record, origin))
        except ValueError as error:
            raise InputError(f"{origin}: {error}") from None
    return Table(fmt, tuple(rows))


def parse_key(cells: Cells) -> Key:
    """Raises ValueError."""
    cu_num = whole_number(cells, "cu_num")
    gfx = cells.get("gfx", "").lower()
    if gfx in ("", "0", "nan"):  # aiter's own merge fills an absent column with zeros
        if cu_num not in GFX_BY_CU_NUM:
            raise ValueError(f"no gfx, and cu_num = {cu_num} does not tell which GPU this is; add a gfx column")
        gfx = GFX_BY_CU_NUM[cu_num]
    return Key(gfx, cu_num, shape_from_cells(cells), cells.get("_tag") == FALLBACK_TAG)


def parse_row(fmt: Format, record: Record, origin: str) -> Row:
    """Raises ValueError. Cells that aiter reads correctly keep their spelling."""
    if record.fault:
        raise ValueError(record.fault)
    cells, key = record.cells, parse_key(record.cells)
    integers = {column: _integer(cells, column) for column in fmt.integer_columns if column in cells}
    return Row(key, {**cells, **key.cells(), **integers}, origin)


def _integer(cells: Cells, column: str) -> str:
    word = cells[column].lower()
    if word in ("", "false", "true"):
        return str(int(word == "true"))
    if column == "flat" and cells.get("run_1stage") == "0":
        return cells[column]  # unread on two-stage rows, where aiter ships some with fractions
    return str(whole_number(cells, column, minimum=-1))


def _recorded_us(row: Row) -> float:
    try:
        us = float(row.cells["us"])
    except (KeyError, ValueError):
        return math.inf
    return us if us > 0 else math.inf
