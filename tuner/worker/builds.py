"""What the coordinator knows of the aiter modules that a worker is building or waiting for."""

import logging
import time
from contextlib import suppress
from pathlib import Path

from tuner import run_log
from tuner.worker.locks import LockEvent, Step, module_of, owner_of

log = logging.getLogger(__name__)


class Builds:
    """One worker's locks. Workers that share `failures` try a build that fails only once."""

    def __init__(self, failures: dict[Path, str]) -> None:
        self.failures = failures
        self._open: dict[Path, tuple[Step, float]] = {}

    @property
    def seconds(self) -> float | None:
        """For how long the worker has been at its present lock, if it is at one."""
        return max((time.monotonic() - since for _, since in self._open.values()), default=None)

    def note(self, event: LockEvent) -> None:
        module = module_of(event.lock)
        if event.step is not Step.DONE:
            self._open[event.lock] = (event.step, time.monotonic())
            if module and event.step is Step.HOLDING:
                log.info("building aiter's %s; this is done once, and can take minutes", module)
            elif module:
                log.info("waiting for another process to build aiter's %s", module)
            return
        step, since = self._open.pop(event.lock, (Step.DONE, 0.0))
        if event.failure:
            self.failures[event.lock] = event.failure
            log.warning("%s; the compiler's output is in %s", event.failure, run_log.FILE_NAME)
        elif module and step is Step.HOLDING:
            log.info("built %s in %.0f s", module, time.monotonic() - since)

    def give_up(self, limit_s: float) -> str:
        """Marks the present build as failed, and says why."""
        lock = next(iter(self._open))
        self.failures[lock] = f"aiter's build under {lock} did not end in {limit_s:g} s"
        return self.failures[lock]

    def remove_locks(self, pid: int) -> None:
        """Those that a worker held when it died. Until v0.1.18 they block every later process, servers too."""
        for lock in self._open:
            if owner_of(lock) == pid:
                with suppress(OSError):
                    lock.unlink()
                    log.debug("removed %s, which process %d held", lock, pid)
        self._open.clear()
