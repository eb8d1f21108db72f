"""Runs trials on a Ray cluster: one actor for each GPU, each with a local runner of its own.

Nothing but arguments and results crosses the network, so the nodes need no shared file system.
"""

import logging
import os
import socket
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import Any, Concatenate, ParamSpec, TypeVar

import ray

from tuner.core.candidate import Candidate
from tuner.core.machine import Machine, may_have_gpu
from tuner.core.outcomes import Failed, Measured, Outcome
from tuner.core.shape import Shape
from tuner.core.table import Row
from tuner.measure.proof import Claim, Proof, StepQuery, StepTimes
from tuner.ops.family import Space
from tuner.ops.registry import families_on
from tuner.runners.gpus import count_gpus, gpu_variables
from tuner.runners.local import LocalRunner, RunnerConfig
from tuner.runners.pool import Pool
from tuner.runners.ray_actor import Actor, Allowance, Logged, unpack
from tuner.runners.ray_cluster import LOCAL, connected, last_line
from tuner.support.errors import SetupError

_POLL_S = 0.1
_POLLS_FOR_A_LOG = 50  # during a long call, so that a build is announced before it is over
_ANSWER_LIMIT_S = 5.0
_START_LIMIT_S = 600.0
_MOST_CALLS = 128

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

log = logging.getLogger(__name__)


class RayRunner:
    mode = "live"

    def __init__(self, address: str, config: RunnerConfig) -> None:
        self._cancelled, self._held = Event(), ExitStack()
        self._actors: Pool[Any] = Pool([], self._cancelled)
        self._started: dict[Any, Allowance] = {}
        try:
            is_private = address == LOCAL and not ray.is_initialized()
            if not ray.is_initialized():
                self._held.enter_context(connected(address))
            self._started = _start_private_actors(config) if is_private else _start_actors(config)
            self.machine, self._actors = self._enlist(config)
        except BaseException:
            self.close()
            raise
        self.families = families_on(self.machine, config.family_types)
        self.devices, self.slots = len(set(self._actors.members)), len(self._actors.members)

    def _enlist(self, config: RunnerConfig) -> tuple[Machine, Pool[Any]]:
        """Returns the commonest kind of machine, and its actors. Figures from two kinds do not compare."""
        described = {}
        for actor, answer in [
            (actor, actor.open.remote(config, allowance)) for actor, allowance in self._started.items()
        ]:
            try:
                described[actor] = ray.get(answer, timeout=_START_LIMIT_S)
            except ray.exceptions.RayError as error:
                log.debug("%s", error)
                log.warning("a Ray actor did not start: %s", last_line(getattr(error, "cause", error)))
            _fetch_log(actor)
        if not described:
            raise SetupError("no Ray actor started; every node needs aiter-tuner, torch and a GPU that it may use")
        machines: list[Machine] = [machine for machine, _ in described.values()]
        machine = max(machines, key=lambda machine: sum(map(machine.measures_like, machines)))
        members = []
        for actor, (theirs, slots) in described.items():
            if theirs.measures_like(machine):
                members.append([actor] * slots)
            else:
                log.warning("left out, as it differs from the rest: %s with %s", theirs.device, theirs.versions)
                ray.kill(actor)
        if machine.aiter:
            copy = Path(self._held.enter_context(tempfile.TemporaryDirectory()))
            unpack(ray.get(members[0][0].aiter_snapshot.remote()), copy)
            machine = replace(machine, aiter=replace(machine.aiter, root=copy))
        # In turns, so that a few calls spread over the GPUs.
        turns = [actor[turn] for turn in range(max(map(len, members))) for actor in members if turn < len(actor)]
        return machine, Pool(turns, self._cancelled)

    def run(self, shape: Shape, candidate: Candidate, best_us: float | None = None) -> Outcome:
        return self._call(LocalRunner.run, shape, candidate, best_us)

    def audit(self, shape: Shape, candidate: Candidate) -> Failed | None:
        return self._call(LocalRunner.audit, shape, candidate)

    def race(self, shape: Shape, candidates: Sequence[Candidate]) -> list[Measured] | Failed:
        return self._call(LocalRunner.race, shape, candidates)

    def listed(self, shape: Shape, family: str, space: Space, seconds: float) -> list[Candidate] | Failed:
        return self._call(LocalRunner.listed, shape, family, space, seconds)

    def build(self, files: Mapping[str, str], module: str, rows: Sequence[Row]) -> bytes | Failed:
        return self._call(LocalRunner.build, files, module, rows)

    def load_modules(self, contents: Mapping[str, bytes]) -> None:
        self._call(LocalRunner.load_modules, contents)

    def prove(self, files: Mapping[str, str], claims: Sequence[Claim]) -> list[Proof]:
        return self._call(LocalRunner.prove, files, claims)

    def time_step(self, before: Mapping[str, str], after: Mapping[str, str], query: StepQuery) -> StepTimes | Failed:
        return self._call(LocalRunner.time_step, before, after, query)  # the actor that was used last comes next

    def end_proofs(self) -> None:
        if self._actors.members:
            self._call(LocalRunner.end_proofs)

    def _call(
        self,
        function: Callable[Concatenate[LocalRunner, Arguments], Result],
        *args: Arguments.args,
        **options: Arguments.kwargs,
    ) -> Result:
        """Returns the result on the next free actor.

        Kernels run in its child process, so its loss is never their doing.
        """
        while True:
            with self._actors.taken() as actor:
                answer = actor.call.remote(function, *args, **options)
                self._await(answer, actor)
                try:
                    result: Result
                    result, logged = ray.get(answer)
                    _relay(logged)
                    return result
                except (ray.exceptions.RayError, SetupError) as error:
                    if self._cancelled.is_set():
                        raise CancelledError from None
                    _fetch_log(actor)
                    if isinstance(error, ray.exceptions.RayTaskError) and not isinstance(error.cause, SetupError):
                        raise
                    if self._actors.retire(actor):
                        log.warning("a GPU was lost, and its trials move to the others: %s", last_line(error))

    def _await(self, answer: object, actor: Any) -> None:
        polls = 0
        while not ray.wait([answer], timeout=_POLL_S)[0]:
            if self._cancelled.is_set():
                raise CancelledError
            if (polls := polls + 1) % _POLLS_FOR_A_LOG == 0:
                _fetch_log(actor)

    def cancel(self) -> None:
        self._cancelled.set()
        self._actors.wait_until_idle()

    def resume(self) -> None:
        for method in (LocalRunner.cancel, LocalRunner.resume):
            answers = [actor.call.remote(method) for actor in set(self._actors.members)]
            ray.wait(answers, num_returns=len(answers))
        self._cancelled.clear()

    def close(self) -> None:
        self.cancel()
        # Killed, an actor would take its workers with it, and leave their locks.
        if answers := [actor.call.remote(LocalRunner.close) for actor in set(self._actors.members)]:
            ray.wait(answers, num_returns=len(answers), timeout=_ANSWER_LIMIT_S)
        for actor in self._started:
            ray.kill(actor)
        self._started, self._actors = {}, Pool([], self._cancelled)
        self._held.close()


def _relay(logged: Logged) -> None:
    for level, message in logged:
        log.log(level, "%s", message)


def _fetch_log(actor: Any) -> None:
    with suppress(ray.exceptions.RayError):
        _relay(ray.get(actor.logged.remote(), timeout=_ANSWER_LIMIT_S))


def _start_actor(**options: object) -> Any:
    return ray.remote(Actor).options(num_cpus=0, max_concurrency=_MOST_CALLS, **options).remote()


def _start_private_actors(config: RunnerConfig) -> dict[Any, Allowance]:
    """Starts an actor for each GPU that a run without Ray would use."""
    visible = count_gpus() if may_have_gpu() else 1
    count = min(visible, config.gpus or visible)
    cores = max(len(os.sched_getaffinity(0)) // count, 1)
    return {_start_actor(): Allowance(cores, socket.gethostname(), gpu_variables(), gpu) for gpu in range(count)}


def _start_actors(config: RunnerConfig) -> dict[Any, Allowance]:
    """Starts an actor for each GPU that Ray knows of. On a cluster without GPUs, one for each node."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    gpus = Counter({node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in nodes})
    places = []
    for node in nodes:
        count = gpus[node["NodeID"]] if gpus.total() else 1
        placement = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        places += [(placement, max(int(node["Resources"].get("CPU", 1)) // count, 1)) for _ in range(count)]
    host, variables = socket.gethostname(), gpu_variables()
    return {
        _start_actor(num_gpus=min(gpus.total(), 1), scheduling_strategy=placement): Allowance(cores, host, variables)
        for placement, cores in places[: config.gpus]
    }
