"""Writes a directory's results. It is apart from the reading, so that a serving process needs no pandas."""

from pathlib import Path

from tuner.files import write_text
from tuner.store import dispatch, manifest
from tuner.store.directory import Tuned
from tuner.tables.writing import update_table


def write_tuned(directory: Path, tuned: Tuned) -> None:
    """Writes the files that are fit to commit. The manifest comes last, so that it never vouches for an absent row."""
    for op, table in tuned.tables.items():
        update_table(directory / op.table.file_name, table)
    if tuned.routes or (directory / dispatch.FILE_NAME).exists():
        write_text(directory / dispatch.FILE_NAME, dispatch.render_dispatch(tuned.routes))
    write_text(directory / manifest.FILE_NAME, tuned.manifest.render())
