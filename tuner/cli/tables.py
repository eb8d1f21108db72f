"""The commands that compare and convert tables: `diff`, `merge` and `export`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tuner.aiter.tree import AiterTree
from tuner.cli import common
from tuner.core.merge import merge_over_shipped, shipped_paths
from tuner.core.table import Table
from tuner.deploy.own_files import refuse_overwriting
from tuner.deploy.upstream import engine_at, export_to_engine, export_upstream
from tuner.ops.identity import open_table, require_fit_to_hold
from tuner.ops.registry import OPERATIONS, operations
from tuner.report.changes import changes_json, changes_markdown, changes_text
from tuner.report.text import counted
from tuner.support.errors import InputError
from tuner.support.files import write_text
from tuner.tables.check.tables import in_order, row_findings
from tuner.tables.diff import Change, diff_tables
from tuner.tables.directory import Tuned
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
        raise InputError(f"{before} is a table of {first}, and {after} one of {second}; name two of one kind")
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


def export(
    table: Annotated[Path, Argument(metavar="TABLE|DIR", help="A tuned_fmoe.csv, or the --out of a tuning run.")],
    out: Annotated[Path | None, Option("--out", "-o", metavar="FILE", help="The module to write.")] = None,
    upstream: Annotated[
        Path | None, Option(metavar="TREE", help="The source tree of aiter, vLLM or SGLang to write into.")
    ] = None,
    name: Annotated[str | None, Option(metavar="MODEL", help="With --upstream: the start of new files' names.")] = None,
    op: common.Op = None,
) -> None:
    """Write MoE rows as a module whose apply() needs only aiter, or the gains into aiter's or an engine's source."""
    if out and not (upstream or name):
        _export_module(table, out, op)
    elif upstream and not out and (files := engine_at(upstream)):
        written, left_out = export_to_engine(table, files, upstream)
        common.tell((f"{key.shape}: {cause}" for key, cause in left_out.items()), "left out")
        print(
            "\n".join(f"Wrote {path}" for path in written) or f"No row beats {files.label}'s, so nothing was written."
        )
    elif upstream and name and not out:
        _export_upstream(table, upstream, name, op)
    else:
        raise InputError("give either --out FILE, or --upstream TREE, which for aiter needs --name MODEL")


def _export_module(table: Path, out: Path, op: str | None) -> None:
    tables = common.read_tables(table, common.named(op))
    if not tables:
        raise InputError(f"{table}: no tuned tables in this directory; name the --out of a run")
    exported = max(tables, key=lambda each: bool(each.aiter.module_name))
    inputs = [table, *(table / each.table.file_name for each in tables)]
    if not exported.aiter.module_name:
        raise InputError(
            f"aiter reads {exported.name} rows only from a table, so there is no module to export; use env.sh"
        )
    refuse_overwriting(out, inputs, may_be=[exported.aiter.module_name])
    write_text(out, exported.aiter.render_module(tables[exported]))
    print(f"{sum(not key.fallback for key in tables[exported].by_key)} rows in {out}; call its apply()")


def _export_upstream(directory: Path, upstream: Path, name: str, op: str | None) -> None:
    tree, tuned = AiterTree.at(upstream), Tuned.require(directory)
    assert tree
    exported = export_upstream(replace(tuned, tables=common.read_tables(directory, common.named(op))), tree, name)
    common.tell((f"{row.key.shape}: {reason}" for row, reason in exported.left_out), "left out")
    lines = [f"{counted(len(rows), 'row')} in {path}" for path, rows in exported.written.items()]
    print("\n".join(lines) or "No row beats this aiter's, so nothing was written.")
