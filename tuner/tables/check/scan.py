"""Rows that take little time to read and little memory to keep, for tables of a million."""

import gc
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from tuner.aiter.tree import AiterTree
from tuner.core.table import Key, Row, RowParser, Table, beyond_sizes
from tuner.ops.finding import Finding
from tuner.ops.identity import require_identity
from tuner.ops.operation import Operation
from tuner.ops.registry import operations
from tuner.support.csv_files import Cells, Sheet
from tuner.tables.check.spelling import Spelling

_SIZE = re.compile(r"[1-9][0-9]{0,17}\r?\n?")


class Repeats:
    """Most lines of a large table repeat an earlier, well spelled one, but for their sizes and their measurements."""

    def __init__(self, sheet: Sheet, op: Operation) -> None:
        fmt = op.table
        varying = {*fmt.shape_type.SIZES, *op.measured_cells(op.examples[0], 1.0, 0.0)}
        self._steady = [column for column in sheet.header if column in fmt.known_columns - varying]
        self._steady_fields = itemgetter(*map(sheet.header.index, self._steady))
        self._size_fields = itemgetter(*map(sheet.header.index, fmt.shape_type.SIZES))
        self._sheet, self._shape_type, self._prefix = sheet, fmt.shape_type, f"{sheet.path}:"
        self._patterns: dict[object, tuple[Key, tuple[Any, ...], Cells]] = {}
        places = {column: sheet.header.index(column) for column in sheet.columns}
        self._source = _Source(places, lru_cache(maxsize=8)(self._read_fields))

    def row_on(self, line: int) -> Row | None:
        """Returns the row on a line that is such a repeat."""
        if not (fields := self._plain_fields(line)) or not (pattern := self._patterns.get(self._steady_fields(fields))):
            return None
        sizes = tuple(map(_plain_size, self._size_fields(fields)))
        if 0 in sizes:
            return None
        (gfx, cu_num, _, fallback), rest, steady = pattern
        key = Key(gfx, cu_num, self._shape_type(*sizes, *rest), fallback)
        return Row(key, _LineCells(steady, self._source, line), f"{self._prefix}{line}")

    def compacted(self, line: int, row: Row, respelled: Cells, is_pattern: bool) -> Row:
        """Returns a row that was read in full, as one that keeps only its line."""
        known = respelled
        if is_pattern and (fields := self._plain_fields(line)) and all(map(_plain_size, self._size_fields(fields))):
            known = {**{column: row.cells[column] for column in self._steady}, **respelled}
            self._patterns[self._steady_fields(fields)] = (row.key, beyond_sizes(row.key.shape), known)
        return Row(row.key, _LineCells(known, self._source, line), row.origin)

    def _plain_fields(self, line: int) -> list[str] | None:
        sheet = self._sheet
        text = sheet.lines[line - 1]
        fields = text.split(sheet.separator)
        return fields if len(fields) == len(sheet.header) and '"' not in text and "#" not in text else None

    def _read_fields(self, line: int) -> list[str]:
        if self._sheet.separator == "," and (fields := self._plain_fields(line)):
            return fields
        record = self._sheet.record(line)
        assert record
        return [record.cells.get(column, "") for column in self._sheet.header]


@lru_cache(maxsize=4096)
def _plain_size(text: str) -> int:
    """Returns zero for anything but a positive number as we write it."""
    return int(text) if _SIZE.fullmatch(text) else 0


class _Source(NamedTuple):
    places: dict[str, int]  # of each column among a line's fields
    fields_on: Callable[[int], list[str]]


class _LineCells(Mapping[str, str]):
    """These are a row's cells: some that it shares with other rows, and the rest split from its line when they are
    asked for.
    """

    __slots__ = ("_known", "_line", "_source")

    def __init__(self, known: Cells, source: _Source, line: int) -> None:
        self._known, self._source, self._line = known, source, line

    def __getitem__(self, column: str) -> str:
        if column in self._known:
            return self._known[column]
        places, fields_on = self._source
        return fields_on(self._line)[places[column]].strip()

    def get(self, column: str, default: Any = None) -> Any:
        if column in self._known:
            return self._known[column]
        places, fields_on = self._source
        return fields_on(self._line)[places[column]].strip() if column in places else default

    def __iter__(self) -> Iterator[str]:
        return iter({**self._source.places, **self._known})

    def __len__(self) -> int:
        return sum(1 for _ in self)


@dataclass(frozen=True)
class Scan:
    table: Table  # the rows that could be read
    unreadable: list[Finding]
    misspelt: list[Finding]


def identify_sheet(sheet: Sheet, named: Operation | None) -> Operation:
    """Only the first row with each kernel name tells anything about the operation."""
    naming = {column for op in operations() for column in op.table.kernel_columns}
    places = [index for index, column in enumerate(sheet.header) if column in naming]
    firsts: dict[object, int] = {}
    if places:
        names, separator = itemgetter(*places), sheet.separator
        for line in sheet.body:
            fields = sheet.lines[line - 1].split(separator)
            name = names(fields) if len(fields) == len(sheet.header) else line
            if name not in firsts and sheet.record(line):
                firsts[name] = line
    return require_identity(sheet.file(firsts.values()), named)


def scan(sheet: Sheet, op: Operation, tree: AiterTree | None) -> Scan:
    parser, spelling, repeats = RowParser(op.table, sheet.columns), Spelling(sheet, op, tree), Repeats(sheet, op)
    rows, unreadable, misspelt = [], [], list(spelling.header_findings())
    for line in sheet.body:
        if row := repeats.row_on(line):
            rows.append(row)
        elif record := sheet.record(line):
            try:
                key, respelled = parser.parse(record)
            except ValueError as error:
                unreadable.append(Finding(f"{sheet.path}:{line}", str(error), "mend the row, or delete it"))
                continue
            row = Row(key, record.cells | respelled, f"{sheet.path}:{line}")
            faults = list(spelling.row_findings(line, row))
            misspelt += faults
            rows.append(repeats.compacted(line, row, respelled, is_pattern=not faults))
        else:
            misspelt += spelling.other_line_findings(line)
    misspelt += spelling.column_findings(rows)
    return Scan(Table(op.table, tuple(rows)), unreadable, misspelt)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Rows form no cycles, and Python would search millions of them for some again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
