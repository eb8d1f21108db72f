"""What we read without complaint and pandas, which reads for aiter, does not."""

import csv
import io
import re
from collections.abc import Iterator
from functools import partial

from tuner.checks.finding import Finding
from tuner.csv_files import CsvFile, column_finder
from tuner.files import read_text
from tuner.tables.formats import Format
from tuner.tables.table import KNOWN_COLUMNS, Row

_INTEGER = re.compile(r"\s*[-+]?\d+\s*")
_TEXT = ("gfx", "act_type", "dtype", "q_dtype_a", "q_dtype_w", "q_type", "kernelName", "kernelName1", "kernelName2")
_PASSED_TO_KERNELS = ("splitK", "block_m", "ksplit")

_fixable = partial(Finding, is_fixable=True)


def spelling_findings(file: CsvFile, fmt: Format, rows: dict[int, Row]) -> Iterator[Finding]:
    """`rows` are the parsed ones, by line."""
    lines = io.StringIO(read_text(file.path))
    for number in range(1, file.header_line):
        if lines.readline().strip():
            yield _fixable(f"{file.path}:{number}", "aiter takes this line for the header", "delete it")
    reader, origin = csv.reader(lines, delimiter=file.separator), f"{file.path}:{file.header_line}"
    header = next(reader)
    if file.separator != ",":
        yield _fixable(origin, f"cells are separated by {file.separator!r}, and aiter reads only commas", "use commas")
    column_of = column_finder(KNOWN_COLUMNS)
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
            yield from _cell_findings(cells, fmt, rows[line])


def _cell_findings(cells: dict[str, str], fmt: Format, row: Row) -> Iterator[Finding]:
    for column in _TEXT:
        if column in cells and cells[column] != row.cells[column]:
            is_inferred = column == "gfx" and cells[column] in ("", "0")
            cause = (
                "older aiter releases miss a row without gfx"
                if is_inferred
                else f"aiter takes {column} as {cells[column]!r}"
            )
            yield _fixable(row.origin, cause, f"write {row.cells[column]}", not is_inferred)
    is_one_stage = row.cells.get("run_1stage", "0") != "0"
    for column in fmt.integer_columns:
        if column not in cells or _INTEGER.fullmatch(text := cells[column]):
            continue
        remedy, is_blank = f"write {row.cells[column]}", not text.strip()
        if column in _PASSED_TO_KERNELS:
            cause = f"{column} is {text!r}, which makes the whole column floats, and aiter then fails on other rows too"
            yield _fixable(row.origin, cause, remedy)
        elif column == "run_1stage" and is_blank:
            yield _fixable(row.origin, "aiter takes a blank run_1stage for true, and runs its one-stage kernel", remedy)
        elif column == "kernelId" or (is_blank and is_one_stage):
            yield _fixable(row.origin, f"{column} is {text!r}, not a whole number", remedy, column != "kernelId")
