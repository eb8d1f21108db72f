"""`check`."""

import os
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tuner.aiter.tree import AiterTree
from tuner.cli import common
from tuner.deploy.files import ENV_FILE, deployment_findings, left_out_findings
from tuner.deploy.overlay import make_overlay
from tuner.deploy.server import Server
from tuner.ops.finding import Finding
from tuner.ops.operation import Operation
from tuner.ops.registry import operations
from tuner.support.errors import InputError
from tuner.tables import dispatch, manifest
from tuner.tables.check.directory import record_findings
from tuner.tables.check.fixing import fix_table
from tuner.tables.check.tables import check_table, variable_findings
from tuner.tables.directory import Tuned

_MOST_ALIKE = 20  # lines shown for one kind of warning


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
    ops = [named] if named else operations()
    variables = [each.table.variable for each in ops]
    listed = [Path(name) for variable in variables for name in os.environ.get(variable, "").split(":") if name]
    if not tables and not listed:
        raise InputError(f"name a table, or set {' or '.join(variables)}")
    given = list(dict.fromkeys(tables or filter(Path.is_file, listed)))
    directories = [path for path in given if path.is_dir()]
    paths = dict.fromkeys(path for each in given for path in (_tables_in(each, ops) if each.is_dir() else [each]))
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
            findings += found
            rows += count
    for directory in directories:
        findings = _with_its_other_files(findings, directory, tree)
    findings += variable_findings(os.environ, tree)

    passed_over = [path for directory in directories for path in _tuned_files(directory) if path not in paths]
    if passed_over:
        cause = f"not tables of {named.name}" if named else "of kinds that aiter-tuner does not handle"
        common.tell([f"{len(passed_over)} tables are {cause}: {', '.join(path.name for path in passed_over)}"])
    if not tree:
        common.tell(["no aiter is installed, so kernel names are checked only by their form; see --aiter"])
    common.tell(refusals, "error")
    _show(findings, rows, as_json)
    raise typer.Exit(2 if refusals else int(any(finding.is_error for finding in findings)))


def _tuned_files(directory: Path) -> list[Path]:
    """Says where aiter looks for tables in its own configs/."""
    found = (*sorted(directory.glob("*tuned*.csv")), *sorted(directory.glob("model_configs/*tuned*.csv")))
    return [path for path in found if "untuned" not in path.name]


def _tables_in(directory: Path, ops: Collection[Operation]) -> list[Path]:
    files = _tuned_files(directory)
    found = [path for op in ops for path in files if op.table.stem in path.name]
    if not found and not (directory / dispatch.FILE_NAME).exists():
        raise InputError(f"{directory}: no tuned tables in this directory")
    return found


def _check_one(path: Path, tree: AiterTree | None, named: Operation | None, fix: bool) -> tuple[list[Finding], int]:
    found, count = check_table(path, tree, named)
    fixable = sum(finding.is_fixable for finding in found)
    if fix and fixable and (backup := fix_table(path, tree, named)):
        common.tell([f"{path}: {fixable} findings; the old file is {backup}"], "fixed")
        return check_table(path, tree, named)
    return found, count


def _with_its_other_files(findings: list[Finding], directory: Path, tree: AiterTree | None) -> list[Finding]:
    """Returns the findings in the tables, less those that the directory's modules settle, and those in its records."""
    findings = [*findings, *(finding for finding in record_findings(directory, tree) if finding.is_judged)]
    if (directory / ENV_FILE).exists() or (directory / manifest.FILE_NAME).exists():
        with suppress(InputError):  # a file that cannot be read has been named already
            tuned = Tuned.read(directory)
            server = Server.found(directory, tree, tuned.manifest.run)
            overlay = make_overlay(tuned, server)
            findings = [f for f in findings if not (overlay.builds.settles(f) and Path(f.origin).parent == directory)]
            findings += left_out_findings(tuned, overlay)
            findings += deployment_findings(directory, tuned, server)
    return findings


def _show(findings: list[Finding], rows: int, as_json: bool) -> None:
    judged = [finding for finding in findings if finding.is_judged]
    faulty = {finding.origin for finding in judged if finding.is_error}
    reasons = {f.origin: f.cause for f in reversed(findings) if not f.is_judged and f.origin not in faulty}
    if as_json:
        described = [finding.described() for finding in judged]
        why = dict(Counter(reasons.values()))
        common.show(True, {"rows": rows, "unjudged": len(reasons), "unjudged_why": why, "findings": described}, "")
        return
    warnings, hidden = Counter[str](), 0
    for finding in judged:
        if not finding.is_error:
            warnings[finding.remedy] += 1
        if finding.is_error or warnings[finding.remedy] <= _MOST_ALIKE:
            print(finding)
        else:
            hidden += 1
    for cause, count in Counter(reasons.values()).most_common():
        print(f"cannot judge {count} rows: {cause}")
    closing = f"{rows} rows: {len(judged) - warnings.total()} errors, {warnings.total()} warnings"
    if hidden:
        closing += f" ({hidden} like those above are only in --json)"
    print(f"{closing}, {len(reasons)} not judged" if reasons else closing)
