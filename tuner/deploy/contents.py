"""What the variables have to hold for aiter to follow a directory's tables."""

from pathlib import Path
from typing import NamedTuple

from tuner.aiter.tree import AiterTree
from tuner.errors import InputError
from tuner.ops.operation import Operation
from tuner.store import dispatch
from tuner.store.directory import Tuned
from tuner.tables.merge import Merged
from tuner.tables.shipped import merge_over_shipped
from tuner.tables.table import Table

DIRECTORY = "deploy"


class DeployedFile(NamedTuple):
    name: str  # within the directory
    text: str
    table: Table | None = None  # its rows, if aiter reads it


def deployed_name(op: Operation) -> str:
    return f"{DIRECTORY}/{op.table.file_name}"


def merged_table(tuned: Tuned, op: Operation, tree: AiterTree | None) -> Merged:
    """Our rows, then aiter's own but those that a run found wrong."""
    return merge_over_shipped([tuned.table(op)], tree, tuned.manifest.masked_keys())


def deployed_files(tuned: Tuned, tree: AiterTree | None) -> dict[str, DeployedFile]:
    """For each variable, the file that it should point to."""
    files = {}
    for op in tuned.tables:
        merged = merged_table(tuned, op, tree).table
        files[op.table.variable] = DeployedFile(deployed_name(op), merged.render(), merged)
    if tuned.routes:
        files[dispatch.VARIABLE] = DeployedFile(dispatch.FILE_NAME, dispatch.render_dispatch(tuned.routes))
    return files


def require_usable_path(directory: Path) -> None:
    if ":" in str(directory.resolve()):
        raise InputError(f"{directory.resolve()}: aiter takes a colon for the end of a path; choose another directory")
