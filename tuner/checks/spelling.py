"""What we read without complaint and pandas, which reads for aiter, does not."""

import csv
import io
import re
from collections.abc import Iterator
from functools import partial

from tuner.csv_files import CsvFile, column_finder
from tuner.files import read_text
from tuner.ops.finding import Finding
from tuner.ops.operation import Operation
from tuner.tables.table import Row

_INTEGER = re.compile(r"\s*[-+]?\d+\s*")

_fixable = partial(Finding, is_fixable=True)


def spelling_findings(file: CsvFile, op: Operation, rows: dict[int, Row]) -> Iterator[Finding]:
    """The findings in a file's text. `rows` are the parsed ones, by line."""
    lines = io.StringIO(read_text(file.path))
    for number in range(1, file.header_line):
        if lines.readline().strip():
            yield _fixable(f"{file.path}:{number}", "aiter takes this line for the header", "delete it")
    reader, origin = csv.reader(lines, delimiter=file.separator), f"{file.path}:{file.header_line}"
    header = next(reader)
    if file.separator != ",":
        yield _fixable(origin, f"cells are separated by {file.separator!r}, and aiter reads only commas", "use commas")
    column_of = column_finder(op.table.known_columns)
    columns = [column_of(title) or title for title in header]
    for found, wanted in zip(header, columns, strict=True):
        if found != wanted:
            yield _fixable(origin, f"aiter does not know the column {found!r}", f"write {wanted}")

    records = {record.line for record in file.records}
    for values in reader:
        line = file.header_line - 1 + reader.line_num
        origin = f"{file.path}:{line}"
        if line not in records and (len(values) > 1 or "".join(values).strip()):
            cause = "aiter reads this line as a row, which turns whole columns into floats or text"
            yield _fixable(origin, cause, "delete it")
        elif line in rows:
            if len(values) > len(header):
                yield _fixable(origin, "a trailing separator shifts the columns, and no row is found", "delete it")
            cells = dict.fromkeys(columns, "") | dict(zip(columns, values, strict=False))
            yield from _cell_findings(cells, op, rows[line])


def _cell_findings(cells: dict[str, str], op: Operation, row: Row) -> Iterator[Finding]:
    fmt = op.table
    for column in ("gfx", *fmt.text_columns, *fmt.kernel_columns):
        if column in cells and cells[column] != row.cells[column]:
            is_inferred = column == "gfx" and cells[column] in ("", "0")
            cause = (
                "older aiter releases miss a row without gfx"
                if is_inferred
                else f"aiter takes {column} as {cells[column]!r}"
            )
            yield _fixable(row.origin, cause, f"write {row.cells[column]}", not is_inferred)
    for column in fmt.integer_columns:
        if column not in cells or _INTEGER.fullmatch(text := cells[column]):
            continue
        remedy = f"write {row.cells[column]}"
        if column in fmt.launch_columns:
            cause = f"{column} is {text!r}, which makes the whole column floats, and aiter then fails on other rows too"
            yield _fixable(row.origin, cause, remedy)
        elif column == fmt.id_column:
            yield _fixable(row.origin, f"{column} is {text!r}, not a whole number", remedy, is_error=False)
        elif not text.strip() and (effect := op.blank_effect(row, column)):
            yield _fixable(row.origin, effect, remedy)
