"""What we read without complaint and pandas, which reads for aiter, does not."""

import csv
import re
from collections.abc import Iterator, Sequence
from functools import partial

from tuner.aiter.tree import AiterTree
from tuner.core.table import Row
from tuner.ops.finding import Finding, line_of
from tuner.ops.operation import Operation
from tuner.support.csv_files import GROUPED, Cells, Sheet, is_comment

_INTEGER = re.compile(r"\s*[-+]?\d+\s*")
_WORDS = frozenset(form for word in ("True", "False") for form in (word, word.lower(), word.upper()))
_KEEP_ELSEWHERE = "move it to a column of notes, or load the table through merge or deploy"

_fixable = partial(Finding, is_fixable=True)


class Spelling:
    """Judges the text of a sheet. A user's own words are never fixable, since the fix would be to delete them."""

    def __init__(self, sheet: Sheet, op: Operation, tree: AiterTree | None) -> None:
        self._sheet, self._op = sheet, op
        self._reads_gfx = not tree or op.table.loader_reads_gfx(tree)
        fmt = op.table
        self._texts = [c for c in ("gfx", *fmt.text_columns, *fmt.kernel_columns) if c in sheet.columns]
        self._integers = [column for column in fmt.integer_columns if column in sheet.columns]
        self._flags = [*fmt.shape_type.COLUMNS[len(fmt.shape_type.SIZES) :], *self._integers]
        self._flags = [column for column in self._flags if column not in (*fmt.launch_columns, fmt.id_column)]
        self._has_words: dict[str, set[bool]] = {column: set() for column in self._flags}  # over the rows so far

    def header_findings(self) -> Iterator[Finding]:
        sheet = self._sheet
        for line, text in enumerate(sheet.lines[: sheet.header_line - 1], start=1):
            if _has_words(text):
                yield Finding(f"{sheet.path}:{line}", "aiter takes this line for the header", _KEEP_ELSEWHERE)
            elif text.strip():
                yield _fixable(f"{sheet.path}:{line}", "aiter takes this line for the header", "delete it")
        origin = f"{sheet.path}:{sheet.header_line}"
        if sheet.separator != ",":
            cause = f"cells are separated by {sheet.separator!r}, and aiter reads only commas"
            yield _fixable(origin, cause, "use commas")
        for found, wanted in zip(self._as_pandas(sheet.header_line), sheet.header, strict=False):
            if found != wanted and wanted in self._op.table.known_columns:
                yield _fixable(origin, f"aiter does not know the column {found!r}", f"write {wanted}")

    def other_line_findings(self, line: int) -> Iterator[Finding]:
        """Judges a line below the header that is no row to us."""
        sheet, origin = self._sheet, f"{self._sheet.path}:{line}"
        values = self._as_pandas(line)
        if len(values) <= 1 and not "".join(values).strip():
            return
        cause = "aiter reads this line as a row, which turns whole columns into floats or text"
        if not is_comment(sheet.values(line)[0]):
            yield _fixable(origin, cause, "delete it")
        elif sheet.header[0] != "gfx" or not self._is_whole_row(values):
            yield Finding(origin, cause, _KEEP_ELSEWHERE)
        elif self._reads_gfx:
            yield Finding(origin, "older aiter releases ignore gfx, and so use this row", _KEEP_ELSEWHERE, False)
        else:
            yield Finding(origin, "this aiter ignores gfx, and so uses this row", _KEEP_ELSEWHERE)

    def _is_whole_row(self, values: list[str]) -> bool:
        cells, fmt = dict(zip(self._sheet.header, values, strict=False)), self._op.table
        numbers = ("cu_num", *fmt.shape_type.SIZES, *fmt.launch_columns)
        return len(values) == len(self._sheet.header) and all(_INTEGER.fullmatch(cells[column]) for column in numbers)

    def row_findings(self, line: int, row: Row) -> Iterator[Finding]:
        header, values = self._sheet.header, self._as_pandas(line)
        if len(values) > len(header):
            yield _fixable(row.origin, "a trailing separator shifts the columns, and no row is found", "delete it")
        found = dict.fromkeys(header, "") | dict(zip(header, values, strict=False))
        yield from self._text_findings(found, row)
        yield from self._integer_findings(found, row)
        for column in ("cu_num", *self._op.table.shape_type.SIZES):
            if GROUPED.fullmatch(text := found[column].strip()):
                cause = f"{column} is {text!r}, which aiter does not read as {row.cells[column]}"
                yield _fixable(row.origin, cause, f"write {row.cells[column]}")

    def _text_findings(self, found: Cells, row: Row) -> Iterator[Finding]:
        for column in dict.fromkeys([*self._texts, *self._flags]):
            text, meant = found[column], row.cells[column]
            if column in self._flags and text:
                self._has_words[column].add(text in _WORDS)
            if text == meant or text in _WORDS or (meant in _WORDS and text.strip()[:1].isdecimal()):
                continue
            if column == "gfx" and text in ("", "0"):
                yield _fixable(row.origin, "older aiter releases miss a row without gfx", f"write {meant}", False)
            elif column in self._texts or text.strip() in _WORDS or (text and not meant.lstrip("-").isdecimal()):
                yield _fixable(row.origin, f"aiter takes {column} as {text!r}", f"write {meant}")

    def _integer_findings(self, found: Cells, row: Row) -> Iterator[Finding]:
        fmt = self._op.table
        for column in self._integers:
            if _INTEGER.fullmatch(text := found[column]):
                continue
            remedy = f"write {row.cells[column]}"
            if column in fmt.launch_columns:
                effect = "which makes the whole column floats, and aiter then fails on other rows too"
                yield _fixable(row.origin, f"{column} is {text!r}, {effect}", remedy)
            elif column == fmt.id_column:
                yield _fixable(row.origin, f"{column} is {text!r}, not a whole number", remedy, is_error=False)
            elif not text.strip() and (harm := self._op.rules.blank_effect(row, column)):
                yield _fixable(row.origin, harm, remedy)

    def column_findings(self, rows: Sequence[Row]) -> Iterator[Finding]:
        """Finds what only the whole of a column shows, once every row has been seen."""
        for column in (column for column, seen in self._has_words.items() if len(seen) > 1):
            cause = f"{column} mixes True and False with digits, so aiter reads the whole column as text"
            for row in rows:
                found = dict(zip(self._sheet.header, self._as_pandas(line_of(row.origin)), strict=False))
                if found.get(column) and (found[column] in _WORDS) != (row.cells[column] in _WORDS):
                    yield _fixable(row.origin, cause, f"write {row.cells[column]}")

    def _as_pandas(self, line: int) -> list[str]:
        return next(csv.reader([self._sheet.lines[line - 1]], delimiter=self._sheet.separator), [])


def _has_words(text: str) -> bool:
    """Excel's hint at the separator, sep=;, is nobody's words."""
    return any(character.isalnum() for character in text.removeprefix("sep="))
