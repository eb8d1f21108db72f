"""CSV files as people save them, read into clean cells; and clean cells written back."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from tuner.errors import InputError
from tuner.files import read_text

MAX_ROWS = 2_000_000
_HEADER_WITHIN = 50
_SEPARATORS = ",;\t|"
# Three zeros are left out: "8.000" is eight thousand in much of the world.
_WHOLE = re.compile(r"\+?(-?[0-9]{1,18})(\.0{1,2}|\.0{4,})?")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+(e[-+]?\d+)?%?", re.IGNORECASE)
_COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)")  # but not a spreadsheet's error, such as #N/A or #DIV/0!
_FORMULA = re.compile(r"[=@].|[-+](?![\d.]+([eE][-+]?\d+)?%?$|inf$).", re.DOTALL)

Cells = Mapping[str, str]


@dataclass(frozen=True, slots=True)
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
                f"(the header has {', '.join(self.columns)})"
            )


def read_csv(path: Path, known: Collection[str]) -> CsvFile:
    """Read a CSV whose header names some of the `known` columns, in any order and letter case."""
    text = read_text(path)
    if text.count("\n") > MAX_ROWS + _HEADER_WITHIN:
        raise InputError(f"{path}: more than the limit of {MAX_ROWS:,} rows")
    column_of = column_finder(known)
    header_line, separator = _find_header(path, text, column_of)
    lines = _split(path, islice(io.StringIO(text), header_line - 1, None), header_line, separator)
    titles = next(lines)[1]
    header = [column_of(title) or title for title in titles]
    columns = tuple(filter(None, header))
    if repeated := sorted({name for name in columns if columns.count(name) > 1}):
        raise InputError(f"{path}:{header_line}: column {', '.join(repeated)} appears twice")

    records = []
    for line, values in lines:
        if not any(values) or _COMMENT.match(values[0]) or values[0].lower() == titles[0].lower() != "":
            continue  # an empty row, a comment, or the header again where files were concatenated
        if separator != ",":
            values = [v.replace(",", ".") if _DECIMAL_COMMA.fullmatch(v) else v for v in values]
        cells = dict(zip(header, values + [""] * (len(header) - len(values)), strict=False))
        cells.pop("", None)
        fault = f"{len(values)} cells under {len(header)} columns" if any(values[len(header) :]) else ""
        records.append(Record(line, cells, fault))
    return CsvFile(path, header_line, separator, columns, records)


def column_finder(known: Collection[str]) -> Callable[[str], str | None]:
    """Gives the known column that a title spells, if any: "Model Dim" is model_dim."""
    spelling = {form: name for name in known for form in (name.lower(), name.lower().replace("_", ""))}
    return lambda title: spelling.get("".join(title.replace('"', "").lower().split()))


def _find_header(path: Path, text: str, column_of: Callable[[str], str | None]) -> tuple[int, str]:
    """The line and separator that yield the most known column names."""
    best = (0, 0, "")
    for number, line in enumerate(islice(io.StringIO(text), _HEADER_WITHIN), start=1):
        for separator in _SEPARATORS:
            count = sum(column_of(title) is not None for title in line.split(separator))
            if count > best[0]:
                best = (count, number, separator)
    if not best[0]:
        cause = "no header row with aiter's column names, such as M,N,K" if text.strip() else "the file is empty"
        raise InputError(f"{path}:1: {cause}")
    return best[1:]


def _split(path: Path, lines: Iterable[str], first: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for values in reader:
            yield first + reader.line_num - 1, [value.strip() for value in values]
    except csv.Error as error:
        raise InputError(f"{path}:{first + reader.line_num - 1}: {error}") from None


def whole_number(cells: Cells, column: str, minimum: int = 1) -> int:
    """The cell as an integer, or ValueError. "4.0" is 4, as spreadsheets and pandas write it."""
    match = _WHOLE.fullmatch(cells[column])
    if not match or int(match[1]) < minimum:
        kind = "a positive whole number" if minimum == 1 else "a whole number"
        raise ValueError(f"{column} must be {kind}, not {cells[column][:40]!r}")
    return int(match[1])


def number(cells: Cells, column: str) -> float:
    """The cell as a float, or ValueError. "1.6%" is 0.016."""
    text = cells[column]
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise ValueError(f"{column} must be a number, not {text[:40]!r}") from None


def render_csv(columns: Sequence[str], rows: Iterable[Cells]) -> str:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(_as_text, columns))
    writer.writerows([_as_text(row.get(column, "")) for column in columns] for row in rows)
    return out.getvalue()


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell
