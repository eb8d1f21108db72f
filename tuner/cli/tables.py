"""`diff` and `merge`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tuner.aiter.tree import AiterTree
from tuner.checks.tables import in_order, row_findings
from tuner.cli import common
from tuner.deploy.own_files import refuse_overwriting
from tuner.errors import InputError
from tuner.ops.identity import open_table, require_fit_to_hold
from tuner.ops.registry import OPERATIONS, operations
from tuner.report.changes import changes_json, changes_markdown, changes_text
from tuner.tables.diff import Change, diff_tables
from tuner.tables.shipped import merge_over_shipped, shipped_paths
from tuner.tables.table import Table
from tuner.tables.writing import write_table

Out = Annotated[Path, Option("--out", "-o", metavar="FILE")]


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
    """Write one table without collisions: these tables' rows, then aiter's own. A faulty row exits 1."""
    tree, named = AiterTree.at(aiter), common.named(op)
    first = open_table(tables[0], named)
    merging = OPERATIONS[first.format.op]
    refuse_overwriting(out, [*tables, *(shipped_paths(first.format, tree) if tree else ())])
    require_fit_to_hold(out, merging, is_named=bool(named))
    given = [first, *(open_table(path, named, merging) for path in tables[1:])]
    merged = merge_over_shipped(given, tree)
    write_table(out, merged.table)
    kept = {row.origin for row in merged.table.rows}
    errors = [
        finding
        for path, table in dict(zip(tables, given, strict=True)).items()
        for finding in in_order(row_findings(merging, table, tree, path))
        if finding.is_error and finding.origin in kept
    ]
    if not tree:
        common.tell(["no aiter is installed, so its own rows are not in this file; see --aiter"])
    lines = [
        *(f"overlap: {overlap}" for overlap in merged.overlaps),
        *(
            f"left out: {row.origin}: this aiter ignores gfx, and would take it for another GPU's"
            for row in merged.foreign
        ),
        *map(str, errors),
        f"{len(merged.table.rows)} rows in {out}, for {first.format.variable}"
        + (f", but do not use it yet: {len(errors)} errors" if errors else ""),
    ]
    data = {
        "rows": len(merged.table.rows),
        "overlaps": [
            {"key": o.kept.key.cells(), "kept": o.kept.origin, "dropped": o.dropped.origin} for o in merged.overlaps
        ],
        "left_out": [row.origin for row in merged.foreign],
        "findings": [finding.described() for finding in errors],
    }
    common.show(as_json, data, "\n".join(lines))
    raise typer.Exit(int(bool(errors)))
