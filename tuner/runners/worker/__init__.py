"""An object that lives in a process of its own, which is started again whenever it dies."""

import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from multiprocessing import Pipe
from pathlib import Path
from threading import Event
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import psutil

from tuner.core.candidate import Candidate
from tuner.core.outcomes import Failed, Fault
from tuner.core.shape import Shape
from tuner.measure.interface import RestartNeeded
from tuner.runners.worker.locks import LockEvent
from tuner.runners.worker.watching import Builds, WorkerOutput
from tuner.support.errors import SetupError

_START_LIMIT_S = 600.0
_BUILD_LIMIT_S = 3600.0
_DYING_LIMIT_S = 30.0
_POLL_S = 0.1
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[3:]; from tuner.runners.worker.child import serve; serve()"
# Linux ties a child's death signal to the thread that started it, so that thread has to last.
_STARTER = ThreadPoolExecutor(1)

log = logging.getLogger(__name__)

Served = TypeVar("Served")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class LazyFactory:
    """This is a class or function, named so that only the worker has to import its module."""

    module: str
    name: str

    def __call__(self, *args: object) -> object:
        return getattr(import_module(self.module), self.name)(*args)


class Worker(Generic[Served]):
    """This is a process that holds one object.

    `Served` is a protocol of that object, which the caller need not import.
    """

    # Set anew for each process.
    _is_ready: bool
    _output: WorkerOutput

    def __init__(
        self,
        factory: Callable[[], object],
        env: Mapping[str, str],
        cancelled: Event,
        failed_builds: dict[Path, str] | None = None,
    ) -> None:
        self._factory, self._env, self._cancelled = factory, dict(env), cancelled
        self._builds = Builds({} if failed_builds is None else failed_builds)
        self._process: subprocess.Popen[bytes] | None = None
        self._task = "start-up"
        self.has_survivor = False  # whether a process of its outlived SIGKILL, as one that is stuck in a driver does

    def call(
        self,
        timeout: float,
        method: Callable[Concatenate[Served, Arguments], Result],
        *args: Arguments.args,
        **options: Arguments.kwargs,
    ) -> Result | Failed:
        """Returns the result of the object's method of that name, or Failed if the process dies or hangs over it."""
        try:
            if self._process is None or self._process.poll() is not None:
                self.spawn()
            if not self._is_ready and isinstance(reply := self._exchange(None, _START_LIMIT_S), RestartNeeded):
                raise SetupError(f"a worker process did not start: {reply.result}")
            self._is_ready = True
            self._output.clear()
            # Not the other arguments, which can hold the whole environment.
            self._task = " ".join([method.__name__, *(str(arg) for arg in args if isinstance(arg, Shape | Candidate))])
            result: Any = self._exchange((method.__name__, args, options, dict(self._builds.failures)), timeout)
        except BaseException:
            self.close()
            raise
        if isinstance(result, RestartNeeded):
            self.close()
            result = result.result
        if isinstance(result, Failed):
            log.debug("%s: %s", self._task, result)
        answer: Result | Failed = result
        return answer

    def close(self) -> None:
        process = self._process
        if not process:
            return
        if self._builds.seconds is not None:  # ninja starts each compiler in a process group of its own
            for child in self._children():
                with suppress(psutil.Error):
                    child.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        try:
            process.wait(_DYING_LIMIT_S)
        except subprocess.TimeoutExpired:
            self.has_survivor = True
            log.warning("process %d outlives SIGKILL, and is left behind; its GPU may need a reset", process.pid)
        else:
            with suppress(EOFError, OSError):
                while self._connection.poll():  # it may have taken a lock in its last moment
                    if isinstance(message := self._connection.recv(), LockEvent):
                        self._builds.note(message)
        self._builds.remove_locks(process.pid)
        self._pass_output_on()
        self._process = None
        self._connection.close()
        self._output.file.close()

    def spawn(self) -> None:
        """Start the process without waiting for it."""
        self.close()
        self._is_ready, self._task, self._output = False, "start-up", WorkerOutput()
        self._connection, theirs = Pipe()
        command = [sys.executable, "-u", "-c", _BOOTSTRAP, str(theirs.fileno()), str(os.getpid()), *sys.path]
        self._process = _STARTER.submit(
            lambda: subprocess.Popen(
                command,
                env=self._env,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output.file,
                stderr=self._output.file,
                start_new_session=True,  # Ctrl-C is for the coordinator
            )
        ).result()
        theirs.close()
        with suppress(ConnectionError):
            self._connection.send(self._factory)

    def _exchange(self, message: object, timeout: float) -> Any:
        with suppress(EOFError, ConnectionError):
            self._connection.send(message)
            while not (failure := self._await_message(timeout)):
                reply = self._connection.recv()
                self._pass_output_on()
                if not isinstance(reply, LockEvent):
                    return reply
                self._builds.note(reply)
            return RestartNeeded(failure)
        return RestartNeeded(Failed(Fault.CRASHED, self._last_words()))

    def _await_message(self, timeout: float) -> Failed | None:
        """Returns none once there is one. Time that goes into building or compiling is no hang."""
        assert self._process
        started = time.monotonic()
        deadline, compiled_s = started + timeout, 0.0
        while not self._connection.poll(_POLL_S):
            if self._cancelled.is_set():
                raise CancelledError
            if self._process.poll() is not None:
                raise EOFError
            if (building_s := self._builds.seconds) is not None:
                if building_s > _BUILD_LIMIT_S:
                    return Failed(Fault.BUILD_FAILED, self._builds.give_up(_BUILD_LIMIT_S))
            elif (now := time.monotonic()) > deadline:
                before, compiled_s = compiled_s, self._seconds_in_compilers()
                if compiled_s < before + timeout / 4 or now > started + _BUILD_LIMIT_S:
                    return Failed(Fault.TIMED_OUT, f"no answer in {timeout:g} s")
                deadline = now + timeout
        return None

    def _children(self) -> list[psutil.Process]:
        assert self._process
        with suppress(psutil.Error):
            return psutil.Process(self._process.pid).children(recursive=True)
        return []

    def _seconds_in_compilers(self) -> float:
        assert self._process
        seconds = 0.0
        with suppress(psutil.Error):
            seconds = sum(psutil.Process(self._process.pid).cpu_times()[2:4])
        for child in self._children():
            with suppress(psutil.Error):
                seconds += sum(child.cpu_times()[:4])
        return seconds

    def _pass_output_on(self) -> None:
        assert self._process
        self._output.pass_on(f"process {self._process.pid} printed, in {self._task}")

    def _last_words(self) -> str:
        assert self._process
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)  # after an exception, Python takes its time to unload torch
        code = self._process.returncode or 0
        self._pass_output_on()
        cause = signal.strsignal(-code) if code < 0 else None
        return ": ".join(filter(None, [cause or f"exit code {code}", self._output.last_line]))
