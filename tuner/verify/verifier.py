"""Checks a directory's rows in a fresh process that has only its env.sh applied."""

import os
import subprocess
import tempfile
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event

from tuner.aiter.tree import AiterTree
from tuner.deploy.files import ENV_FILE, write_deployment
from tuner.errors import InputError, SetupError
from tuner.ops.family import Family
from tuner.outcomes import Failed
from tuner.settings import Settings
from tuner.store.directory import Tuned
from tuner.tables.table import Key
from tuner.verify.proof import Claim, Place, Proof, ProverCalls
from tuner.worker import LazyFactory, Worker

_CHOOSING = ("AITER_CONFIG_", "AITER_TUNER_", "AITER_FLYDSL_FORCE", "AITER_BYPASS_", "AITER_KSPLIT", "AITER_ONLINE_")
_TRIALS_WORTH = 5  # how much longer than a trial a proof may take


class Verifier:
    def __init__(self, settings: Settings, family_types: Sequence[type[Family]]) -> None:
        self._timeout = settings.timeout_s
        self._clean = {name: value for name, value in os.environ.items() if not name.startswith(_CHOOSING)}
        prover = partial(LazyFactory("tuner.verify.prover", "Prover"), family_types, settings)
        self.worker = Worker[ProverCalls](prover, self._clean, Event())  # it may be spawned ahead, to import torch

    def verify(self, directory: Path, keys: Collection[Key] | None = None, gpu: int = 0) -> list[Proof]:
        """A proof for each row of this machine's device, or for those under `keys`."""
        tuned = Tuned.require(directory)
        claims = [claim for claim in _claims(tuned) if keys is None or claim.key in keys]
        if not claims:
            return []
        with tempfile.TemporaryDirectory() as scratch, closing(self.worker) as worker:
            if not (directory / ENV_FILE).exists():  # as in a directory that was committed
                write_deployment(directory := Path(scratch), tuned, AiterTree.installed())
            place = Place(tuple(sourced(directory / ENV_FILE, self._clean).items()), gpu)
            description = worker.call(max(self._timeout, Settings.timeout_s), ProverCalls.describe, place)
            if isinstance(description, Failed):
                raise SetupError(f"the device could not be opened: {description.detail}")
            device = description.machine.device
            proofs = []
            for claim in (claim for claim in claims if claim.key[:2] == (device.gfx, device.cu_num)):
                proof = worker.call(_TRIALS_WORTH * self._timeout, ProverCalls.prove, place, claim)
                proofs.append(Proof(claim.key, claim.source, fault=str(proof)) if isinstance(proof, Failed) else proof)
            return proofs


def _claims(tuned: Tuned) -> list[Claim]:
    """What there is to prove. Rows of types that we do not tune are passed over, for want of a reference."""
    entries = tuned.manifest.entries
    rows = {key: row for table in tuned.tables.values() for key, row in table.by_key.items()}
    claims = [Claim(key, row, key in entries and entries[key].shields) for key, row in rows.items()]
    claims += [Claim(key, route.detour) for key, route in tuned.routes.items() if route.detour]
    # Where aiter has no sound kernel at all, the run has said so, and only the detour is claimed.
    hopeless = {key for key, route in tuned.routes.items() if not route.table_kernel}
    claims += [Claim(key, None, may_be_slower=True) for key in entries.keys() - rows.keys() - hopeless]
    return [
        replace(claim, key=tuned.manifest.as_called(claim.key))
        for claim in sorted(claims, key=lambda claim: claim.key.order())
        if not claim.key.fallback and not claim.key.shape.unsupported()
    ]


def sourced(script: Path, clean: dict[str, str]) -> dict[str, str]:
    """The variables that bash has after it starts with `clean` and sources the script."""
    command = ["bash", "-c", 'source "$0" >&2 && env -0', str(script.resolve())]
    done = subprocess.run(command, env=clean, capture_output=True, check=False)
    if done.returncode:
        raise InputError(f"{script}: bash cannot source it: {os.fsdecode(done.stderr).strip()}")
    return {
        name: value for name, _, value in (pair.partition("=") for pair in os.fsdecode(done.stdout).split("\0")) if name
    }
