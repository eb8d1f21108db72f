"""Writes tables and a directory's results. A table is first read back as aiter will read it."""

import io
import logging
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tuner.core.candidate import parse_value
from tuner.core.table import GFX_BY_CU_NUM, Key, Row, Table, TableFormat, parse_table, read_table
from tuner.support.csv_files import Cells, Sheet, as_text
from tuner.support.errors import InputError
from tuner.support.files import edit_text, has_content, holds, write_text
from tuner.tables import dispatch, manifest
from tuner.tables.directory import Tuned
from tuner.tables.dispatch import Route, dispatch_rows, dispatch_sheet, read_dispatch, render_dispatch, route_cells
from tuner.tables.editing import Editor, apply_changes, changed

log = logging.getLogger(__name__)


def write_table(path: Path, table: Table, text: str | None = None) -> None:
    """Replaces the file with `text`, by default the table in aiter's own form. Raises InputError instead."""
    text = table.render() if text is None else text
    if holds(path, text):
        return
    if misreading := _misreading(text, table):
        raise InputError(f"{path}: left as it was, since aiter would {misreading}")
    write_text(path, text)


def update_table(path: Path, table: Table, before: Table | None = None) -> Table:
    """Makes the changes that lead from `before` to `table`, and no others. Returns what the file then holds.

    Without `before`, they lead from what the file holds now.
    """
    if has_content(path):
        edit_text(path, lambda lines: _updated(Sheet(path, table.format.known_columns, lines), table, before))
    else:
        write_table(path, table)
    return read_table(path, table.format)


def _updated(sheet: Sheet, table: Table, before: Table | None) -> str:
    fmt, editor, file = table.format, Editor(sheet), sheet.file()
    now = parse_table(file, fmt)
    lines = [record.line for record in file.records]
    blank = dict.fromkeys(fmt.columns, "") | dict.fromkeys(fmt.integer_columns, "0")
    blank |= {column: "" for row in table.rows if not row.origin for column in row.cells if column not in blank}

    def ours(row: Row) -> Cells:
        """Returns the cells that a tuner writes. The others are the user's."""
        cells = row.escaped_cells()
        return {column: cells.get(column, default) for column, default in blank.items()}

    old = {key: ours(row) for key, row in (before or now).by_key.items()}
    new = {row.key: ours(row) for row in table.rows if table.by_key[row.key] is row}
    if not (changes := changed(old, new)):
        return editor.text()
    for column in blank:
        if column not in editor.header and any(cells and _needs(fmt, k, cells, column) for k, cells in changes.items()):
            log.warning("%s: a new row needs the column %s, so every row gains it", sheet.path, column)
            editor.add_column(column)
            for line, row in zip(lines, now.rows, strict=True):
                editor.set_cells(line, {column: ours(row)[column]})
    apply_changes(editor, ((line, row.key, ours(row)) for line, row in zip(lines, now.rows, strict=True)), old, new)

    edited = parse_text(sheet.path, editor.text(), fmt)
    if lost := ({key for key, cells in changes.items() if cells} | now.by_key.keys() - changes) - edited.by_key.keys():
        raise InputError(f"{sheet.path}: left as it was, since it would have no row for {min(lost, key=Key.order)}")
    if misreading := require_no_worse(sheet, now, editor.text(), edited):
        log.warning(
            "%s keeps its spelling, in which aiter would %s; load it through env.sh, or run check",
            *(sheet.path, misreading),
        )
    return editor.text()


def _needs(fmt: TableFormat, key: Key, cells: Cells, column: str) -> bool:
    """Tells whether the row would mean something else without this column. Its measurements can be left out."""
    if column == "gfx":
        return GFX_BY_CU_NUM.get(key.cu_num) != key.gfx
    is_choice = column in (*fmt.choice_columns, *fmt.integer_columns, *fmt.kernel_columns) or column not in fmt.columns
    return is_choice and column != fmt.id_column and cells[column] not in ("", "0")


def parse_text(path: Path, text: str, fmt: TableFormat) -> Table:
    return parse_table(Sheet(path, fmt.known_columns, list(io.StringIO(text, newline=""))).file(), fmt)


def require_no_worse(sheet: Sheet, before: Table, text: str, after: Table) -> str | None:
    """Says how aiter would misread the edited `text` of a sheet.

    Raises InputError if it reads the sheet itself well.
    """
    misreading = _misreading(text, after, is_users=True)
    if misreading and not _misreading("".join(sheet.lines), before, is_users=True):
        raise InputError(f"{sheet.path}: left as it was, since aiter would {misreading}")
    return misreading


def _misreading(text: str, table: Table, is_users: bool = False) -> str | None:
    """Says how pandas' reading of `text` differs from the table's keys and integers, in value or in type.

    In a user's table, what aiter copes with passes: 4.0 in a key, and anything as the kernel's number.
    """
    import pandas  # slow to import, and most commands write no table

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about columns of mixed types, which the comparison finds
            frame = pandas.read_csv(io.BytesIO(text.encode()))
    except ValueError as error:
        return f"fail to read it: {str(error).strip()}"
    if len(frame) != len(table.rows):
        return f"read {len(frame)} rows, not {len(table.rows)}"
    fmt = table.format
    for column, expected in _meant(table, frame.columns):
        if column not in frame:
            return f"find no column {column}"
        if is_users and column == fmt.id_column:
            continue
        takes_floats = is_users and column not in fmt.launch_columns
        for row, ours, theirs in zip(table.rows, expected, frame[column].tolist(), strict=True):
            if ours != theirs or (isinstance(theirs, float) and not takes_floats):
                return f"read {column} of {row.origin or row.key} as {theirs!r}, not {ours!r}"
    return None


def _meant(table: Table, columns: Collection[str]) -> Iterable[tuple[str, Sequence[object]]]:
    """Yields the values that aiter has to find, by column."""
    fmt, keys = table.format, [row.key for row in table.rows]
    yield "cu_num", [key.cu_num for key in keys]
    for column, values in zip(
        fmt.shape_type.COLUMNS, zip(*(k.shape.values() for k in keys), strict=True), strict=False
    ):
        yield column, [{"False": False, "True": True}.get(value, value) for value in values]
    if "gfx" in columns:
        yield "gfx", [key.gfx for key in keys]
    for column in filter(columns.__contains__, fmt.integer_columns):
        integers = [parse_value(row.cells.get(column, "0")) for row in table.rows]
        if all(isinstance(value, int) for value in integers):
            yield column, integers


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
