"""`check`, `diff`, `merge` and `export`."""

import os
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tuner.aiter.tree import AiterTree, merge_over_shipped
from tuner.checks.collisions import variable_findings
from tuner.checks.finding import Finding
from tuner.checks.tables import check_table, fix_table
from tuner.cli import common
from tuner.deploy.overrides import render_overrides
from tuner.errors import InputError
from tuner.files import write_text
from tuner.report.changes import changes_json, changes_markdown, changes_text
from tuner.tables.diff import diff_tables
from tuner.tables.formats import FORMATS, MOE
from tuner.tables.table import Table, read_table

_MOST_ALIKE = 20  # lines shown for one kind of finding

Out = Annotated[Path, Option("--out", "-o", metavar="FILE")]


def check(
    tables: Annotated[
        list[Path] | None, Argument(help="Tables, or directories of them. Default: those of AITER_CONFIG_*.")
    ] = None,
    fix: Annotated[bool, Option("--fix", help="Mend what needs no measuring, and keep the old file as .bak.")] = False,
    aiter: common.Aiter = None,
    as_json: common.Json = False,
) -> None:
    """Find every reason why aiter would crash on, ignore or misuse a row. An error exits 1."""
    tree = AiterTree.at(aiter)
    listed = [Path(name) for fmt in FORMATS for name in os.environ.get(fmt.variable, "").split(":") if name]
    if not tables and not listed:
        raise InputError("name a table, or set AITER_CONFIG_GEMM_A4W4 or AITER_CONFIG_FMOE")
    paths = [path for named in tables or filter(Path.is_file, listed) for path in _tables_in(named)]
    findings: list[Finding] = []
    rows = 0
    for path in dict.fromkeys(paths):
        found, count = check_table(path, tree)
        if fix and (fixable := sum(finding.is_fixable for finding in found)) and (backup := fix_table(path, tree)):
            common.tell([f"{path}: {fixable} findings; the old file is {backup}"], "fixed")
            found, count = check_table(path, tree)
        findings, rows = findings + found, rows + count
    findings += variable_findings(os.environ, tree)
    if not tree:
        common.tell(["no aiter is installed, so kernel names are checked only by their form; see --aiter"])

    errors, seen, lines = sum(finding.is_error for finding in findings), Counter[object](), []
    for finding in findings:
        seen[finding.remedy, finding.is_error] += 1
        lines += [str(finding)] * (finding.is_error or seen[finding.remedy, False] <= _MOST_ALIKE)
    hidden = f" ({len(findings) - len(lines)} like those above are only in --json)" * (len(findings) > len(lines))
    lines.append(f"{rows} rows: {errors} errors, {len(findings) - errors} warnings{hidden}")
    common.show(as_json, {"rows": rows, "findings": [finding.described() for finding in findings]}, "\n".join(lines))
    raise typer.Exit(int(errors > 0))


def _tables_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = [
        table for fmt in FORMATS for table in sorted(path.glob(f"*{fmt.stem}*.csv")) if "untuned" not in table.name
    ]
    if not found:
        raise InputError(f"{path}: no tuned tables in this directory")
    return found


def diff(
    before: Annotated[Path, Argument(metavar="A", help="A table, or a directory that holds them.")],
    after: Annotated[Path, Argument(metavar="B")],
    markdown: Annotated[bool, Option("--markdown", help="For a pull request.")] = False,
    as_json: common.Json = False,
) -> None:
    """Show the rows that were added, removed and changed from A to B."""
    old, new = common.read_tables(before), common.read_tables(after)
    if before.is_file() and after.is_file() and old.keys() != new.keys():
        raise InputError(f"of {before} and {after}, one is a GEMM table and one a MoE table")
    changes = [c for fmt in FORMATS for c in diff_tables(old.get(fmt, Table(fmt)), new.get(fmt, Table(fmt)))]
    common.show(as_json, changes_json(changes), (changes_markdown if markdown else changes_text)(changes))


def merge(
    tables: Annotated[list[Path], Argument(metavar="TABLE...", help="Earlier ones win.")],
    out: Out,
    aiter: common.Aiter = None,
    as_json: common.Json = False,
) -> None:
    """Write one table without collisions: these tables' rows, then aiter's own."""
    tree, first = AiterTree.at(aiter), read_table(tables[0])
    common.refuse_overwriting(out, [*tables, *(tree.table_paths(first.format) if tree else ())])
    merged = merge_over_shipped([first, *(read_table(path, first.format) for path in tables[1:])], tree)
    write_text(out, merged.table.render())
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


def export(table: Annotated[Path, Argument(help="A tuned_fmoe.csv.")], out: Out) -> None:
    """Write MoE rows as a module whose apply() needs only aiter."""
    rows = read_table(table / MOE.file_name if table.is_dir() else table, MOE)
    common.refuse_overwriting(out, [table])
    write_text(out, render_overrides(rows))
    print(f"{sum(not key.fallback for key in rows.by_key)} rows in {out}; call its apply()")
