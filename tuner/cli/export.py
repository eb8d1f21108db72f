"""`export`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tuner.aiter.tree import AiterTree
from tuner.cli import common
from tuner.deploy.own_files import refuse_overwriting
from tuner.errors import InputError
from tuner.files import write_text
from tuner.report.text import counted
from tuner.store.directory import Tuned
from tuner.tuning.upstream import export_upstream


def export(
    table: Annotated[Path, Argument(metavar="TABLE|DIR", help="A tuned_fmoe.csv, or the --out of a tuning run.")],
    out: Annotated[Path | None, Option("--out", "-o", metavar="FILE", help="The module to write.")] = None,
    upstream: Annotated[Path | None, Option(metavar="AITER", help="The aiter source tree to write into.")] = None,
    name: Annotated[str | None, Option(metavar="MODEL", help="With --upstream: the start of new files' names.")] = None,
    op: common.Op = None,
) -> None:
    """Write MoE rows as a module whose apply() needs only aiter, or the rows that beat aiter's into its source."""
    if out and not (upstream or name):
        _export_module(table, out, op)
    elif upstream and name and not out:
        _export_upstream(table, upstream, name, op)
    else:
        raise InputError("give either --out FILE, or --upstream AITER, which needs --name MODEL")


def _export_module(table: Path, out: Path, op: str | None) -> None:
    tables = common.read_tables(table, common.named(op))
    if not tables:
        raise InputError(f"{table}: no tuned tables in this directory")
    exported = max(tables, key=lambda each: bool(each.aiter.module_name))
    inputs = [table, *(table / each.table.file_name for each in tables)]
    if not exported.aiter.module_name:
        raise InputError(f"aiter reads {exported.name} rows only from a table, so there is no module to export")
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
