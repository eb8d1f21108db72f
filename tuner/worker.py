"""An object that lives in a process of its own, which is started again whenever it dies."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from threading import Event
from typing import IO, Any, Concatenate, Generic, ParamSpec, TypeVar

import psutil

from tuner.errors import SetupError
from tuner.outcomes import Failed, Fault

_START_LIMIT_S = 600.0
_BUILD_LIMIT_S = 3600.0
_POLL_S = 0.1
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[3:]; from tuner.worker import serve; serve()"
# Linux ties a child's death signal to the thread that started it, so that thread has to last.
_STARTER = ThreadPoolExecutor(1)


Served = TypeVar("Served")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Tainted(Exception):
    """A failure after which the process must not be used again."""

    def __init__(self, failure: Failed) -> None:
        super().__init__(failure)
        self.failure = failure


@dataclass(frozen=True)
class LazyFactory:
    """A class or function, named so that only the worker has to import its module."""

    module: str
    name: str

    def __call__(self, *args: object) -> object:
        return getattr(import_module(self.module), self.name)(*args)


class Worker(Generic[Served]):
    """A process that holds one object. `Served` is a protocol of that object, which the caller need not import."""

    # Set anew for each process.
    _is_ready: bool
    _log: IO[bytes]

    def __init__(self, factory: Callable[[], object], env: Mapping[str, str], cancelled: Event) -> None:
        self._factory, self._env, self._cancelled = factory, dict(env), cancelled
        self._process: subprocess.Popen[bytes] | None = None

    def call(
        self,
        timeout: float,
        method: Callable[Concatenate[Served, Arguments], Result],
        *args: Arguments.args,
        **options: Arguments.kwargs,
    ) -> Result | Failed:
        """The result of the object's method of that name, or Failed if the process dies or hangs over it."""
        try:
            if self._process is None or self._process.poll() is not None:
                self.spawn()
            if not self._is_ready and isinstance(reply := self._exchange(None, _START_LIMIT_S), Tainted):
                raise SetupError(f"a worker process did not start: {reply.failure.detail}")
            self._is_ready = True
            self._log.truncate(0)
            result: Result | Tainted = self._exchange((method.__name__, args, options), timeout)
        except BaseException:
            self.close()
            raise
        if isinstance(result, Tainted):
            self.close()
            return result.failure
        return result

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            self._connection.close()
            self._log.close()

    def spawn(self) -> None:
        """Start the process without waiting for it."""
        self.close()
        self._is_ready = False
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (lives as long as the process)
        command = [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno()), str(os.getpid()), *sys.path]
        self._process = _STARTER.submit(
            lambda: subprocess.Popen(
                command,
                env=self._env,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,  # Ctrl-C is for the coordinator
            )
        ).result()
        theirs.close()
        with suppress(ConnectionError):
            self._connection.send(self._factory)

    def _exchange(self, message: object, timeout: float) -> Any:
        assert self._process
        started = time.monotonic()
        deadline, built = started + timeout, 0.0
        with suppress(EOFError, ConnectionError):
            self._connection.send(message)
            while not self._connection.poll(_POLL_S):
                if self._cancelled.is_set():
                    raise CancelledError
                if self._process.poll() is not None:
                    raise EOFError
                if (now := time.monotonic()) > deadline:
                    # aiter compiles a module for minutes at its first call. That is no hang.
                    before, built = built, self._seconds_in_compilers()
                    if built < before + timeout / 4 or now > started + _BUILD_LIMIT_S:
                        return Tainted(Failed(Fault.TIMED_OUT, f"no answer in {timeout:g} s"))
                    deadline = now + timeout
            return self._connection.recv()
        return Tainted(Failed(Fault.CRASHED, self._last_words()))

    def _seconds_in_compilers(self) -> float:
        assert self._process
        seconds = 0.0
        with suppress(psutil.Error):
            worker = psutil.Process(self._process.pid)
            seconds = sum(worker.cpu_times()[2:4])
            for child in worker.children(recursive=True):
                with suppress(psutil.Error):
                    seconds += sum(child.cpu_times()[:4])
        return seconds

    def _last_words(self) -> str:
        assert self._process
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)
        code = self._process.returncode or 0
        self._log.seek(max(os.fstat(self._log.fileno()).st_size - 400, 0))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        cause = signal.strsignal(-code) if code < 0 else None
        return ": ".join([cause or f"exit code {code}", *lines[-1:]])


def serve() -> None:
    """The worker process's main function."""
    pr_set_pdeathsig = 1
    ctypes.CDLL(None).prctl(pr_set_pdeathsig, signal.SIGKILL)
    if os.getppid() != int(sys.argv[2]):
        return
    connection = Connection(int(sys.argv[1]))
    target = connection.recv()()
    connection.send(connection.recv())  # tells the parent that the object is made
    while True:
        method, args, options = connection.recv()
        try:
            connection.send(getattr(target, method)(*args, **options))
        except Tainted as tainted:
            connection.send(tainted)
