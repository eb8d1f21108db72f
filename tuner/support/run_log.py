"""run.log: all that a run logged, its workers' output among it. What is logged at DEBUG goes only there."""

import logging
import re
import shlex
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from logging.handlers import RotatingFileHandler
from pathlib import Path

from tuner import __version__
from tuner.support.errors import InputError

FILE_NAME = "run.log"
MOST_BYTES = 4 * 2**20  # of the file, and again of run.log.1, to which it moves when it is full
_FORMAT = logging.Formatter("%(asctime)s %(levelname)s tuner: %(message)s")
_OUR_LINE = re.compile(rb"[\d-]{10} [\d:,]{12} [A-Z]+ tuner: ")
_MOST_KEPT = 500

log = logging.getLogger("tuner")


class Backlog(logging.Handler):
    """Keeps the latest records of a process that has no run.log, or none yet."""

    def __init__(self) -> None:
        super().__init__()
        self._records: deque[logging.LogRecord] = deque(maxlen=_MOST_KEPT)
        self.written_to: Path | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self._records.append(record)

    def take(self) -> list[logging.LogRecord]:
        self.acquire()
        records, self._records = self._records, deque(maxlen=_MOST_KEPT)
        self.release()
        return list(records)


class _File(RotatingFileHandler):
    def __init__(self, path: Path) -> None:
        super().__init__(path, "a", MOST_BYTES, backupCount=1, encoding="utf-8", delay=True, errors="backslashreplace")
        self.setFormatter(_FORMAT)

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk or a read-only directory costs the log, and not the run."""


@contextmanager
def run_log(directory: Path) -> Iterator[None]:
    """Appends to the directory's run.log, beginning with what a Backlog has kept."""
    path = directory / FILE_NAME
    if _is_foreign(path):
        log.warning("%s is not ours, so this run's log is in state/", path)
        path = directory / "state" / FILE_NAME
    is_new, file, level = not path.exists(), _File(path), log.level
    backlogs = [handler for handler in log.handlers if isinstance(handler, Backlog)]
    for backlog in backlogs:
        log.removeHandler(backlog)
        for record in backlog.take():
            file.handle(record)
    log.setLevel(logging.DEBUG)
    log.addHandler(file)
    log.debug(
        "aiter-tuner %s %s", __version__, shlex.join(takewhile("--".__ne__, sys.argv[1:]))
    )  # a server's flags hold keys
    try:
        yield
    except InputError:
        if is_new:  # a run that was refused leaves nothing behind
            path.unlink(missing_ok=True)
        raise
    except Exception:
        log.debug("the run ended in an error", exc_info=True)
        raise
    finally:
        log.removeHandler(file)
        log.setLevel(level)
        with suppress(OSError):
            file.close()
        for backlog in backlogs:
            backlog.written_to = path


def _is_foreign(path: Path) -> bool:
    """Tells whether something else has this name, such as a server's log that the run reads."""
    if not path.is_file():
        return path.exists()
    with path.open("rb") as file:
        start = file.read(100)
    return bool(start) and not _OUR_LINE.match(start)
