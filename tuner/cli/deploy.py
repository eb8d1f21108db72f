"""The commands that take a directory of results: `verify`, `deploy`, `install-triton` and `report`."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tuner.aiter.tree import AiterTree
from tuner.cli import common
from tuner.deploy import triton_files
from tuner.deploy.files import ENV_FILE, write_deployment
from tuner.errors import InputError, SetupError
from tuner.files import write_text
from tuner.ops.registry import family_types
from tuner.report.summary import proofs_json, proofs_text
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
    run = Tuned.require(directory).manifest.run
    # The calls are those that were tuned, and the data and the timing are the defaults.
    fresh = Settings()
    settings = replace(
        run.settings if run else fresh, seed=fresh.seed, warmup=fresh.warmup, iters=fresh.iters, timeout_s=timeout
    )
    proofs = Verifier(settings, family_types()).verify(directory)
    if not proofs:
        raise SetupError(f"{directory}: none of its rows is for this device, so nothing was verified")
    common.show(as_json, proofs_json(proofs), proofs_text(proofs))
    raise typer.Exit(int(any(proof.fault for proof in proofs)))


def deploy(directory: common.Results, aiter: common.Aiter = None) -> None:
    """Make deploy/, env.sh, cfg_2stages.py and triton/ again, after a checkout, an edit or an upgrade of aiter."""
    write_deployment(directory, Tuned.require(directory), AiterTree.at(aiter))
    print(f"To use the tables: source {shlex.quote(str(directory / ENV_FILE))}")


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
    elif files := directory and triton_files.layer_files(Tuned.require(directory).manifest, tree):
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

    write_text(out := out or directory / "report.html", render_page(directory))
    print(out)
