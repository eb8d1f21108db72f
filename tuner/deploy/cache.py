"""The folders that we keep for servers in the user's cache, and their removal once they are old and out of use.

This file is copied into deploy/ and runs in the server's Python, so it needs only the standard library.
"""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

OVERLAYS, MODULES = "overlays", "served"
KEPT = 8  # of each kind, beside those in use
_NAME = "[0-9a-f]" * 16  # see jit.short_digest
_LOCK = ".lock"


@contextmanager
def locked(cache: Path) -> Iterator[None]:
    """Has to be held by whoever makes, takes up or removes a folder, so that ranks which start at once take turns."""
    cache.mkdir(parents=True, exist_ok=True)
    with _lock(cache, fcntl.LOCK_EX):
        yield


def take_up(folder: Path) -> IO[bytes]:
    """Keeps the folder for as long as any process has the returned file open, and removes old ones beside it."""
    held = _lock(folder, fcntl.LOCK_SH)
    os.utime(folder)
    others = sorted(set(folder.parent.glob(_NAME)) - {folder}, key=lambda other: -other.stat().st_mtime_ns)
    if old := others[KEPT - 1 :]:
        named = _all_environments()  # of servers that hold no file: those under env.sh, and daemons
        for other in old:
            with suppress(OSError), _lock(other, fcntl.LOCK_EX | fcntl.LOCK_NB):
                if os.fsencode(other) not in named:
                    shutil.rmtree(other)
    return held


def _lock(folder: Path, kind: int) -> IO[bytes]:
    file = (folder / _LOCK).open("a+b")
    try:
        fcntl.flock(file, kind)
    except OSError:
        file.close()
        raise
    return file


def _all_environments() -> bytes:
    found = []
    for process in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            found.append(Path("/proc", process, "environ").read_bytes())
    return b"".join(found)
