"""Writes a table only once it has been read back as aiter will read it."""

import io
from pathlib import Path

from tuner.candidate import parse_value
from tuner.errors import InputError
from tuner.files import holds, write_text
from tuner.tables.table import Table, read_table


def write_table(path: Path, table: Table, text: str | None = None) -> None:
    """Replaces the file with `text`, by default the table in aiter's own form. Raises InputError instead."""
    text = table.render() if text is None else text
    if holds(path, text):
        return
    if misreading := _misreading(text, table):
        raise InputError(f"{path}: left as it was, since aiter would {misreading}")
    write_text(path, text)


def update_table(path: Path, table: Table) -> None:
    """Writes the table, unless the file holds these rows already. Then it stays as it is, byte for byte."""
    before = read_table(path, table.format).by_key if path.exists() and path.stat().st_size else None
    if before is None or {key: row.cells for key, row in before.items()} != {row.key: row.cells for row in table.rows}:
        write_table(path, table)


def _misreading(text: str, table: Table) -> str | None:
    """How pandas' reading of `text` differs from the table's keys and integers, in value or in type."""
    import pandas  # slow to import, and most commands write no table

    try:
        frame = pandas.read_csv(io.StringIO(text))
    except ValueError as error:
        return f"fail to read it: {error}"
    if len(frame) != len(table.rows):
        return f"read {len(frame)} rows, not {len(table.rows)}"
    fmt, keys = table.format, [row.key for row in table.rows]
    meant: dict[str, list[object]] = {"cu_num": [key.cu_num for key in keys]}
    meant |= zip(
        fmt.shape_type.COLUMNS, map(list, zip(*(key.shape.values() for key in keys), strict=True)), strict=False
    )
    if "gfx" in frame:
        meant["gfx"] = [key.gfx for key in keys]
    for column in fmt.integer_columns:
        values = [parse_value(row.cells.get(column, "0")) for row in table.rows]
        if column in frame and all(isinstance(value, int) for value in values):
            meant[column] = list(values)
    for column, expected in meant.items():
        if column not in frame:
            return f"find no column {column}"
        for row, ours, theirs in zip(table.rows, expected, frame[column].tolist(), strict=True):
            if ours != theirs or isinstance(theirs, float):
                return f"read {column} of {row.origin or row.key} as {theirs!r}, not {ours!r}"
    return None
