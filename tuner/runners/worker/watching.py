"""What the coordinator learns of a worker as it runs: the modules that it builds or waits for, and what it prints."""

import logging
import os
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tuner.runners.worker.locks import LockEvent, LockStage, module_of, owner_of
from tuner.support import run_log

log = logging.getLogger(__name__)
_MOST_BYTES = 2**15  # from each end of what one call prints
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class Builds:
    """These are one worker's locks. Workers that share `failures` try a build that fails only once."""

    def __init__(self, failures: dict[Path, str]) -> None:
        self.failures = failures
        self._open: dict[Path, tuple[LockStage, float]] = {}

    @property
    def seconds(self) -> float | None:
        """Says for how long the worker has been at its present lock, if it is at one."""
        return max((time.monotonic() - since for _, since in self._open.values()), default=None)

    def note(self, event: LockEvent) -> None:
        module = module_of(event.lock)
        if event.step is not LockStage.DONE:
            self._open[event.lock] = (event.step, time.monotonic())
            if module and event.step is LockStage.HOLDING:
                log.info("building aiter's %s; this is done once, and can take minutes", module)
            elif module:
                log.info("waiting for another process to build aiter's %s", module)
            return
        step, since = self._open.pop(event.lock, (LockStage.DONE, 0.0))
        if event.failure:
            self.failures[event.lock] = event.failure
            log.warning("%s; the compiler's output is in %s", event.failure, run_log.FILE_NAME)
        elif module and step is LockStage.HOLDING:
            log.info("built %s in %.0f s", module, time.monotonic() - since)

    def give_up(self, limit_s: float) -> str:
        """Marks the present build as failed, and says why."""
        lock = next(iter(self._open))
        self.failures[lock] = f"aiter's build under {lock} did not end in {limit_s:g} s"
        return self.failures[lock]

    def remove_locks(self, pid: int) -> None:
        """Returns those that a worker held when it died. Until v0.1.18 they block every later process, servers too."""
        for lock in self._open:
            if owner_of(lock) == pid:
                with suppress(OSError):
                    lock.unlink()
                    log.debug("removed %s, which process %d held", lock, pid)
        self._open.clear()


class WorkerOutput:
    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (lives as long as the process)
        self._passed_on = 0
        self.last_line = ""

    def pass_on(self, heading: str) -> None:
        """Logs what is new. Of a flood, only the beginning and the end."""
        descriptor, start = self.file.fileno(), self._passed_on
        self._passed_on = end = os.fstat(descriptor).st_size
        if (left_out := end - start - 2 * _MOST_BYTES) > 0:
            head, tail = (os.pread(descriptor, _MOST_BYTES, offset) for offset in (start, end - _MOST_BYTES))
            printed = b"%b\n[%d bytes left out]\n%b" % (head, left_out, tail)
        else:
            printed = os.pread(descriptor, max(end - start, 0), start)
        if text := _COLOUR.sub("", printed.decode(errors="replace")).strip():
            log.debug("%s:\n%s", heading, text)
            # What faulthandler adds to a crash says where it was, and the line before it why.
            self.last_line = text.partition("Fatal Python error")[0].strip().rpartition("\n")[2][-400:]

    def clear(self) -> None:
        self.file.truncate(0)
        self.file.seek(0)  # the process shares this position
        self._passed_on, self.last_line = 0, ""
