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
from tuner.deploy import sglang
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
from tuner.tables.check.merging import variable_findings, with_merge_findings
from tuner.tables.check.tables import Checked, check_table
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
    variables = [each.table.variable for each in ops if each.table.is_aiters]
    listed = [Path(name) for variable in variables for name in os.environ.get(variable, "").split(":") if name]
    if not tables and not listed:
        raise InputError(f"there is nothing to check; name a table or a directory, or set {' or '.join(variables)}")
    given = list(dict.fromkeys(tables or filter(Path.is_file, listed)))
    directories = [path for path in given if path.is_dir()]
    paths = dict.fromkeys(path for each in given for path in (_tables_in(each, ops) if each.is_dir() else [each]))
    checked: dict[Path, Checked] = {}
    refusals = []
    for path in paths:
        try:
            checked[path] = _check_one(path, tree, named, fix)
        except InputError as error:
            if len(paths) == 1:
                raise
            refusals.append(error)
    findings = [finding for each in checked.values() for finding in each.findings]
    if tables:  # those of the variables are judged as their lists
        findings = with_merge_findings(findings, checked, given, tree)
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
    _show(findings, sum(each.rows for each in checked.values()), as_json)
    raise typer.Exit(2 if refusals else int(any(finding.is_error for finding in findings)))


def _tuned_files(directory: Path) -> list[Path]:
    """Says where aiter looks for tables in its own configs/."""
    found = (*sorted(directory.glob("*tuned*.csv")), *sorted(directory.glob("model_configs/*tuned*.csv")))
    return [path for path in found if "untuned" not in path.name]


def _tables_in(directory: Path, ops: Collection[Operation]) -> list[Path]:
    files, is_results = _tuned_files(directory), (directory / dispatch.FILE_NAME).exists()
    found = [path for op in ops for path in files if op.table.stem in path.name]
    if not is_results:
        below = (path for path in sorted(directory.rglob("*.csv")) if path not in found and "untuned" not in path.name)
        found += [path for path in below if _is_sglangs(path, ops) or _is_named_by_its_folder(path, ops)]
    if not found and not is_results:
        example = next(iter(ops)).table.file_name
        raise InputError(f"{directory}: no tuned tables in this directory, such as {example}; name the files instead")
    return found


def _is_sglangs(path: Path, ops: Collection[Operation] = ()) -> bool:
    return any(path.resolve().match(pattern) for op in ops or operations() for pattern in sglang.patterns(op.table))


def _is_named_by_its_folder(path: Path, ops: Collection[Operation]) -> bool:
    """Tells whether it lies as in a copy of SGLang's folders. A run's directory may have such a name too."""
    folder = path.resolve().parent
    return any(folder.name == op.name for op in ops) and not (folder / dispatch.FILE_NAME).exists()


def _check_one(path: Path, tree: AiterTree | None, named: Operation | None, fix: bool) -> Checked:
    checked = check_table(path, tree, named)
    fixable = sum(finding.is_fixable for finding in checked.findings)
    if fix and fixable and (backup := fix_table(path, tree, named)):
        common.tell([f"{path}: {fixable} findings; the old file is {backup}"], "fixed")
        checked = check_table(path, tree, named)
    if _is_sglangs(path) and (lacking := [f for f in checked.findings if f.lacks_kernel]):
        # These are not the user's to mend, and an engine is served with the aiter that it pins.
        cause = f"{len({f.origin for f in lacking})} of the engine's own rows name kernels that this aiter lacks"
        remedy = "serve with the aiter that the engine pins, and give it as --aiter"
        one = Finding(lacking[0].origin, cause, remedy, is_error=False)
        checked = checked._replace(findings=[one, *(f for f in checked.findings if not f.lacks_kernel)])
    return checked


def _with_its_other_files(findings: list[Finding], directory: Path, tree: AiterTree | None) -> list[Finding]:
    """Returns the findings in the tables, less those that its deployment settles, and those in its records."""
    findings = [*findings, *(finding for finding in record_findings(directory, tree) if finding.is_judged)]
    if (directory / ENV_FILE).exists() or (directory / manifest.FILE_NAME).exists():
        with suppress(InputError):  # a file that cannot be read has been named already
            tuned = Tuned.read(directory)
            server = Server.found(directory, tree, tuned.manifest.run)
            overlay = make_overlay(tuned, server)
            guarded = {row.origin for t in tuned.tables.values() for row in t.rows if row.key in tuned.manifest.entries}

            def settles(finding: Finding) -> bool:
                return overlay.builds.settles(finding) or (finding.is_guarded and finding.origin in guarded)

            findings = [f for f in findings if Path(f.origin).parent != directory or not settles(f)]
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
