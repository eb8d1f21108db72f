"""dispatch.csv: each tuned shape's overall winner, beside what aiter's table gives it.

Every shape has a row, so that one whose table row won is not served by a neighbour's Triton kernel.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from tuner.core.candidate import Candidate
from tuner.core.table import Key
from tuner.ops.registry import shape_columns, stored_key
from tuner.support.csv_files import Sheet, render_csv
from tuner.support.errors import InputError

FILE_NAME = "dispatch.csv"
VARIABLE = "AITER_TUNER_DISPATCH"
_CHOICES = ("kernel", "us", "table_kernel", "table_us")


@dataclass(frozen=True)
class Route:
    kernel: str
    us: str
    table_kernel: str
    table_us: str

    @property
    def runtime_kernel(self) -> Candidate | None:
        """Returns the kernel to run instead of the table's."""
        return Candidate.parse(self.kernel) if self.kernel != self.table_kernel else None


def read_dispatch(path: Path) -> dict[Key, Route]:
    """Returns the first row under each key."""
    routes: dict[Key, Route] = {}
    for _, key, route in dispatch_rows(dispatch_sheet(path)):
        routes.setdefault(key, route)
    return routes


def dispatch_sheet(path: Path, lines: list[str] | None = None) -> Sheet:
    return Sheet(path, ("gfx", "cu_num", *shape_columns(), *_CHOICES), lines)


def dispatch_rows(sheet: Sheet) -> Iterator[tuple[int, Key, Route]]:
    """Yields each row, after its line. Raises InputError."""
    file = sheet.file()
    file.require(("cu_num", "kernel"))
    for record in file.records:
        try:
            if record.fault or not record.cells["kernel"]:
                raise ValueError(record.fault or "kernel is blank")
            yield record.line, stored_key(record.cells), Route(*(record.cells.get(column, "") for column in _CHOICES))
        except ValueError as error:
            raise InputError(f"{file.path}:{record.line}: {error}") from None


def route_cells(key: Key, route: Route) -> dict[str, str]:
    return {**key.stored_cells(), **vars(route)}


def render_dispatch(routes: Mapping[Key, Route]) -> str:
    columns = ["gfx", "cu_num", *shape_columns(key.shape for key in routes), *_CHOICES]
    return render_csv(columns, (route_cells(key, routes[key]) for key in sorted(routes, key=Key.order)))
