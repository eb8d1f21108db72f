"""Runs trials on a Ray cluster: one actor for each GPU, each with a local runner of its own.

Nothing but arguments and results crosses the network, so the nodes need no shared file system.
"""

import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import Any, Concatenate, ParamSpec, TypeVar

import ray
from ray._private import ray_constants
from ray._private.node import Node

from tuner.aiter.tree import AiterTree
from tuner.candidate import Candidate
from tuner.errors import SetupError
from tuner.machine import Machine
from tuner.ops.registry import aiter_files, families_on
from tuner.outcomes import Failed, Measured, Outcome
from tuner.patching import replaced, variables_set
from tuner.runners.local import LocalRunner, RunnerConfig
from tuner.runners.pool import Pool
from tuner.shape import Shape
from tuner.store.directory import portable_files
from tuner.tables.table import Key
from tuner.verify.proof import Proof

_POLL_S = 0.1
_START_LIMIT_S = 600.0
_MOST_CALLS = 128
# The second, despite its name, binds Ray to loopback on Linux too.
_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

log = logging.getLogger(__name__)


class _Actor:
    def __init__(self, config: RunnerConfig, cores: int) -> None:
        self._runner = LocalRunner(replace(config, gpus=1), cores)

    def describe(self) -> tuple[Machine, int]:
        return self._runner.machine, self._runner.slots

    def aiter_snapshot(self) -> dict[str, bytes]:
        tree = self._runner.machine.aiter
        return tree.snapshot(aiter_files()) if tree else {}

    def call(self, function: Callable[..., Result], /, *args: object, **options: object) -> Result:
        """The result of `function` on this actor's runner."""
        return function(self._runner, *args, **options)


def _verify_copy(runner: LocalRunner, files: Mapping[str, bytes], keys: Collection[Key]) -> list[Proof]:
    with tempfile.TemporaryDirectory() as directory:
        _unpack(files, Path(directory))
        return runner.verify(Path(directory), keys)


class RayRunner:
    mode = "live"

    def __init__(self, address: str, config: RunnerConfig) -> None:
        self._cancelled, self._aiter_copy = Event(), tempfile.TemporaryDirectory()
        self._owns_connection = not ray.is_initialized()
        self._actors: Pool[Any] = Pool([], self._cancelled)
        self._started: list[Any] = []
        try:
            if self._owns_connection:
                _connect(address)
            self._started = _start_actors(config)
            self.machine, self._actors = self._enlist()
        except BaseException:
            self.close()
            raise
        self.families = families_on(self.machine, config.family_types)
        self.devices, self.slots = len(set(self._actors.members)), len(self._actors.members)

    def _enlist(self) -> tuple[Machine, Pool[Any]]:
        """The commonest kind of machine, and its actors. Figures from two kinds do not compare."""
        described = {}
        for actor, answer in [(actor, actor.describe.remote()) for actor in self._started]:
            try:
                described[actor] = ray.get(answer, timeout=_START_LIMIT_S)
            except ray.exceptions.RayError as error:
                log.warning("a Ray actor did not start: %s", _last_line(error))
        if not described:
            raise SetupError("no Ray actor started; every node needs aiter-tuner, torch and a free GPU")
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
            _unpack(ray.get(members[0][0].aiter_snapshot.remote()), Path(self._aiter_copy.name))
            machine = replace(machine, aiter=AiterTree(Path(self._aiter_copy.name)))
        # In turns, so that a few calls spread over the GPUs.
        turns = [actor[turn] for turn in range(max(map(len, members))) for actor in members if turn < len(actor)]
        return machine, Pool(turns, self._cancelled)

    def run(self, shape: Shape, candidate: Candidate, best_us: float | None = None) -> Outcome:
        return self._call(LocalRunner.run, shape, candidate, best_us)

    def audit(self, shape: Shape, candidate: Candidate) -> Failed | None:
        return self._call(LocalRunner.audit, shape, candidate)

    def race(self, shape: Shape, candidates: Sequence[Candidate]) -> list[Measured] | Failed:
        return self._call(LocalRunner.race, shape, candidates)

    def verify(self, directory: Path, keys: Collection[Key]) -> list[Proof]:
        files = {name: (directory / name).read_bytes() for name in portable_files() if (directory / name).exists()}
        return self._call(_verify_copy, files, keys)

    def _call(
        self,
        function: Callable[Concatenate[LocalRunner, Arguments], Result],
        *args: Arguments.args,
        **options: Arguments.kwargs,
    ) -> Result:
        """The result on the next free actor. Kernels run in its child process, so its loss is never their doing."""
        while True:
            with self._actors.taken() as actor:
                answer = actor.call.remote(function, *args, **options)
                while not ray.wait([answer], timeout=_POLL_S)[0]:
                    if self._cancelled.is_set():
                        raise CancelledError
                try:
                    result: Result = ray.get(answer)
                    return result
                except (ray.exceptions.RayError, SetupError) as error:
                    if self._cancelled.is_set():
                        raise CancelledError from None
                    if isinstance(error, ray.exceptions.RayTaskError) and not isinstance(error.cause, SetupError):
                        raise
                    if self._actors.retire(actor):
                        log.warning("a GPU was lost, and its trials move to the others: %s", _last_line(error))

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
        for actor in self._started:
            ray.kill(actor)
        self._started = []
        if self._owns_connection:
            ray.shutdown()
        self._aiter_copy.cleanup()


@contextmanager
def kept_private() -> Iterator[None]:
    """Ray nodes that start inside this listen on loopback only, and report to nobody."""
    # Ray starts its dashboard process even with the dashboard and usage statistics off, and that process
    # asks the cloud providers' metadata servers where it runs. No option stops it.
    with (
        variables_set(_PRIVATE),
        replaced(ray_constants, "ENABLE_RAY_CLUSTER", False),
        replaced(Node, "start_api_server", lambda *args, **options: None),
    ):
        yield


def _connect(address: str) -> None:
    try:
        if address != "local":
            ray.init(address, logging_level=logging.ERROR)
            return
        with kept_private():
            ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise SetupError(f"no Ray cluster at {address}: {_last_line(error)}") from None


def _start_actors(config: RunnerConfig) -> list[Any]:
    """On a cluster without GPUs, one for each node."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    gpus = Counter({node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in nodes})
    actors = []
    for node in nodes:
        count = gpus[node["NodeID"]] if gpus.total() else 1
        placement = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        actor = ray.remote(_Actor).options(
            num_gpus=int(bool(gpus.total())), num_cpus=0, max_concurrency=_MOST_CALLS, scheduling_strategy=placement
        )
        actors += [(actor, max(int(node["Resources"].get("CPU", 1)) // count, 1)) for _ in range(count)]
    return [actor.remote(config, cores) for actor, cores in actors[: config.gpus]]


def _unpack(files: Mapping[str, bytes], directory: Path) -> None:
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def _last_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1]
