"""Checks a table, and mends what can be mended without measuring."""

from itertools import count
from pathlib import Path
from shutil import copyfile

from tuner.aiter.tree import AiterTree
from tuner.checks.collisions import collision_findings
from tuner.checks.spelling import spelling_findings
from tuner.csv_files import CsvFile, read_csv, render_csv
from tuner.files import write_text
from tuner.ops.finding import Finding
from tuner.ops.identity import known_columns, require_identity
from tuner.ops.operation import Operation
from tuner.tables.table import Row, Table, parse_row
from tuner.tables.writing import write_table


def check_table(path: Path, tree: AiterTree | None, named: Operation | None = None) -> tuple[list[Finding], int]:
    """The findings in order of line, and how many rows there are."""
    if path.is_file() and not path.stat().st_size:
        return [Finding(f"{path}:1", "aiter raises on an empty file", "write the header, or delete the file")], 0
    file = read_csv(path, known_columns())
    op, header = require_identity(file, named), f"{path}:{file.header_line}"
    fmt = op.table
    needed = dict.fromkeys(("cu_num", *fmt.shape_type.COLUMNS, *fmt.choice_columns, *fmt.launch_columns))
    if missing := [column for column in needed if column not in file.columns]:
        is_list = not set(fmt.choice_columns) & set(file.columns)
        remedy = "this is a list of shapes: tune it" if is_list else "add it"
        return [Finding(header, f"missing column {', '.join(missing)}", remedy)], len(file.records)

    rows, findings = _parse(file, op)
    table = Table(fmt, tuple(rows.values()))
    findings += spelling_findings(file, op, rows)
    findings += collision_findings(op, table, tree)
    findings += op.check(table, tree)
    findings += op.check_columns(file.columns, header)
    return sorted(findings, key=lambda finding: int(finding.origin.rpartition(":")[2])), len(file.records)


def _parse(file: CsvFile, op: Operation) -> tuple[dict[int, Row], list[Finding]]:
    rows, findings = {}, []
    for record in file.records:
        origin = f"{file.path}:{record.line}"
        try:
            rows[record.line] = parse_row(op.table, record, origin)
        except ValueError as error:
            findings.append(Finding(origin, str(error), "mend the row, or delete it"))
    return rows, findings


def fix_table(path: Path, tree: AiterTree | None, named: Operation | None = None) -> Path | None:
    """Returns where the old file is kept; None, with nothing changed, if a row has cells that no column names."""
    file = read_csv(path, known_columns())
    op = require_identity(file, named)
    if any(record.fault for record in file.records):
        return None
    rows, unreadable = _parse(file, op)
    fastest = Table(op.table, tuple(rows.values())).fastest()
    mended = {line: op.mended(row, tree) for line, row in rows.items() if fastest.by_key[row.key] is row}
    kept = (record for record in file.records if record.line in mended or record.line not in rows)
    text = render_csv(file.columns, (mended.get(record.line, record.cells) for record in kept))
    names = (path.with_name(f"{path.name}.bak{number or ''}") for number in count())
    backup = copyfile(path, next(name for name in names if not name.exists()))
    if unreadable:  # they stay for the user to mend, and until then aiter cannot read the table either
        write_text(path, text)
    else:
        write_table(path, Table(op.table, tuple(Row(rows[line].key, cells) for line, cells in mended.items())), text)
    return backup
