"""What runs in a device's worker process: the bench, with every failure turned into an outcome."""

import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from threading import Thread
from typing import Any, TypeVar

import torch

from tuner.core.candidate import Candidate
from tuner.core.outcomes import Failed, Fault, Measured, Outcome
from tuner.core.settings import Settings
from tuner.core.shape import Shape
from tuner.core.table import Key, Row, Table
from tuner.measure import timing
from tuner.measure.bench import Bench, Wrong
from tuner.measure.guards import MemoryViolation
from tuner.measure.interface import Description, DeviceCalls, RestartNeeded, TimerCheck, Uncompiled
from tuner.measure.private_aiter import kept_file, open_machine
from tuner.measure.sharing import Watch
from tuner.ops import as_written
from tuner.ops.family import Family, Launcher, Space, TableFamily, Unsupported, available
from tuner.ops.registry import families_on, op_of
from tuner.support.errors import BuildFailed
from tuner.support.files import write_text
from tuner.support.patching import replaced

Result = TypeVar("Result")
_EXHAUSTED = ("OutOfMemoryError", "OutOfResources", "MemoryError")
# What a process meets that has waited for another's build, when that fails.
_UNBUILT = re.compile(r"No module named '(aiter\.jit\.)?module_|module_\w+\.so: cannot open shared object file")
# These do as they are told, so what they raise counts against their caller.
_LIBRARIES = {"torch", "triton", "numpy", "pandas", *sys.stdlib_module_names}
_IDLE_SHARE = 0.2  # of the device's memory
_PASSING_ON = "tuner.support.patching"


def load_triton() -> Thread:
    """Begins a second's work of the first launch on a GPU, which needs no context. That launch reports any error."""
    runtime: Any = import_module("triton.runtime") if torch.cuda.is_available() and find_spec("triton") else None

    def load() -> None:
        with suppress(Exception):
            runtime.cache.triton_key()
        with suppress(Exception):
            _ = runtime.driver.active.utils

    (thread := Thread(target=load, daemon=True)).start()
    return thread


def skip_uncompiled(
    names: Collection[str], launcher: Callable[..., object], args: Sequence[object]
) -> list[Uncompiled]:
    """Calls the launcher without the launches of these kernels that would have to compile, and returns those."""
    found = []

    def note(fn: Any, compile: Mapping[str, str], **_: object) -> bool:
        if fn.name in names:
            found.append(Uncompiled(fn.module, fn.name, compile["specialization_data"]))
        return fn.name in names

    with replaced(import_module("triton.knobs").runtime, "jit_cache_hook", note):
        launcher(*args)
    return found


class DeviceWorker(DeviceCalls):
    def __init__(
        self,
        family_types: Sequence[type[Family]],
        settings: Settings,
        gpu: int,
        served: Mapping[str, str] | None = None,
    ) -> None:
        self._loading = load_triton()
        if torch.cuda.is_available():
            torch.cuda.set_device(gpu)
        self.machine = open_machine(served)
        self.families = families_on(self.machine, family_types)
        self.bench = Bench(self.machine, settings)
        self._watch = None if self.machine.device.kind == "cpu" else Watch(self.machine.device)

    def describe(self) -> Description:
        return Description(self.machine, 1 if self.machine.device.kind == "cpu" else torch.cuda.device_count())

    def probe(self) -> Failed | None:
        def compute() -> Failed | None:
            x = (torch.arange(32 * 32) % 7).view(32, 32).float()  # too small for threads, which would wait for cores
            there = x.to(self.machine.device.kind)
            return (
                None if torch.equal((there @ there).cpu(), x @ x) else Failed(Fault.WRONG, "a plain product is wrong")
            )

        return self.contained(compute)

    def check_timers(self) -> list[TimerCheck] | Failed:
        return self.contained(lambda: timing.check_clocks(self.machine.device))

    def prepare(self, shape: Shape, candidate: Candidate) -> Failed | None:
        return self.contained(lambda: self.bench.prepare(shape, self.bind(shape, candidate)))

    def uncompiled(self, shape: Shape, candidate: Candidate) -> list[Uncompiled] | Failed:
        names = self.families[candidate.family].watched_kernels
        return self.contained(lambda: skip_uncompiled(names, self.bind(shape, candidate), self.bench.case(shape).args))

    def run(self, shape: Shape, candidate: Candidate, best_us: float | None) -> Outcome:
        return self.measured(lambda: self.bench.trial(shape, self.bind(shape, candidate), best_us), decides=False)

    def audit(self, shape: Shape, candidate: Candidate) -> Failed | None:
        return self.contained(lambda: self.bench.audit(shape, self.bind(shape, candidate)))

    def race(self, shape: Shape, candidates: Sequence[Candidate]) -> list[Measured] | Failed:
        return self.measured(lambda: self.bench.race(shape, [self.bind(shape, c) for c in candidates]))

    def listed(self, shape: Shape, name: str, space: Space, seconds: float) -> list[Candidate] | Failed:
        family = self.families[name]
        assert isinstance(family, TableFamily)

        def fastest(candidates: Sequence[Candidate]) -> list[Candidate]:
            """The result is kept, so that a run which is resumed has the same candidates."""
            path = kept_file(shape, list(map(str, candidates)), round(seconds))
            if not path.exists():
                found = self.bench.screen(shape, candidates, partial(family.bind, shape), seconds)
                write_text(path, "\n".join(map(str, found)))
            return list(map(Candidate.parse, path.read_text().split()))

        return self.measured(lambda: family.listed_on_device(shape, space, fastest))

    def bind(self, shape: Shape, candidate: Candidate) -> Launcher:
        if candidate.family not in as_written.FAMILIES:
            return self.families[candidate.family].bind(shape, candidate)
        row = as_written.row_of(candidate, Key(self.machine.device.gfx, self.machine.device.cu_num, shape))
        launcher = op_of(shape).aiter.under_row(row, self.machine.aiter)
        if candidate.family == as_written.BORROWED:
            self._require_obeyed(row, launcher)
        return launcher

    def _require_obeyed(self, row: Row, under_row: Launcher) -> None:
        op, operands = op_of(row.key.shape), self.bench.case(row.key.shape).args
        under_row(*operands)  # which puts its table in force
        with tempfile.NamedTemporaryFile("w", suffix=".csv") as file:
            print(Table(op.table, (row,)).render(), end="", file=file, flush=True)
            ran = op.aiter.launched(row, operands, {op.table.variable: file.name}, available(self.families.values()))
        if not ran.obeys_row:
            raise Unsupported(f"aiter ran {ran.kernel} instead")

    def measured(self, task: Callable[[], Result], decides: bool = True) -> Result | Failed:
        """Does as `contained`, for a task that takes times."""
        return self.contained(partial(self._watch.alone, task, decides) if self._watch else task)

    def contained(self, task: Callable[[], Result]) -> Result | Failed:
        """Returns the result of `task`, or its failure. Raises RestartNeeded where the process is of no further use."""
        self._loading.join()
        result: Result | Failed
        try:
            result = task()
        except Wrong as error:
            result = Failed(Fault.WRONG, str(error), error.rel_err)
        except MemoryViolation as error:
            raise RestartNeeded(Failed(Fault.WRONG, str(error))) from None
        except Exception as error:
            result = failure_of(error)
            if not isinstance(error, Unsupported):
                traceback.print_exc()
        if self.machine.device.kind != "cpu":
            try:
                torch.cuda.synchronize()
                self._release_memory()
            except RuntimeError as error:  # a sticky error: every later call would fail too
                traceback.print_exc()
                raise RestartNeeded(Failed(Fault.CRASHED, headline(error))) from None
        if timing.spoilt_streams:
            raise RestartNeeded(result)
        return result

    def _release_memory(self) -> None:
        """Each graph's pool lingers until this. Giving memory back after every call costs more than a short trial."""
        stats = torch.cuda.memory_stats_as_nested_dict()
        idle = stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"]
        if idle > _IDLE_SHARE * self.machine.device.memory:
            torch.cuda.empty_cache()


def failure_of(error: Exception) -> Failed:
    """`unsupported` is for a refusal, ours by `Unsupported` or any that comes from aiter's code."""
    if isinstance(error, Unsupported):
        return Failed(Fault.UNSUPPORTED, headline(error))
    if isinstance(error, BuildFailed) or _UNBUILT.search(str(error)):
        return Failed(Fault.BUILD_FAILED, headline(error))
    if type(error).__name__ in _EXHAUSTED or "out of memory" in str(error):
        return Failed(Fault.OUT_OF_RESOURCES, headline(error))
    if _is_ours(error):
        return Failed(Fault.INTERNAL_ERROR, f"{type(error).__name__}: {headline(error)}")
    return Failed(Fault.UNSUPPORTED, headline(error))


def _is_ours(error: Exception) -> bool:
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    packages = [module.partition(".")[0] for module in reversed(modules) if module != _PASSING_ON]
    return next((package for package in packages if package not in _LIBRARIES), "") == "tuner"


def headline(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    # Triton's compile errors quote the source first and give the cause last.
    return (lines[-1] if lines[0].startswith("at ") else lines[0])[:300]
