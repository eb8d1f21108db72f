"""`check`, `diff`, `merge` and `export`."""

import os
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tuner.aiter.tree import AiterTree
from tuner.checks.collisions import variable_findings
from tuner.checks.tables import check_table, fix_table
from tuner.cli import common
from tuner.errors import InputError
from tuner.files import write_text
from tuner.ops.finding import Finding
from tuner.ops.identity import open_table, require_fit_to_hold
from tuner.ops.operation import Operation
from tuner.ops.registry import OPERATIONS, operations
from tuner.report.changes import changes_json, changes_markdown, changes_text
from tuner.tables.diff import Change, diff_tables
from tuner.tables.shipped import merge_over_shipped, shipped_paths
from tuner.tables.table import Table
from tuner.tables.writing import write_table

_MOST_ALIKE = 20  # lines shown for one kind of finding

Out = Annotated[Path, Option("--out", "-o", metavar="FILE")]


def check(
    tables: Annotated[
        list[Path] | None, Argument(help="Tables, or directories of them. Default: those of AITER_CONFIG_*.")
    ] = None,
    fix: Annotated[bool, Option("--fix", help="Mend what needs no measuring, and keep the old file as .bak.")] = False,
    op: common.Op = None,
    aiter: common.Aiter = None,
    as_json: common.Json = False,
) -> None:
    """Find every reason why aiter would crash on, ignore or misuse a row. An error exits 1."""
    tree, named = AiterTree.at(aiter), common.named(op)
    variables = [each.table.variable for each in ([named] if named else operations())]
    listed = [Path(name) for variable in variables for name in os.environ.get(variable, "").split(":") if name]
    if not tables and not listed:
        raise InputError(f"name a table, or set {' or '.join(variables)}")
    paths = dict.fromkeys(path for given in tables or filter(Path.is_file, listed) for path in _tables_in(given, named))
    findings: list[Finding] = []
    rows, refusals = 0, []
    for path in paths:
        try:
            found, count = _check_one(path, tree, named, fix)
        except InputError as error:
            if len(paths) == 1:
                raise
            refusals.append(error)
        else:
            findings, rows = findings + found, rows + count
    findings += variable_findings(os.environ, tree)
    if not tree:
        common.tell(["no aiter is installed, so kernel names are checked only by their form; see --aiter"])
    common.tell(refusals, "error")
    unjudged = len({finding.origin for finding in findings if not finding.is_judged})
    findings = [finding for finding in findings if finding.is_judged]
    data = {"rows": rows, "unjudged": unjudged, "findings": [finding.described() for finding in findings]}
    common.show(as_json, data, _findings_text(findings, rows))
    raise typer.Exit(2 if refusals else int(any(finding.is_error for finding in findings)))


def _check_one(path: Path, tree: AiterTree | None, named: Operation | None, fix: bool) -> tuple[list[Finding], int]:
    found, count = check_table(path, tree, named)
    fixable = sum(finding.is_fixable for finding in found)
    if fix and fixable and (backup := fix_table(path, tree, named)):
        common.tell([f"{path}: {fixable} findings; the old file is {backup}"], "fixed")
        return check_table(path, tree, named)
    return found, count


def _findings_text(findings: list[Finding], rows: int) -> str:
    lines, warnings = [], Counter[str]()
    for finding in findings:
        if not finding.is_error:
            warnings[finding.remedy] += 1
        if finding.is_error or warnings[finding.remedy] <= _MOST_ALIKE:
            lines.append(str(finding))
    closing = f"{rows} rows: {len(findings) - warnings.total()} errors, {warnings.total()} warnings"
    if hidden := len(findings) - len(lines):
        closing += f" ({hidden} like those above are only in --json)"
    return "\n".join([*lines, closing])


def _tables_in(path: Path, named: Operation | None) -> list[Path]:
    if not path.is_dir():
        return [path]
    stems = [each.table.stem for each in ([named] if named else operations())]
    found = [table for stem in stems for table in sorted(path.glob(f"*{stem}*.csv")) if "untuned" not in table.name]
    if not found:
        raise InputError(f"{path}: no tuned tables in this directory")
    return found


def diff(
    before: Annotated[Path, Argument(metavar="A", help="A table, or a directory that holds them.")],
    after: Annotated[Path, Argument(metavar="B")],
    markdown: Annotated[bool, Option("--markdown", help="For a pull request.")] = False,
    op: common.Op = None,
    as_json: common.Json = False,
) -> None:
    """Show the rows that were added, removed and changed from A to B."""
    old, new = (common.read_tables(path, common.named(op)) for path in (before, after))
    if before.is_file() and after.is_file() and old.keys() != new.keys():
        first, second = (each.name for each in (*old, *new))
        raise InputError(f"{before} is a table of {first}, and {after} one of {second}")
    changes: list[Change] = []
    for each in operations():
        changes += diff_tables(old.get(each, Table(each.table)), new.get(each, Table(each.table)))
    common.show(as_json, changes_json(changes), (changes_markdown if markdown else changes_text)(changes))


def merge(
    tables: Annotated[list[Path], Argument(metavar="TABLE...", help="Earlier ones win.")],
    out: Out,
    op: common.Op = None,
    aiter: common.Aiter = None,
    as_json: common.Json = False,
) -> None:
    """Write one table without collisions: these tables' rows, then aiter's own."""
    tree, named = AiterTree.at(aiter), common.named(op)
    first = open_table(tables[0], named)
    merging = OPERATIONS[first.format.op]
    common.refuse_overwriting(out, [*tables, *(shipped_paths(first.format, tree) if tree else ())])
    require_fit_to_hold(out, merging, is_named=bool(named))
    merged = merge_over_shipped([first, *(open_table(path, named, merging) for path in tables[1:])], tree)
    write_table(out, merged.table)
    if not tree:
        common.tell(["no aiter is installed, so its own rows are not in this file; see --aiter"])
    lines = [
        *(f"overlap: {overlap}" for overlap in merged.overlaps),
        *(
            f"left out: {row.origin}: this aiter ignores gfx, and would take it for another GPU's"
            for row in merged.foreign
        ),
        f"{len(merged.table.rows)} rows in {out}, for {first.format.variable}",
    ]
    data = {
        "rows": len(merged.table.rows),
        "overlaps": [
            {"key": o.kept.key.cells(), "kept": o.kept.origin, "dropped": o.dropped.origin} for o in merged.overlaps
        ],
        "left_out": [row.origin for row in merged.foreign],
    }
    common.show(as_json, data, "\n".join(lines))


def export(table: Annotated[Path, Argument(help="A tuned_fmoe.csv.")], out: Out, op: common.Op = None) -> None:
    """Write MoE rows as a module whose apply() needs only aiter."""
    tables = common.read_tables(table, common.named(op))
    if not tables:
        raise InputError(f"{table}: no tuned tables in this directory")
    exported = max(tables, key=lambda each: bool(each.module_name))
    common.refuse_overwriting(out, [table])
    write_text(out, exported.render_module(tables[exported]))
    print(f"{sum(not key.fallback for key in tables[exported].by_key)} rows in {out}; call its apply()")
