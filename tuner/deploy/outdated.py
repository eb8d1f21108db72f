"""Finds a deploy/ that no longer follows from the directory's tables and the aiter at hand."""

from collections.abc import Iterator
from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.deploy.contents import DIRECTORY, deployed_name, merged_table
from tuner.deploy.files import ENV_FILE, orphans
from tuner.errors import InputError
from tuner.ops.finding import Finding
from tuner.ops.operation import Operation
from tuner.store.directory import Tuned
from tuner.tables.diff import diff_tables
from tuner.tables.table import read_table

_REMEDY = "run aiter-tuner deploy"


def deployment_findings(directory: Path, tuned: Tuned, tree: AiterTree | None) -> Iterator[Finding]:
    """None for a directory that was never deployed, such as a fresh checkout."""
    if not ((directory / DIRECTORY).is_dir() and (directory / ENV_FILE).exists()):
        return
    for path in orphans(directory, tuned):
        yield Finding(f"{path}:1", "the table that it was made from is gone", _REMEDY)
    for op in tuned.tables:
        path = directory / deployed_name(op)
        try:
            yield from (Finding(f"{path}:1", cause, _REMEDY) for cause in _differences(path, tuned, op, tree))
        except InputError as error:
            yield Finding.of_error(path, error, _REMEDY)


def _differences(path: Path, tuned: Tuned, op: Operation, tree: AiterTree | None) -> Iterator[str]:
    changes = diff_tables(read_table(path, op.table), merged_table(tuned, op, tree).table)
    ours = tuned.table(op).by_key.keys()
    if edited := [change for change in changes if change.key in ours]:
        yield f"{len(edited)} rows differ from what {op.table.file_name} calls for, such as {edited[0].key}"
    if tree and (stock := [change for change in changes if change.key not in ours]):
        hidden, foreign = sum(bool(change.after) for change in stock), sum(not change.after for change in stock)
        yield (
            f"it was made for another aiter or an older table: it hides {hidden} of this aiter's own rows, "
            f"and has {foreign} that neither holds"
        )
