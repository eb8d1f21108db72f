"""The commands that look at this machine: `doctor` and `selftest`."""

import os
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from tuner.cli import common
from tuner.cli.common import progress_bar
from tuner.core.settings import Settings
from tuner.ops.family import Family
from tuner.ops.registry import operations
from tuner.report.text import columns
from tuner.runners.local import LocalRunner, RunnerConfig
from tuner.support.errors import InputError, SetupError


def doctor(aiter: common.Aiter = None, as_json: common.Json = False) -> None:
    """Show the device, the versions, the operations, and which families can run here."""
    from tuner.search.spaces import aiter_answers, space_warnings

    common.use_aiter(aiter)
    with closing(LocalRunner(RunnerConfig())) as runner:
        machine, gpus, families = runner.machine, runner.devices, runner.families
    faults = {name: family.unavailable() for name, family in families.items()}
    warnings = space_warnings(machine, families.values())
    data = {
        "device": {**vars(machine.device), "count": gpus},
        "versions": dict(machine.versions),
        "operations": {
            op.name: {"table": op.table.file_name, "families": [family.name for family in op.families]}
            for op in operations()
        },
        "families": {name: {"available": not fault, "reason": fault} for name, fault in faults.items()},
        "capabilities": {
            question: {True: "yes", False: "no", None: "unknown"}[answer]
            for answers in aiter_answers(machine, families.values())
            for question, answer in answers.given.items()
        },
        "warnings": warnings,
        "aiter_error": machine.aiter_fault or None,
    }
    first, *rest = {"device": f"{gpus} x {machine.device}", "aiter": "not installed", **machine.versions}.items()
    tables = [
        columns(first, rest),
        columns(
            ("operation", "table", "variable"),
            ((op.name, op.table.file_name, op.variable or "-") for op in operations()),
        ),
        columns(("family", "operation", "runs here"), ((name, f.table.op, _state(f)) for name, f in families.items())),
    ]
    common.show(as_json, data, "\n\n".join(tables))
    common.tell(warnings, "warning")
    if machine.aiter_fault:
        raise SetupError(machine.aiter_fault)


def _state(family: Family) -> str:
    if fault := family.unavailable():
        return "no: aiter cannot be used" if fault == family.machine.aiter_fault else f"no: {fault}"
    return "when --family names it" if family.is_opt_in else "yes"


def selftest(
    out: Annotated[Path, Option("--out", "-o", metavar="FILE.zip", help="The archive.")] = Path("selftest.zip"),
    op: Annotated[list[str] | None, Option(metavar="NAME", help="Only this operation's families. Repeatable.")] = None,
    family: Annotated[list[str] | None, Option(metavar="NAME", help="Only these; see doctor. Repeatable.")] = None,
    timeout: Annotated[float, Option(min=0.1, metavar="SECONDS", help="For one trial.")] = Settings.timeout_s,
    aiter: common.Aiter = None,
    as_json: common.Json = False,
) -> None:
    """Tune, deploy and verify a small shape with each family, and write an archive for a bug report."""
    if out.suffix.lower() != ".zip" or out.is_dir():
        raise InputError(f"{out}: --out names the archive, a file that ends in .zip")
    if not os.access(out if out.exists() else out.parent, os.W_OK):
        raise InputError(f"{out}: cannot be written; name another --out")
    common.use_aiter(aiter)
    ops = common.all_named(op)
    with progress_bar() as progress:
        from tuner.selftest.report import run_selftest

        report = run_selftest(out, ops, family or (), timeout, progress)
    closing = f"The report and run.log are in {out}." + ("" if report.passed else " Attach it to a bug report.")
    common.show(as_json, {**report.data(), "archive": str(out)}, f"{report.text()}\n{closing}")
    raise typer.Exit(common.INTERRUPTED if report.is_interrupted else int(not report.passed))
