"""Watches the lock files under which aiter builds its modules, from inside a worker.

Every release builds under a `FileBaton`, whatever the operation, so this needs no list of modules.
"""

import os
import re
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum, auto
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import psutil

from tuner.support.errors import BuildFailed

_POLL_S = 0.5
_QUIET_S = 600.0  # after which a builder that we cannot see counts as gone; one CK source takes minutes to compile


class LockStage(Enum):
    WAITING = auto()
    HOLDING = auto()
    DONE = auto()


class LockEvent(NamedTuple):
    lock: Path
    step: LockStage
    failure: str = ""  # of the build that is done


def module_of(lock: Path) -> str:
    """Returns the module that is built under this lock. Empty for aiter's other locks."""
    return lock.name.removeprefix("lock_") if lock.name.startswith("lock_") else ""


def owner_of(lock: Path) -> int | None:
    """Returns the process that has signed the lock, if that was on this host."""
    with suppress(OSError, ValueError):
        pid, host = lock.read_text().split()
        return int(pid) if host == socket.gethostname() else None
    return None


class LockWatcher:
    """This is an import hook that makes aiter's FileBaton report each step, and keeps it from waiting for the dead."""

    def __init__(self, tell: Callable[[LockEvent], None]) -> None:
        self._tell = tell
        self.failures: dict[Path, str] = {}  # builds that are not to be tried again

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        # aiter imports the one file under both names.
        if name not in ("file_baton", "aiter.jit.utils.file_baton"):
            return None
        spec, watch = PathFinder.find_spec(name, path), self._watch

        class Loader(SourceFileLoader):
            def exec_module(self, module: ModuleType) -> None:
                super().exec_module(module)
                if hasattr(module, "FileBaton"):
                    vars(module)["FileBaton"] = watch(module.FileBaton)

        if spec and spec.origin:
            spec.loader = Loader(name, spec.origin)
        return spec

    def _watch(self, original: Any) -> type:
        tell, failures = self._tell, self.failures

        class FileBaton(original):  # type: ignore[misc]
            def try_acquire(self) -> bool:
                self.lock = lock = Path(self.lock_file_path)
                if lock in failures:
                    raise BuildFailed(failures[lock])
                if (owner := owner_of(lock)) and not _is_running(owner):
                    lock.unlink(missing_ok=True)
                if not super().try_acquire():
                    return False
                if not lock.stat().st_size:  # newer releases sign it themselves, in this form
                    lock.write_text(f"{os.getpid()}\n{socket.gethostname()}\n")
                self.earlier_error = sys.exc_info()[1]
                tell(LockEvent(lock, LockStage.HOLDING))
                return True

            def wait(self) -> bool:
                tell(LockEvent(self.lock, LockStage.WAITING))
                try:
                    _await_release(self.lock)
                finally:
                    tell(LockEvent(self.lock, LockStage.DONE))
                return True

            def release(self) -> None:
                # aiter calls this from a `finally`, so an exception that was not there before is the build's.
                error, failure = sys.exc_info()[1], ""
                if error and error is not self.earlier_error and module_of(self.lock):
                    failure = f"aiter could not build {module_of(self.lock)}: {_cause(error)}"
                super().release()
                tell(LockEvent(self.lock, LockStage.DONE, failure))
                if failure:
                    raise BuildFailed(failure)  # older releases would raise SystemExit

        return FileBaton


def _cause(error: BaseException) -> str:
    """Returns the compiler's first complaint, or else the error's first line."""
    complaint = re.search(r"\berror: .*", f"{error}\n{error.__cause__ or ''}")
    return complaint[0] if complaint else f"{type(error).__name__}: {error}".splitlines()[0]


def _await_release(lock: Path) -> None:
    while lock.exists():
        if not _has_builder(lock) and lock.exists():
            raise BuildFailed(f"nothing is building under aiter's lock {lock}; delete that file")
        time.sleep(_POLL_S)


def _has_builder(lock: Path) -> bool:
    if owner := owner_of(lock):
        return _is_running(owner)
    for path in (lock, lock.parent / module_of(lock) / "build"):  # all that shows of one on another host
        with suppress(OSError):
            if time.time() - path.stat().st_mtime < _QUIET_S:
                return True
    opened = (file.path for process in psutil.process_iter(["open_files"]) for file in process.info["open_files"] or ())
    return str(lock.resolve()) in opened


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
