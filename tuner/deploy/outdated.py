"""Finds a deploy/ that no longer follows from the directory's tables and the aiter at hand."""

from collections.abc import Iterator
from pathlib import Path

from tuner.deploy.files import ENV_FILE, orphans
from tuner.deploy.overlay import NO_AITER, Overlay, make_overlay
from tuner.deploy.server import DIRECTORY, Server, deployed_name
from tuner.errors import InputError
from tuner.ops.finding import Finding
from tuner.ops.operation import Operation
from tuner.ops.registry import op_of
from tuner.store.directory import Tuned
from tuner.store.manifest import Status
from tuner.tables.diff import diff_tables
from tuner.tables.table import read_table

_REMEDY = "run aiter-tuner deploy"


def left_out_findings(tuned: Tuned, overlay: Overlay) -> Iterator[Finding]:
    """One for each row of the tables that does not reach this server. It is an error unless that is as it should be."""
    for key, (cause, status) in overlay.left_out.items():
        if cause != NO_AITER and (row := tuned.table(op_of(key.shape)).by_key.get(key)):
            is_error = status is Status.UNPROVEN
            remedy = "run tune again" if is_error else "the server keeps what it had"
            yield Finding(row.origin, f"the row is left out of deploy/: {cause}", remedy, is_error)


def deployment_findings(directory: Path, tuned: Tuned, server: Server) -> Iterator[Finding]:
    """None for a directory that was never deployed, such as a fresh checkout."""
    if not ((directory / DIRECTORY).is_dir() and (directory / ENV_FILE).exists()):
        return
    for path in orphans(directory, tuned):
        yield Finding(f"{path}:1", "the table that it was made from is gone", _REMEDY)
    overlay = make_overlay(tuned, server.with_variables_unset())
    for op in tuned.tables:
        path = directory / deployed_name(op)
        try:
            yield from (
                Finding(f"{path}:1", cause, _REMEDY) for cause in _differences(path, tuned, op, overlay, server)
            )
        except InputError as error:
            yield Finding.of_error(path, error, _REMEDY)


def _differences(path: Path, tuned: Tuned, op: Operation, overlay: Overlay, server: Server) -> Iterator[str]:
    changes = diff_tables(read_table(path, op.table), overlay.tables[op])
    changes = [change for change in changes if server.tree or not change.key.gfx.startswith("gfx")]
    ours = tuned.table(op).by_key.keys()
    if edited := [change for change in changes if change.key in ours]:
        yield f"{len(edited)} rows differ from what {op.table.file_name} calls for, such as {edited[0].key}"
    if server.tree and (stock := [change for change in changes if change.key not in ours]):
        hidden, foreign = sum(bool(change.after) for change in stock), sum(not change.after for change in stock)
        yield (
            f"it was made for another aiter or an older table: it hides {hidden} of the server's own rows, "
            f"and has {foreign} that neither holds"
        )
