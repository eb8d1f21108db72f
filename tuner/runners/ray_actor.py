"""What runs on a Ray node: an actor with a local runner for one GPU."""

import logging
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import ray

from tuner.core.machine import Machine, may_have_gpu
from tuner.ops.registry import aiter_files
from tuner.runners.gpus import gpu_variables, objection_to, only_gpu_variables
from tuner.runners.local import LocalRunner, RunnerConfig
from tuner.support.errors import SetupError
from tuner.support.run_log import Backlog

Result = TypeVar("Result")
Logged = list[tuple[int, str]]  # levels and messages


@dataclass(frozen=True)
class Allowance:
    """Says what an actor may use."""

    cores: int
    host: str  # the coordinator's
    variables: Mapping[str, str]  # the GPU variables of the coordinator
    gpu: int | None = None  # of those that the variables allow; None leaves the choice to Ray


class Actor:
    def __init__(self) -> None:
        self._backlog, log = Backlog(), logging.getLogger("tuner")
        log.setLevel(logging.DEBUG)
        log.handlers, log.propagate = [self._backlog], False

    def open(self, config: RunnerConfig, allowance: Allowance) -> tuple[Machine, int]:
        if allowance.gpu is None:
            _require_allowed_gpu(allowance)
        with only_gpu_variables(gpu_variables() if allowance.gpu is None else allowance.variables):
            self._runner = LocalRunner(replace(config, gpus=1, first_gpu=allowance.gpu or 0), allowance.cores)
        return self._runner.machine, self._runner.slots

    def logged(self) -> Logged:
        """Returns what is new since it was last asked."""
        return [(record.levelno, f"{socket.gethostname()}: {record.getMessage()}") for record in self._backlog.take()]

    def aiter_snapshot(self) -> dict[str, bytes]:
        tree = self._runner.machine.aiter
        return tree.snapshot(aiter_files()) if tree else {}

    def call(self, function: Callable[..., Result], /, *args: object, **options: object) -> tuple[Result, Logged]:
        """Returns the result of `function` on this actor's runner."""
        return function(self._runner, *args, **options), self.logged()


def _require_allowed_gpu(allowance: Allowance) -> None:
    user = allowance.variables if allowance.host == socket.gethostname() else {}
    if assigned := ray.get_gpu_ids():
        if objection := objection_to(str(assigned[0]), gpu_variables(), user):
            raise SetupError(objection)
    elif may_have_gpu():
        raise SetupError("Ray sees none of this node's GPUs; start it there with --num-gpus")


def unpack(files: Mapping[str, bytes], directory: Path) -> None:
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
