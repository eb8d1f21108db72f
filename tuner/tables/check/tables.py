"""Checks a table's rows: each by its operation's rules, and all for getting in each other's way."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tuner.aiter.capabilities import CONFIGS, MODEL_CONFIGS
from tuner.aiter.tree import AiterTree
from tuner.core.table import Key, Row, Table
from tuner.ops.faults import fault_findings
from tuner.ops.finding import MERGE, Finding
from tuner.ops.identity import known_columns
from tuner.ops.operation import Operation
from tuner.support.csv_files import Sheet
from tuner.tables.check.names import name_findings
from tuner.tables.check.scan import collector_paused, identify_sheet, scan
from tuner.tables.directory import directory_of


class Checked(NamedTuple):
    findings: list[Finding]  # in order of line
    rows: int
    table: Table | None = None  # of the rows that could be read


def check_table(path: Path, tree: AiterTree | None, named: Operation | None = None) -> Checked:
    """Checks a file that aiter is to read as it stands."""
    if path.is_file() and not path.stat().st_size:
        empty = Finding(f"{path}:1", "aiter raises on an empty file", "write the header, or delete the file")
        return Checked([empty], 0)
    with collector_paused():
        return _check_sheet(Sheet(path, known_columns()), tree, named)


def _check_sheet(sheet: Sheet, tree: AiterTree | None, named: Operation | None) -> Checked:
    op, header = identify_sheet(sheet, named), f"{sheet.path}:{sheet.header_line}"
    fmt = op.table
    needed = dict.fromkeys(("cu_num", *fmt.shape_type.COLUMNS, *fmt.choice_columns, *fmt.launch_columns))
    if missing := [column for column in needed if column not in sheet.columns]:
        is_list = not set(fmt.choice_columns) & set(sheet.columns)
        remedy = "this is a list of shapes: tune it" if is_list else "add it"
        count = sum(1 for line in sheet.body if sheet.record(line))
        return Checked([Finding(header, f"missing column {', '.join(missing)}", remedy)], count)

    found = scan(sheet, op, tree)
    findings = [*found.unreadable, *found.misspelt, *collision_findings(op, found.table, tree)]
    findings += row_findings(op, found.table, tree, sheet.path)
    if fmt.insists_on_gfx and "gfx" not in sheet.columns and tree and fmt.loader_reads_gfx(tree):
        findings.append(Finding(header, "this aiter raises KeyError on a table without gfx", MERGE))
    findings += op.rules.header_findings(sheet.columns, header)
    return Checked(in_order(findings), len(found.table.rows) + len(found.unreadable), found.table)


def row_findings(op: Operation, table: Table, tree: AiterTree | None, path: Path) -> list[Finding]:
    """Returns what is wrong with the rows of the table at `path`, whichever file aiter gets them from."""
    table = _as_loaded(table, tree)
    findings = [*op.rules.findings(table, tree), *fault_findings(table, tree)]
    faulty = {finding.origin for finding in findings if finding.is_error}
    directory = directory_of(path) if directory_of(path).is_dir() else path.parent
    return findings + [found for found in name_findings(op, table, tree, directory) if found.origin not in faulty]


def _as_loaded(table: Table, tree: AiterTree | None) -> Table:
    """Returns the table without the rows that aiter drops before it reads them."""
    if not any(row.key.fallback for row in table.rows) or (tree and tree.capabilities.reads_fallback_rows):
        return table
    return Table(table.format, tuple(row for row in table.rows if not row.key.fallback))


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """Returns those of one file, by line."""
    return sorted(findings, key=lambda finding: finding.line)


def collision_findings(op: Operation, table: Table, tree: AiterTree | None) -> Iterator[Finding]:
    table, ignores_gfx = _as_loaded(table, tree), tree and not op.table.loader_reads_gfx(tree)
    if len(table.by_key) == len(table.rows) and not (ignores_gfx and len({row.key.gfx for row in table.rows}) > 1):
        return
    by_loader: dict[Key, Row] = {}
    for row in table.rows:
        if (first := table.by_key[row.key]) is not row:
            effect = None if tree and _is_merged_quietly(row, tree) else op.rules.duplicate_effect(first, row)
            cause = f"duplicate of {first.origin}, so {effect}" if effect else f"duplicate of {first.origin}"
            yield Finding(
                row.origin, cause, "keep the faster one", is_error=bool(effect), is_fixable=True, is_duplicate=True
            )
        elif ignores_gfx and (first := by_loader.setdefault(row.key._replace(gfx=""), row)) is not row:
            yield Finding(row.origin, f"this aiter ignores gfx, so the row is a duplicate of {first.origin}", MERGE)


def _is_merged_quietly(row: Row, tree: AiterTree) -> bool:
    """aiter reads its model files only through a merge, in which the oldest releases keep the faster of two rows."""
    is_model_file = Path(row.origin).resolve().parent == tree.path(f"{CONFIGS}/{MODEL_CONFIGS}").resolve()
    return is_model_file and not tree.capabilities.raises_on_duplicates
