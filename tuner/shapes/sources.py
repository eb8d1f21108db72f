"""Turns what the user names on the command line into shapes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tuner.shapes import SHAPE_COLUMNS, GemmShape, MoeShape, Shape
from tuner.sheets import read_sheet


@dataclass(frozen=True)
class Request:
    shape: Shape
    origin: str  # file:line


@dataclass(frozen=True)
class Refusal:
    """A shape that was asked for and cannot be tuned."""

    origin: str
    cause: str

    def __str__(self) -> str:
        return f"{self.origin}: {self.cause}"


@dataclass
class Reading:
    requests: list[Request] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)


def read_sources(sources: Iterable[str]) -> Reading:
    reading = Reading()
    for source in sources:
        _read_csv(Path(source), reading)
    return reading


def _read_csv(path: Path, reading: Reading) -> None:
    sheet = read_sheet(path, SHAPE_COLUMNS)
    is_moe = any(column in sheet.columns for column in MoeShape.SIZES)
    sheet.require(MoeShape.SIZES if is_moe else GemmShape.COLUMNS)
    for record in sheet.records:
        origin = f"{path}:{record.line}"
        try:
            if record.fault:
                raise ValueError(record.fault)
            reading.requests.append(
                Request((MoeShape if is_moe else GemmShape).from_cells(record.cells), origin)
            )
        except ValueError as error:
            reading.refusals.append(Refusal(origin, str(error)))
