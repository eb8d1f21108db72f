"""`verify`: proves a directory's rows again as its env.sh deploys them, and takes back those that fail."""

import logging
import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from tuner.core.settings import Settings
from tuner.deploy.builds import Gpu
from tuner.deploy.env_script import sourced
from tuner.deploy.files import ENV_FILE, deployment_findings, left_out_findings, write_deployment
from tuner.deploy.overlay import Overlay, make_overlay
from tuner.deploy.server import Server
from tuner.measure.proof import Place, Proof, claims_of
from tuner.ops.finding import Finding
from tuner.ops.registry import family_types
from tuner.runners.verifier import Verifier
from tuner.support.errors import SetupError
from tuner.support.files import write_text
from tuner.tables import manifest
from tuner.tables.directory import Tuned
from tuner.tables.manifest import Status

log = logging.getLogger(__name__)


def verify_directory(
    directory: Path, tuned: Tuned, server: Server, timeout_s: float
) -> tuple[list[Proof], list[Finding]]:
    """Returns the proofs of the rows for this device, and what else is amiss with the deployment."""
    overlay, run, fresh = make_overlay(tuned, server), tuned.manifest.run, Settings()
    outdated = list(deployment_findings(directory, tuned, server))
    keys = {*tuned.routes, *(key for table in tuned.tables.values() for key in table.by_key)} - overlay.left_out.keys()
    # The calls are those that were tuned, and the data and the timing are the defaults.
    settings = replace(
        run.settings if run else fresh, seed=fresh.seed, warmup=fresh.warmup, iters=fresh.iters, timeout_s=timeout_s
    )
    proofs = []
    with closing(Verifier(settings, family_types())) as verifier:
        if claims := claims_of(tuned, keys):
            if (directory / ENV_FILE).exists():
                own = {name: value for name, value in os.environ.items() if name.startswith("AITER_CONFIG_")}
                try:
                    variables = sourced(directory / ENV_FILE, verifier.clean | own)
                except SetupError:
                    if not outdated:
                        raise
                    return [], outdated
            else:  # as in a directory that was committed
                variables = staged_overlay(verifier, overlay, (run.device.gfx, run.device.cu_num) if run else None)
            proofs = verifier.prove(Place(variables, 0), claims)
    if not outdated:  # else it is not the table's rows that have failed
        _take_back(directory, tuned, server, proofs)
    return proofs, [*outdated, *left_out_findings(tuned, overlay)]


def staged_overlay(verifier: Verifier, overlay: Overlay, gpu: Gpu | None) -> dict[str, str]:
    """Gives the verifier the overlay's modules and tables, and returns the variables that name them."""
    verifier.load_modules(overlay.builds.contents(gpu), [target.name for target in overlay.builds.at_start])
    return verifier.staged(overlay.files())


def _take_back(directory: Path, tuned: Tuned, server: Server, proofs: list[Proof]) -> None:
    """The rows stay in the tables, and the manifest keeps them from every overlay until a run has proven them."""
    entries, run = tuned.manifest.entries, tuned.manifest.run
    failed = {
        proof.key: replace(entries[proof.key], status=Status.UNPROVEN, cause=proof.objection)
        for proof in proofs
        if proof.objection and proof.key in entries and run and run.mode == "live"
    }
    marked = replace(tuned, manifest=replace(tuned.manifest, entries=entries | failed))
    left_out = make_overlay(marked, server).left_out if failed else {}
    if failed := {key: entry for key, entry in failed.items() if key in left_out}:  # the others are the user's rows
        tuned = replace(tuned, manifest=replace(tuned.manifest, entries=entries | failed))
        write_text(directory / manifest.FILE_NAME, tuned.manifest.render())
        if (directory / ENV_FILE).exists():
            write_deployment(directory, tuned, server)
        log.warning("%d shapes that failed are no longer deployed; tune takes them up again", len(failed))
