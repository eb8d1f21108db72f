"""status.json: what a service is doing, and what it needs in order to go on after a restart."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, NonNegativeInt

from tuner.ops.registry import stored_shape
from tuner.service.releases import current_release, is_held, locked
from tuner.support.files import write_text
from tuner.support.schema import read_json

FILE_NAME = "status.json"
FORMAT_VERSION = 1


def _of_a_shape(cells: dict[str, str]) -> dict[str, str]:
    stored_shape(cells)
    return cells


_ShapeCells = Annotated[dict[str, str], AfterValidator(_of_a_shape)]


@dataclass(frozen=True)
class Failure:
    shape: _ShapeCells
    cause: str


@dataclass(frozen=True, kw_only=True)
class ServiceStatus:
    state: str
    pid: int
    updated: str
    device: str
    release: str | None = None
    held: bool = False  # by a rollback
    pending: list[_ShapeCells]
    failed: list[Failure]
    positions: dict[str, tuple[NonNegativeInt, str]]


def read_status(directory: Path) -> ServiceStatus | None:
    path = directory / FILE_NAME
    return (
        read_json(path, ServiceStatus, FORMAT_VERSION, "move it away to read the logs again") if path.exists() else None
    )


def write_status(directory: Path, status: ServiceStatus | None = None) -> None:
    """Writes this status, or the stored one again, with the release and the hold as they are now."""
    with locked(directory):
        if status := status or read_status(directory):
            status = replace(status, release=current_release(directory), held=is_held(directory))
            write_text(directory / FILE_NAME, json.dumps({"format": FORMAT_VERSION, **asdict(status)}, indent=1) + "\n")
