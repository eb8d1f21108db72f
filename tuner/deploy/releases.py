"""Numbered sets of tables that never change, and two links: `current` and `previous`."""

import os
import shutil
from pathlib import Path

from filelock import FileLock

from tuner.aiter.tree import AiterTree
from tuner.deploy.files import write_deployment
from tuner.errors import InputError
from tuner.store.directory import Tuned
from tuner.store.writing import write_tuned

CURRENT, PREVIOUS = "current", "previous"
_KEPT = 5  # a running server may still read one that has been replaced


def current_release(root: Path) -> str | None:
    return os.readlink(root / CURRENT) if (root / CURRENT).is_symlink() else None


def publish(root: Path, tuned: Tuned, tree: AiterTree | None) -> None:
    """Makes a release and switches to it. A reader of `current` sees the old set or the new one, whole."""
    with FileLock(root / ".releases.lock"):
        numbers = sorted(int(path.name) for path in root.glob("releases/*") if path.name.isdecimal())
        release = f"releases/{max(numbers, default=0) + 1}"
        write_tuned(root / release, tuned)
        write_deployment(root / release, tuned, tree)
        before = _switch(root, release)
        for old in {f"releases/{number}" for number in numbers[:-_KEPT]} - {before}:
            shutil.rmtree(root / old)


def roll_back(root: Path) -> str:
    """Swaps the two links, and returns the release that is now current."""
    if not (root / PREVIOUS).is_symlink():
        raise InputError(
            f"{root}: no previous release here; name the out directory of a job that serve has published twice"
        )
    with FileLock(root / ".releases.lock"):
        release = os.readlink(root / PREVIOUS)
        _switch(root, release)
    return release


def _switch(root: Path, release: str) -> str | None:
    before = current_release(root)
    for name, target in ((PREVIOUS, before), (CURRENT, release)):
        if target:
            draft = root / f".{name}.link"
            draft.unlink(missing_ok=True)
            draft.symlink_to(target)
            draft.replace(root / name)
    return before
