"""Follows log files as they grow, rotate and are truncated."""

import hashlib
import os
from collections.abc import Collection
from glob import glob
from pathlib import Path

from tuner.support.errors import InputError
from tuner.workload.logs import LogReader, without_probes
from tuner.workload.requests import Request

_ROTATED = ("", ".[0-9]*", "-[0-9]*")  # server.log, server.log.1, server.log-20260101.gz
_MARK_BYTES = 256

Positions = dict[str, tuple[int, str]]  # by inode: the bytes read, and a digest of the last of them


def log_files(pattern: str) -> list[Path]:
    """Returns the plain files that match, and their rotated forms.

    Reading a FIFO would block, and take its reader's lines.
    """
    return [Path(name) for tail in _ROTATED for name in glob(pattern + tail) if os.path.isfile(name)]


def new_lookups(
    patterns: Collection[str], positions: Positions, is_last: bool
) -> tuple[list[Request], Positions, list[str]]:
    """Returns the lookups past `positions`, the new positions, and what could not be read.

    A file that is not what it was is read again, which adds no shape twice. A last line without its newline is read
    only if this look `is_last`.
    """
    reader, reached = LogReader(is_strict=True), {}
    troubles = [f"follow matches no file: {pattern}" for pattern in patterns if not log_files(pattern)]
    for path in sorted({path for pattern in patterns for path in log_files(pattern)}):
        try:
            stat = path.stat()
            start, mark = positions.get(identity := f"{stat.st_dev}:{stat.st_ino}", (0, ""))
            start = start if mark == _mark(path, start) else 0
            if stat.st_size > start:
                start = reader.read(path, 0 if path.suffix == ".gz" else start, to_the_end=is_last)
            reached[identity] = (start, _mark(path, start))
        except FileNotFoundError:
            pass  # rotated just now; its new name is found next time
        except (OSError, InputError) as error:
            troubles.append(str(error))
    return [request.as_wanted() for request in without_probes(reader.requests)], reached, troubles


def _mark(path: Path, end: int) -> str:
    with path.open("rb") as file:
        file.seek(max(end - _MARK_BYTES, 0))
        return hashlib.sha256(file.read(min(end, _MARK_BYTES))).hexdigest()[:16]
