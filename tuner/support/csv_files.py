"""CSV files as people save them, read into clean cells; and clean cells written back."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import chain, product
from pathlib import Path

from tuner.support.errors import InputError
from tuner.support.files import not_text, read_lines

MAX_ROWS = 2_000_000
_HEADER_WITHIN = 50
_SEPARATORS = ",;\t|"
_PLAIN = re.compile(r"[-+]?[0-9]{1,18}(\.0+)?")
GROUPED = re.compile(r"[1-9][0-9]{0,2}([,.' \xa0\u202f])[0-9]{3}(\1[0-9]{3}){0,4}")
_SCIENTIFIC = re.compile(r"[-+]?[0-9](\.[0-9]{1,20})?e\+?(0?[0-9]|1[0-7])", re.IGNORECASE)
DECIMAL_COMMA = re.compile(r"-?\d+,\d+(e[-+]?\d+)?%?", re.IGNORECASE)
_SPREADSHEET_ERROR = re.compile(r"#N/A|#[A-Z/0]+[!?]")  # such as #DIV/0!
_LINE_END = re.compile(r"\r\n?")
_BOM = "\ufeff"
_FORMULA = re.compile(r"[=@].|[-+](?![\d.]+([eE][-+]?\d+)?%?$|inf$).", re.DOTALL)

Cells = Mapping[str, str]


@dataclass(slots=True)
class Record:
    line: int
    cells: dict[str, str]
    fault: str = ""  # set where the line has cells that no column names


@dataclass(frozen=True)
class CsvFile:
    path: Path
    header_line: int
    separator: str
    columns: tuple[str, ...]
    records: list[Record]

    def require(self, columns: Iterable[str]) -> None:
        if missing := [column for column in columns if column not in self.columns]:
            raise InputError(
                f"{self.path}:{self.header_line}: missing column {', '.join(missing)} "
                f"(the header has {', '.join(self.columns)}); add it, or mend its title"
            )

    def titled(self, known: Collection[str]) -> "CsvFile":
        """Returns it with the columns spelt as one table has them. "Err Ratio" is errRatio in most, but not in all."""
        names = _titled(self.columns, column_finder(known))
        if names == list(self.columns):
            return self
        records = [replace(r, cells=dict(zip(names, r.cells.values(), strict=True))) for r in self.records]
        return replace(self, columns=tuple(names), records=records)


class Sheet:
    """This is a CSV whose header names some of the `known` columns, in any order and letter case, line by line.

    Joined, the mark and the lines are the file again. A row that a quoted cell spreads over several lines stands whole
    in the first of them, and leaves the others empty.
    """

    def __init__(self, path: Path, known: Collection[str], lines: list[str] | None = None) -> None:
        self.path = path
        self.lines = read_lines(path, MAX_ROWS + _HEADER_WITHIN + 1) if lines is None else list(lines)
        if len(self.lines) > MAX_ROWS + _HEADER_WITHIN:
            raise InputError(f"{path}: more than the limit of {MAX_ROWS:,} rows; split the file")
        self.mark = _BOM if self.lines and self.lines[0].startswith(_BOM) else ""
        if self.mark:
            self.lines[0] = self.lines[0].removeprefix(_BOM)
        column_of = column_finder(known)
        self.header_line, self.separator = _find_header(path, self.lines, column_of)
        self._join_quoted_lines()
        titles = self.values(self.header_line)
        self._first_title = titles[0].lower()
        self.header = _titled(titles, column_of)  # blank where a column has no name
        self.columns = tuple(filter(None, self.header))
        if repeated := sorted({name for name in self.columns if self.columns.count(name) > 1}):
            raise InputError(
                f"{path}:{self.header_line}: column {', '.join(repeated)} appears twice; delete or rename one"
            )

    @property
    def body(self) -> range:
        """Returns the numbers of the lines below the header."""
        return range(self.header_line + 1, len(self.lines) + 1)

    def values(self, line: int) -> list[str]:
        """Returns a line's cells, without quotes or padding."""
        text = self.lines[line - 1]
        if '"' not in text:
            return list(map(str.strip, text.split(self.separator)))
        text = _LINE_END.sub("\n", text)
        return list(map(str.strip, next(csv.reader([text], delimiter=self.separator, skipinitialspace=True))))

    def record(self, line: int) -> Record | None:
        """Returns none for an empty row, a comment, or the header again where files were concatenated."""
        values, header, fault = self.values(line), self.header, ""
        if first := values[0]:
            if first.lower() == self._first_title or is_comment(first):
                return None
        elif not any(values):
            return None
        if self.separator != ",":
            values = [v.replace(",", ".") if "," in v and DECIMAL_COMMA.fullmatch(v) else v for v in values]
        if len(values) != len(header):
            fault = f"{len(values)} cells under {len(header)} columns" if any(values[len(header) :]) else ""
            values = (values + [""] * len(header))[: len(header)]
        cells = dict(zip(header, values))  # noqa: B905 (the lengths are equal, and the keyword is slow)
        cells.pop("", None)
        return Record(line, cells, fault)

    def file(self, lines: Iterable[int] | None = None) -> CsvFile:
        """Returns the records on these lines, or all."""
        records = list(filter(None, map(self.record, self.body if lines is None else lines)))
        return CsvFile(self.path, self.header_line, self.separator, self.columns, records)

    def _join_quoted_lines(self) -> None:
        lines = self.lines
        for index in range(self.header_line - 1, len(lines)):
            if '"' not in lines[index] or is_comment(lines[index].partition(self.separator)[0].strip()):
                continue
            rest = chain((lines[later] for later in range(index, len(lines))), ["\n"])
            reader = csv.reader(rest, delimiter=self.separator, skipinitialspace=True)
            try:
                next(reader)
            except csv.Error as error:
                raise InputError(f"{self.path}:{index + 1}: {error}; is a quote not closed?") from None
            end = index + reader.line_num
            if end > len(lines):
                raise InputError(f"{self.path}:{index + 1}: a quote is never closed; close it or delete it")
            lines[index:end] = ["".join(lines[index:end]), *[""] * (reader.line_num - 1)]


def read_csv(path: Path, known: Collection[str]) -> CsvFile:
    return Sheet(path, known).file()


def is_comment(first_cell: str) -> bool:
    """A table that was copied from an issue may still have its Markdown fence."""
    return first_cell.startswith(("#", "```")) and not _SPREADSHEET_ERROR.fullmatch(first_cell)


def column_finder(known: Collection[str]) -> Callable[[str], str | None]:
    """Gives the known column that a title spells, if any: "Model Dim" is model_dim."""
    exact, loose = {name.lower(): name for name in known}, {_letters(name): name for name in sorted(known)}
    return lambda title: exact.get(title.strip('" \r\n').lower()) or loose.get(_letters(title))


def _letters(title: str) -> str:
    return re.sub(r'[\s"_-]', "", title.lower())


def _titled(titles: Sequence[str], column_of: Callable[[str], str | None]) -> list[str]:
    """Returns the known name of each title. A table that aiter has merged can have both errRatio and err_ratio."""
    names = (column_of(title) or title for title in titles)
    return [
        title if name in titles and name.lower() != title.lower() else name
        for title, name in zip(titles, names, strict=True)
    ]


def _find_header(path: Path, lines: Sequence[str], column_of: Callable[[str], str | None]) -> tuple[int, str]:
    """Returns the line and separator that yield the most known column names. A comment loses a tie."""

    def merit(place: tuple[int, str]) -> tuple[int, bool]:
        line = lines[place[0] - 1]
        return sum(column_of(title) is not None for title in line.split(place[1])), not is_comment(line.strip())

    best = max(product(range(1, min(len(lines), _HEADER_WITHIN) + 1), _SEPARATORS), key=merit, default=None)
    if not best or not merit(best)[0]:
        is_empty = not any(map(str.strip, lines))
        if any("\0" in line for line in lines[:_HEADER_WITHIN]):
            raise not_text(path)
        cause = "the file is empty" if is_empty else "no header row with aiter's column names; add one, such as M,N,K"
        raise InputError(f"{path}:1: {cause}")
    return best


def whole_number(cells: Cells, column: str, minimum: int = 1) -> int:
    """Returns the cell as an integer, or ValueError. Spreadsheets and pandas also write 4.0, 3.2E+01 and 7,168."""
    text = cells[column]
    if text.isdecimal() and text.isascii() and len(text) < 19 and (value := int(text)) >= minimum:
        return value
    kind = "a positive whole number" if minimum == 1 else "a whole number"
    fault = f"{column} must be {kind}, not {text[:40]!r}"
    if grouped := GROUPED.fullmatch(text):
        if _PLAIN.fullmatch(text):
            raise ValueError(f"{fault}, which may be {text[:-4]} or {text[:-4]}000; write it in plain digits")
        return int(text.replace(grouped[1], ""))
    if not (_PLAIN.fullmatch(text) or _SCIENTIFIC.fullmatch(text)) or (exact := Decimal(text)) % 1 or exact < minimum:
        raise ValueError(fault)
    if int(exact.as_tuple().exponent) > 0:
        raise ValueError(f"{fault}, which may be rounded; format the column as plain numbers, and save it again")
    return int(exact)


def number(cells: Cells, column: str) -> float:
    """Returns the cell as a float, or ValueError. "1.6%" is 0.016."""
    text = cells[column]
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise ValueError(f"{column} must be a number, not {text[:40]!r}") from None


def render_csv(columns: Sequence[str], rows: Iterable[Cells]) -> str:
    return render_rows([map(as_text, columns), *([as_text(row.get(column, "")) for column in columns] for row in rows)])


def render_rows(rows: Iterable[Iterable[str]]) -> str:
    """Renders the cells as they are, for those that come from a CSV."""
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows(rows)
    return out.getvalue()


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell
