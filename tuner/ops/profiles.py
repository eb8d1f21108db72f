"""The rows of a --profile_file of aiter's tuners."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tuner.core.outcomes import Failed, Fault, Measured, Outcome
from tuner.core.shape import Shape
from tuner.core.table import Key, parse_key
from tuner.support.csv_files import Cells, CsvFile, number, whole_number
from tuner.support.errors import InputError

COLUMNS = ("stage", "err", "kernelName")  # beyond those of the tables


class ProfileRow(NamedTuple):
    """This is a row of a profile."""

    key: Key
    name: str
    integers: dict[str, int]
    stage: str
    us: float  # aiter writes -1 or inf for a kernel that did not run
    error: float


def profile_rows(
    file: CsvFile, shape_type: type[Shape], integers: tuple[str, ...], error_column: str, optional: tuple[str, ...] = ()
) -> Iterator[ProfileRow]:
    for record in file.records:
        cells: Cells = record.cells
        try:
            if record.fault:
                raise ValueError(record.fault)
            yield ProfileRow(
                parse_key(cells, shape_type.from_cells(cells)),
                "" if cells["kernelName"].lower() in ("none", "null", "nan") else cells["kernelName"],
                {
                    column: whole_number(cells, column, minimum=-1)
                    for column in (*integers, *filter(cells.get, optional))
                },
                cells.get("stage", "").lower(),
                number(cells, "us") if cells["us"] else math.inf,
                number(cells, error_column) if cells.get(error_column) else 0.0,
            )
        except ValueError as error:
            raise InputError(f"{file.path}:{record.line}: {error}") from None


def outcome_of(runs: list[ProfileRow], limit: float) -> Outcome:
    """Returns the outcome of a candidate of these kernels, none of which may have a larger error than `limit`."""
    if not all(0 < run.us < math.inf and run.name for run in runs):
        return Failed(Fault.UNSUPPORTED, "it did not run in the recorded sweep")
    error = max(run.error for run in runs)
    if not all(run.error <= limit for run in runs):
        return Failed(Fault.WRONG, f"recorded error above {limit:.0%}", error)
    return Measured((round(sum(run.us for run in runs), 4),), error, error)
