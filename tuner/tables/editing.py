"""Changes some lines of a CSV in the file's own spelling, and keeps every other byte."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from tuner.core.table import Key
from tuner.support.csv_files import DECIMAL_COMMA, Cells, Sheet

_DECIMAL_POINT = re.compile(r"-?\d+\.\d+(e[-+]?\d+)?%?", re.IGNORECASE)
_AS_WORD = {"0": "False", "1": "True"}
_AS_DIGIT = {word: digit for digit, word in _AS_WORD.items()}

log = logging.getLogger(__name__)


class Editor:
    """This is a copy of a sheet's lines. They keep their numbers, whatever is deleted."""

    def __init__(self, sheet: Sheet) -> None:
        self.sheet, self.header, self._lines = sheet, list(sheet.header), list(sheet.lines)
        self._separator = sheet.separator
        self._below: dict[int, list[str]] = {}  # the new lines under each old one
        self._newline = _ending(sheet.lines[sheet.header_line - 1]) or "\n"

    def text(self) -> str:
        parts = [
            part for line, text in enumerate(self._lines, 1) for part in (text, *self._below.get(line, ())) if part
        ]
        ended = [part if _ending(part) else part + self._newline for part in parts[:-1]]
        return "".join([self.sheet.mark, *ended, parts[-1]])

    def set_cells(self, line: int, cells: Cells) -> None:
        """Writes those that have a column. The line's other cells keep their quotes and their padding."""
        fields = self._fields(line)
        for index, column in enumerate(self.header):
            if column in cells:
                fields += [""] * (index + 1 - len(fields))
                fields[index] = self._field(column, cells[column])
        self._set(line, fields)

    def insert(self, below: int, cells: Cells) -> None:
        fields = (self._field(column, cells.get(column, "")) for column in self.header)
        self._below.setdefault(below, []).append(self._separator.join(fields) + self._newline)

    def delete(self, line: int) -> None:
        self._lines[line - 1] = ""

    def add_column(self, column: str) -> None:
        self.header.append(column)
        self._set(self.sheet.header_line, [*self._fields(self.sheet.header_line), column])

    def rename_columns(self, columns: Iterable[str]) -> None:
        """Gives these columns the titles by which we know them."""
        self.set_cells(self.sheet.header_line, {column: column for column in columns})

    def trim(self, line: int) -> None:
        """Drops the separators after the last column."""
        self._set(line, self._fields(line)[: len(self.header)])

    def use_commas(self, lines: Iterable[int]) -> None:
        """Makes the comma the separator, on these lines and from now on."""
        split = {line: self._fields(line) for line in lines}
        self._separator = ","
        for line, fields in split.items():
            pairs = zip(fields, self.sheet.values(line), strict=True)
            self._set(line, [field if "," not in field else self._without_commas(value) for field, value in pairs])

    def _without_commas(self, value: str) -> str:
        return value.replace(",", ".") if DECIMAL_COMMA.fullmatch(value) else self._quoted(value)

    def _fields(self, line: int) -> list[str]:
        """Returns the text between a line's separators."""
        separator = re.escape(self._separator)
        field = f'((?: *"(?:[^"]|"")*")?[^{separator}]*){separator}'
        return re.findall(field, self._lines[line - 1].rstrip("\r\n") + self._separator)

    def _set(self, line: int, fields: Sequence[str]) -> None:
        self._lines[line - 1] = self._separator.join(fields) + _ending(self._lines[line - 1])

    def _field(self, column: str, cell: str) -> str:
        return self._quoted(self._spelled(column, cell))

    def _quoted(self, cell: str) -> str:
        needs_quotes = any(character in cell for character in (self._separator, '"', "\n", "\r"))
        return '"' + cell.replace('"', '""') + '"' if needs_quotes else cell

    def _spelled(self, column: str, cell: str) -> str:
        if _DECIMAL_POINT.fullmatch(cell):
            return cell.replace(".", ",") if self._separator != "," and self._has_decimal_commas else cell
        return self._truth_spellings.get(column, {}).get(cell, cell)

    @cached_property
    def _has_decimal_commas(self) -> bool:
        return any(DECIMAL_COMMA.fullmatch(value) for line in self.sheet.body for value in self.sheet.values(line))

    @cached_property
    def _truth_spellings(self) -> dict[str, dict[str, str]]:
        """Finds how the columns of truth values are spelt.

        One that mixed True with 1 would be text to pandas, and match nothing.
        """
        open_columns = {column: set[str]() for column in self.sheet.columns}
        for record in filter(None, map(self.sheet.record, self.sheet.body)):
            for column, seen in list(open_columns.items()):
                seen.add(record.cells[column].capitalize())
                if not (seen <= _AS_WORD.keys() or seen <= _AS_DIGIT.keys()):
                    del open_columns[column]
        return {
            column: _AS_DIGIT if seen <= _AS_WORD.keys() else _AS_WORD for column, seen in open_columns.items() if seen
        }


def _ending(text: str) -> str:
    return text[len(text.rstrip("\r\n")) :]


def changed(before: Mapping[Key, Cells], after: Mapping[Key, Cells]) -> dict[Key, Cells | None]:
    """Returns what `after` has under each key where the two differ."""
    return {key: after.get(key) for key in {**after, **before} if before.get(key) != after.get(key)}


def apply_changes(
    editor: Editor, found: Iterable[tuple[int, Key, Cells]], before: Mapping[Key, Cells], after: Mapping[Key, Cells]
) -> None:
    """Replaces, deletes and inserts the rows in which `after` differs. `found` is each row now, with its line.

    Where that is no longer the row that we read `before`, someone else has written it, and it stays.
    """
    places: dict[Key, list[tuple[int, Cells]]] = {}
    for line, key, cells in found:
        places.setdefault(key, []).append((line, cells))
    changes = changed(before, after)

    above, waiting = editor.sheet.header_line, list[Cells]()
    for key, cells in after.items():
        if key in places:
            for new in waiting:
                editor.insert(above, new)
            above, waiting = places[key][0][0], []
        elif key in changes:
            waiting.append(cells)
    for new in waiting:
        editor.insert(len(editor.sheet.lines), new)

    for key, ours in changes.items():
        if any(cells not in (before.get(key), ours) for _, cells in places.get(key, ())):
            log.warning("%s: someone else wrote the row of %s during the run, so it stays", editor.sheet.path, key)
            continue
        for index, (line, cells) in enumerate(places.get(key, ())):
            if ours and index == 0:
                editor.set_cells(line, {column: cell for column, cell in ours.items() if cell != cells.get(column)})
            else:
                editor.delete(line)
