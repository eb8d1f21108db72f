"""Any row as a candidate. It is launched through aiter's public op, so we need not understand its kernel's name."""

import re

from tuner.core.candidate import Candidate, parse_value
from tuner.core.table import Key, Row

FAMILY = "aiter_row"  # a row that serves the shape now. It is timed whatever aiter makes of it.
BORROWED = "borrowed_row"  # another shape's. It fails unless aiter obeys it.
FAMILIES = (FAMILY, BORROWED)
_MEASUREMENT = re.compile(r"us\d?|tflops|bw|err.*|_tag")
_PLAIN = re.compile(r"[\w.+-]*")  # other cells are people's notes


def candidate_of(row: Row, family: str = FAMILY) -> Candidate:
    key = row.key.cells()
    cells = {column: cell for column, cell in row.cells.items() if column not in key}
    choice = {c: cell for c, cell in cells.items() if _PLAIN.fullmatch(c + cell) and not _MEASUREMENT.fullmatch(c)}
    return Candidate.of(family, {column: parse_value(cell) for column, cell in choice.items()})


def row_of(candidate: Candidate, key: Key) -> Row:
    return Row(key, {**key.cells(), **{column: str(value) for column, value in candidate.params}})


def is_row(name: str, row: Row) -> bool:
    """Tells whether the candidate of this name is what the row chooses. A table fills its other columns with zeros."""
    given, held = ({k: v for k, v in c.params if v not in ("", 0)} for c in (Candidate.parse(name), candidate_of(row)))
    return name.partition("/")[0] in FAMILIES and given == held
