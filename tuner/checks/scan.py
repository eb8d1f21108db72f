"""Reads a table for checking: it goes on after a bad row, and a million rows fit in memory."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import itemgetter

from tuner.aiter.tree import AiterTree
from tuner.checks.compact_rows import Repeats
from tuner.checks.spelling import Spelling
from tuner.csv_files import Sheet
from tuner.ops.finding import Finding
from tuner.ops.identity import require_identity
from tuner.ops.operation import Operation
from tuner.ops.registry import operations
from tuner.tables.table import Row, RowParser, Table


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
