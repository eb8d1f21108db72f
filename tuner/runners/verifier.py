"""The coordinator's side of the fresh process, in which rows are proven and steps are timed."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any, TypeVar

from tuner.aiter import jit
from tuner.core.machine import Device
from tuner.core.outcomes import Failed
from tuner.core.settings import Settings
from tuner.core.table import Row
from tuner.core.versions import require_torch
from tuner.measure import interface
from tuner.measure.proof import Claim, Place, Proof, ProverCalls, StepQuery, StepTimes
from tuner.ops.family import Family
from tuner.runners.worker import LazyFactory, Worker
from tuner.support.errors import SetupError

_CHOOSING = ("AITER_CONFIG_", "AITER_TUNER_", "AITER_FLYDSL_FORCE", "AITER_BYPASS_", "AITER_KSPLIT", "AITER_ONLINE_")
_TRIALS_WORTH = 5  # how much longer than a trial a proof may take

Result = TypeVar("Result")


class Verifier:
    """Its process has none of the variables by which aiter chooses kernels, but those that each call gives it."""

    def __init__(self, settings: Settings, family_types: Sequence[type[Family]]) -> None:
        require_torch()
        self._timeout = settings.timeout_s
        self.clean = {name: value for name, value in os.environ.items() if not name.startswith(_CHOOSING)}
        prover = partial(LazyFactory("tuner.measure.prover", "Prover"), family_types, settings)
        self.worker = Worker[ProverCalls](prover, self.clean, Event())  # it may be spawned ahead, to import torch
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._modules: dict[str, str] = {}

    def staged(self, files: Mapping[str, str]) -> dict[str, str]:
        """Writes the text for each variable to a file that lasts until `close`, and returns the variables."""
        variables = dict(self._modules)
        for variable, text in files.items():
            path = self._directory() / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.csv"
            if not path.exists():
                path.write_text(text, encoding="utf-8")
            variables[variable] = str(path)
        return variables

    def load_modules(self, contents: Mapping[str, bytes], left_out: Collection[str] = ()) -> None:
        """Until `close`, these take the place of the installed ones. It has to come before the first call."""
        directory = self._directory() / "modules"
        directory.mkdir()
        for name, content in contents.items():
            (directory / f"{name}.so").write_bytes(content)
        jit.leave_to_build(directory, left_out)
        self._modules = {jit.VARIABLE: str(directory)}

    def _directory(self) -> Path:
        self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="aiter-tuner-")
        return Path(self._scratch.name)

    def build(self, place: Place, module: str, rows: Sequence[Row]) -> bytes | Failed:
        return self.worker.call(_TRIALS_WORTH * self._timeout, ProverCalls.build, place, module, rows)

    def device(self, place: Place) -> Device:
        description = self.worker.call(max(self._timeout, Settings.timeout_s), ProverCalls.describe, place)
        if isinstance(description, Failed):
            raise SetupError(f"the device could not be opened: {description.detail}")
        return description.machine.device

    def prove(self, place: Place, claims: Sequence[Claim]) -> list[Proof]:
        """Returns a proof for each claim about this machine's device."""
        device, proofs = self.device(place), []
        for claim in (claim for claim in claims if claim.key[:2] == (device.gfx, device.cu_num)):
            proof = self._measure(_TRIALS_WORTH, ProverCalls.prove, place, claim)
            proofs.append(Proof(claim.key, claim.source, fault=str(proof)) if isinstance(proof, Failed) else proof)
        return proofs

    def time_step(self, place: Place, before: Mapping[str, str], query: StepQuery) -> StepTimes | Failed:
        return self._measure(_TRIALS_WORTH * len(query.layers), ProverCalls.time_step, place, before, query)

    def _measure(self, trials: int, method: Callable[..., Result], place: Place, *args: Any) -> Result | Failed:
        call = partial(self.worker.call, trials * self._timeout, method, place, *args)
        return interface.undisturbed(call, place.gpu, interface.WAIT_S)

    def close(self) -> None:
        self.worker.close()
        if self._scratch:
            self._scratch.cleanup()
            self._scratch, self._modules = None, {}
