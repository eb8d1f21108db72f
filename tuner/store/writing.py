"""Writes a directory's results. It is apart from the reading, so that a serving process needs no pandas."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tuner.csv_files import Cells, as_text
from tuner.files import edit_text, has_content, write_text
from tuner.store import dispatch, manifest
from tuner.store.directory import Tuned
from tuner.store.dispatch import Route, dispatch_rows, dispatch_sheet, read_dispatch, render_dispatch, route_cells
from tuner.tables.editing import Editor, apply_changes, changed
from tuner.tables.table import Key
from tuner.tables.writing import update_table


def write_tuned(directory: Path, tuned: Tuned, before: Tuned | None = None) -> Tuned:
    """Writes the files that are fit to commit. The manifest comes last, so that it never vouches for an absent row.

    Only what has changed since the directory was read as `before` is written. The result has others' changes too.
    """
    tables = {
        op: update_table(directory / op.table.file_name, table, before.table(op) if before else None)
        for op, table in tuned.tables.items()
    }
    routes = _update_dispatch(directory / dispatch.FILE_NAME, tuned.routes, before.routes if before else None)
    write_text(directory / manifest.FILE_NAME, tuned.manifest.render())
    return replace(tuned, tables=tables, routes=routes)


def _update_dispatch(path: Path, routes: dict[Key, Route], before: dict[Key, Route] | None) -> dict[Key, Route]:
    if not has_content(path):
        if routes:
            write_text(path, render_dispatch(routes))
        return routes
    old = _as_cells(read_dispatch(path) if before is None else before)
    new = _as_cells(routes)

    def edited(lines: list[str]) -> str:
        editor = Editor(dispatch_sheet(path, lines))
        found = [(line, key, _cells(key, route)) for line, key, route in dispatch_rows(editor.sheet)]
        for column in dict.fromkeys(column for cells in changed(old, new).values() for column in cells or ()):
            if column not in editor.header:
                editor.add_column(column)  # the other rows end before it, and read as blank there
        apply_changes(editor, found, old, new)
        return editor.text()

    edit_text(path, edited)
    return read_dispatch(path)


def _as_cells(routes: Mapping[Key, Route]) -> dict[Key, Cells]:
    return {key: _cells(key, routes[key]) for key in sorted(routes, key=Key.order)}


def _cells(key: Key, route: Route) -> Cells:
    return {column: as_text(cell) for column, cell in route_cells(key, route).items()}
