"""The commands that take a directory of results: `verify`, `deploy`, `install-triton` and `report`."""

import shlex
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tuner.aiter.tree import AiterTree
from tuner.checks.directory import directory_findings
from tuner.cli import common
from tuner.deploy import triton_files
from tuner.deploy.contents import merged_table
from tuner.deploy.files import ENV_FILE, write_deployment
from tuner.deploy.outdated import deployment_findings
from tuner.deploy.own_files import refuse_overwriting
from tuner.errors import InputError, SetupError
from tuner.files import write_text
from tuner.ops.finding import Finding
from tuner.ops.registry import family_types
from tuner.report.summary import proofs_json, proofs_text
from tuner.run_log import run_log
from tuner.settings import Settings
from tuner.store.directory import Tuned
from tuner.verify.verifier import Verifier


def verify(
    directory: common.Results,
    timeout: Annotated[float, Option(min=0.1, metavar="SECONDS", help="As for tune.")] = Settings.timeout_s,
    aiter: common.Aiter = None,
    as_json: common.Json = False,
) -> None:
    """In a fresh process, call the public op for each row. A row that is ignored, wrong or slow exits 1."""
    common.use_aiter(aiter)
    tuned = Tuned.require(directory)
    run, outdated = tuned.manifest.run, list(deployment_findings(directory, tuned, AiterTree.installed()))
    _print_findings(outdated)
    # The calls are those that were tuned, and the data and the timing are the defaults.
    fresh = Settings()
    settings = replace(
        run.settings if run else fresh, seed=fresh.seed, warmup=fresh.warmup, iters=fresh.iters, timeout_s=timeout
    )
    with run_log(directory):
        proofs = Verifier(settings, family_types()).verify(directory)
    if not proofs:
        raise SetupError(f"{directory}: none of its rows is for this device, so nothing was verified")
    common.show(as_json, proofs_json(proofs), proofs_text(proofs))
    raise typer.Exit(int(bool(outdated) or any(proof.objection for proof in proofs)))


def deploy(directory: common.Results, aiter: common.Aiter = None) -> None:
    """Make deploy/, env.sh, cfg_2stages.py and triton/ again. A row that this aiter cannot launch exits 1."""
    tuned, tree = Tuned.read(directory), AiterTree.at(aiter)
    write_deployment(directory, tuned, tree)
    Tuned.require(directory)  # only now, since what was made from the last table has to go with it
    if not tree:
        common.tell(["no aiter is installed, so its own rows are not in deploy/, and its kernels were not looked up"])
    for op, table in tuned.tables.items():
        overlaps = merged_table(tuned, op, tree).overlaps
        common.tell(o for o in overlaps if o.kept.key != o.dropped.key and table.by_key.get(o.dropped.key) is o.dropped)
    if errors := [finding for finding in directory_findings(directory, tree) if finding.is_error]:
        _print_findings(errors)
        print(f"{directory / ENV_FILE} is written, but do not use it yet: {len(errors)} errors")
        raise typer.Exit(1)
    print(f"To use the tables: source {shlex.quote(str(directory / ENV_FILE))}")


def _print_findings(findings: Iterable[Finding]) -> None:
    for finding in findings:
        print(finding, file=sys.stderr)


def install_triton(
    directory: Annotated[Path | None, Argument(metavar="DIR", help="The --out of a tuning run.")] = None,
    undo: Annotated[bool, Option("--undo", help="Put back what aiter had.")] = False,
    aiter: common.Aiter = None,
) -> None:
    """Write the tuned JSON files of aiter's Triton GEMMs into aiter's installation."""
    if not (tree := AiterTree.at(aiter)):
        raise InputError("no aiter is installed; name its tree with --aiter")
    if undo:
        paths = triton_files.uninstall(tree)
    elif files := directory and triton_files.layer_files(Tuned.require(directory), tree):
        paths = triton_files.install(files, tree)
    else:
        raise InputError("name a directory in which aiter's Triton GEMMs were tuned on an AMD GPU, or --undo")
    print("\n".join([*map(str, paths), f"{len(paths)} files {'restored' if undo else 'installed'}"]))


def report(
    directory: common.Results,
    out: Annotated[Path | None, Option("--out", "-o", metavar="FILE", help="Default: DIR/report.html.")] = None,
) -> None:
    """Write one self-contained HTML page about a run."""
    from tuner.report.page import render_page

    out = out or directory / "report.html"
    refuse_overwriting(out, [], runs=[directory])
    write_text(out, render_page(directory))
    print(out)
