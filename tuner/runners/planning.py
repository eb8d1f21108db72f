"""Stands for a GPU that is elsewhere, so that a run can be planned without it and without torch."""

from collections.abc import Sequence
from typing import NoReturn

from tuner.aiter.tree import AiterTree
from tuner.core.candidate import Candidate
from tuner.core.machine import Device, Machine
from tuner.core.shape import Shape
from tuner.ops.registry import families_on
from tuner.runners import Runner
from tuner.support.errors import InputError, SetupError

ASSUMED_CORES = 16  # that compile beside each GPU


class PlanningRunner(Runner):
    """It knows the families and their candidates, and measures nothing. It takes FlyDSL to be installed there."""

    mode = "live"

    def __init__(self, device: Device, gpus: int | None = None) -> None:
        if not (tree := AiterTree.installed()):
            raise InputError("--device needs --aiter DIR, a checkout of the server's aiter, whose kernels it lists")
        self.machine = Machine(device, {"aiter": tree.version()}, tree, has_flydsl=True)
        self.families = families_on(self.machine)
        self.devices = gpus or 1
        self.slots = self.devices * (1 + ASSUMED_CORES)

    def _refuse(self) -> NoReturn:
        raise SetupError(f"nothing can be measured on {self.machine.device}, which is only planned for")

    def run(self, shape: Shape, candidate: Candidate, best_us: float | None = None) -> NoReturn:
        self._refuse()

    def audit(self, shape: Shape, candidate: Candidate) -> NoReturn:
        self._refuse()

    def race(self, shape: Shape, candidates: Sequence[Candidate]) -> NoReturn:
        self._refuse()
