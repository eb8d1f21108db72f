"""Mends what can be mended without measuring, on the lines that need it."""

import os
from itertools import count
from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.ops.finding import line_of
from tuner.ops.identity import known_columns
from tuner.ops.operation import Operation
from tuner.support.csv_files import Sheet, is_comment
from tuner.support.files import edit_text, write_text
from tuner.tables.check.scan import identify_sheet, scan
from tuner.tables.editing import Editor
from tuner.tables.writing import parse_text, require_no_worse


def fix_table(path: Path, tree: AiterTree | None, named: Operation | None = None) -> Path | None:
    """Returns where the old file is kept, or None if nothing had to change."""
    names = (path.with_name(f"{path.name}.bak{number or ''}") for number in count())
    backup = next(name for name in names if not os.path.lexists(name))

    def fixed(lines: list[str]) -> str:
        old, new = "".join(lines), _fixed(Sheet(path, known_columns(), lines), tree, named)
        if new != old:
            write_text(backup, old, like=path)
        return new

    edit_text(path, fixed)
    return backup if backup.exists() else None


def _fixed(sheet: Sheet, tree: AiterTree | None, named: Operation | None) -> str:
    op, editor = identify_sheet(sheet, named), Editor(sheet)
    found = scan(sheet, op, tree)
    rows = {line_of(row.origin): row for row in found.table.rows}
    misspelt = {finding.line for finding in found.misspelt if finding.is_fixable}
    if sheet.separator != ",":
        editor.use_commas([sheet.header_line, *(line for line in sheet.body if not is_comment(sheet.values(line)[0]))])
    if sheet.header_line in misspelt:
        editor.rename_columns(op.table.known_columns)
    for line in misspelt - rows.keys() - {sheet.header_line}:
        editor.delete(line)

    fastest = found.table.fastest().by_key
    for line, row in rows.items():
        if fastest[row.key] is not row:
            editor.delete(line)
            continue
        mended = op.rules.mended(row, tree)
        if line in misspelt:
            editor.trim(line)
            editor.set_cells(line, {column: mended[column] for column in op.table.known_columns if column in mended})
        elif mended is not row.cells:
            editor.set_cells(line, {column: cell for column, cell in mended.items() if cell != row.cells.get(column)})

    text = editor.text()
    if not found.unreadable:  # they stay for the user to mend, and until then aiter cannot read the table either
        require_no_worse(sheet, found.table, text, parse_text(sheet.path, text, op.table))
    return text
