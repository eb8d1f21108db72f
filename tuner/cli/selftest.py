"""`selftest`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from tuner.cli import common
from tuner.cli.progress import progress_bar
from tuner.errors import InputError
from tuner.settings import Settings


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
