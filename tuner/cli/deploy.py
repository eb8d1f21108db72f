"""The commands that take a directory of results: `verify`, `deploy`, `install-triton` and `report`."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tuner.aiter.tree import AiterTree
from tuner.cli import common
from tuner.core.settings import Settings
from tuner.deploy import triton_files
from tuner.deploy.files import ENV_FILE, left_out_findings, needs_aiter, write_deployment
from tuner.deploy.overlay import NO_AITER, make_overlay
from tuner.deploy.own_files import refuse_overwriting
from tuner.deploy.server import Server
from tuner.ops.finding import Finding
from tuner.report.summary import how_to_use, proofs_json, proofs_text
from tuner.report.text import counted
from tuner.support.errors import InputError, SetupError
from tuner.support.files import write_text
from tuner.support.run_log import run_log
from tuner.tables.check.directory import directory_findings
from tuner.tables.directory import Tuned
from tuner.tuning.verifying import verify_directory


def verify(
    directory: common.Results,
    timeout: Annotated[float, Option(min=0.1, metavar="SECONDS", help="As for tune.")] = Settings.timeout_s,
    aiter: common.Aiter = None,
    as_json: common.Json = False,
) -> None:
    """In a fresh process, call the public op for each row. A row that is ignored, wrong or slow exits 1."""
    common.use_aiter(aiter)
    tuned = Tuned.require(directory)
    server = Server.found(directory, AiterTree.installed(), tuned.manifest.run)
    with run_log(directory):
        proofs, findings = verify_directory(directory, tuned, server, timeout)
    _print_findings(findings)
    if not proofs and not findings:
        raise SetupError(f"{directory}: none of its rows is for this device, so nothing was verified")
    common.show(as_json, proofs_json(proofs), proofs_text(proofs))
    raise typer.Exit(int(any(f.is_error for f in findings) or any(proof.objection for proof in proofs)))


def deploy(directory: common.Results, aiter: common.Aiter = None) -> None:
    """Make deploy/, env.sh, cfg_2stages.py and triton/ again. A row that cannot be used here exits 1."""
    tuned, tree = Tuned.read(directory), AiterTree.at(aiter)
    server = Server.found(directory, tree, tuned.manifest.run)
    if tuned.tables and needs_aiter(tuned, server):
        _print_findings(finding for finding in directory_findings(directory, tree) if finding.is_error)
        raise SetupError(f"{NO_AITER}. Run this where the server's aiter is installed, or name its tree with --aiter")
    overlay = write_deployment(directory, tuned, server)
    Tuned.require(directory)  # only now, since what was made from the last table has to go with it
    if unmerged := sum(objection.cause == NO_AITER for objection in overlay.left_out.values()):
        common.tell([f"{counted(unmerged, 'row')} for AMD GPUs left out: {NO_AITER}"])
    common.tell(overlap for overlap in overlay.overlaps if overlap.kept.key != overlap.dropped.key)
    left_out = list(left_out_findings(tuned, overlay))
    named = {finding.origin for finding in left_out}
    findings = [finding for finding in directory_findings(directory, tree) if finding.origin not in named]
    unbuilt = [finding for finding in findings if finding.unbuilt_module and not overlay.builds.settles(finding)]
    errors = [finding for finding in findings if finding.is_error]
    _print_findings([*left_out, *unbuilt, *errors])
    if errors:
        print(f"{directory / ENV_FILE} is written, but do not use it yet: {len(errors)} errors")
        raise typer.Exit(1)
    print(how_to_use(directory))
    raise typer.Exit(int(any(finding.is_error for finding in left_out)))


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
    elif directory and any(
        e.triton and k.gfx.startswith("gfx") for k, e in Tuned.require(directory).manifest.entries.items()
    ):
        tuned = Tuned.read(directory)
        server = Server.found(directory, tree, tuned.manifest.run)
        files, withheld, heads = triton_files.layer_files(tuned, server, make_overlay(tuned, server))
        withheld += (f"{Path(name).name}: it would serve any number of heads, so only run gives it" for name in heads)
        files = {name: text for name, text in files.items() if name not in heads}
        common.tell(withheld, "left out")
        paths = triton_files.install(files, tree) if files else []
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
