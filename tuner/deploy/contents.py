"""What the variables have to hold for aiter to follow a directory's tables."""

from pathlib import Path
from typing import NamedTuple

from tuner.aiter.tree import AiterTree
from tuner.errors import InputError
from tuner.store import dispatch
from tuner.store.directory import Tuned
from tuner.tables.shipped import merge_over_shipped
from tuner.tables.table import Table


class DeployedFile(NamedTuple):
    name: str  # within the directory
    text: str
    table: Table | None = None  # its rows, if aiter reads it


def deployed_files(tuned: Tuned, tree: AiterTree | None) -> dict[str, DeployedFile]:
    """For each variable, the file that it should point to."""
    files = {}
    for op, table in tuned.tables.items():
        merged = merge_over_shipped([table], tree).table
        files[op.table.variable] = DeployedFile(f"deploy/{op.table.file_name}", merged.render(), merged)
    if tuned.routes:
        files[dispatch.VARIABLE] = DeployedFile(dispatch.FILE_NAME, dispatch.render_dispatch(tuned.routes))
    return files


def switches(tuned: Tuned, tree: AiterTree | None) -> dict[str, str]:
    """The variables that name no file."""
    return {name: value for op, table in tuned.tables.items() for name, value in op.switches(table, tree).items()}


def require_usable_path(directory: Path) -> None:
    if ":" in str(directory.resolve()):
        raise InputError(f"{directory.resolve()}: aiter takes a colon for the end of a path; choose another directory")
