"""Checks a table."""

from collections.abc import Iterable
from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.checks.collisions import collision_findings
from tuner.checks.names import name_findings
from tuner.checks.scan import collector_paused, identify_sheet, scan
from tuner.csv_files import Sheet
from tuner.ops.finding import MERGE, Finding
from tuner.ops.identity import known_columns
from tuner.ops.operation import Operation
from tuner.store.directory import directory_of
from tuner.tables.table import Table


def check_table(path: Path, tree: AiterTree | None, named: Operation | None = None) -> tuple[list[Finding], int]:
    """For a file that aiter is to read as it stands: the findings in order of line, and how many rows there are."""
    if path.is_file() and not path.stat().st_size:
        return [Finding(f"{path}:1", "aiter raises on an empty file", "write the header, or delete the file")], 0
    with collector_paused():
        return _check_sheet(Sheet(path, known_columns()), tree, named)


def _check_sheet(sheet: Sheet, tree: AiterTree | None, named: Operation | None) -> tuple[list[Finding], int]:
    op, header = identify_sheet(sheet, named), f"{sheet.path}:{sheet.header_line}"
    fmt = op.table
    needed = dict.fromkeys(("cu_num", *fmt.shape_type.COLUMNS, *fmt.choice_columns, *fmt.launch_columns))
    if missing := [column for column in needed if column not in sheet.columns]:
        is_list = not set(fmt.choice_columns) & set(sheet.columns)
        remedy = "this is a list of shapes: tune it" if is_list else "add it"
        count = sum(1 for line in sheet.body if sheet.record(line))
        return [Finding(header, f"missing column {', '.join(missing)}", remedy)], count

    found = scan(sheet, op, tree)
    findings = [*found.unreadable, *found.misspelt, *collision_findings(op, found.table, tree)]
    findings += row_findings(op, found.table, tree, sheet.path)
    if fmt.insists_on_gfx and "gfx" not in sheet.columns and tree and fmt.loader_reads_gfx(tree):
        findings.append(Finding(header, "this aiter raises KeyError on a table without gfx", MERGE))
    findings += op.rules.header_findings(sheet.columns, header)
    return in_order(findings), len(found.table.rows) + len(found.unreadable)


def row_findings(op: Operation, table: Table, tree: AiterTree | None, path: Path) -> list[Finding]:
    """What is wrong with the rows of the table at `path`, whichever file aiter gets them from."""
    findings = list(op.rules.findings(table, tree))
    faulty = {finding.origin for finding in findings if finding.is_error}
    directory = directory_of(path) if directory_of(path).is_dir() else path.parent
    return findings + [found for found in name_findings(op, table, tree, directory) if found.origin not in faulty]


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """Those of one file, by line."""
    return sorted(findings, key=lambda finding: finding.line)
