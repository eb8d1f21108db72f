"""Numbered sets of tables that never change, and two links: `current` and `previous`."""

import os
import shutil
from pathlib import Path

from filelock import FileLock

from tuner.aiter.tree import AiterTree
from tuner.deploy.files import ENV_FILE, write_deployment
from tuner.errors import InputError
from tuner.files import write_text
from tuner.store.directory import Tuned
from tuner.store.writing import write_tuned

CURRENT, PREVIOUS = "current", "previous"
_HOLD = "rolled-back"
_KEPT = 5  # a running server may still read one that has been replaced


def current_release(root: Path) -> str | None:
    return os.readlink(root / CURRENT) if (root / CURRENT).is_symlink() else None


def locked(root: Path) -> FileLock:
    """Has to be held by whoever changes the links or the hold, or writes down what they are."""
    return FileLock(root / ".releases.lock")


def is_held(root: Path) -> bool:
    """Whether a rollback is in force."""
    return (root / _HOLD).exists()


def publish(root: Path, tuned: Tuned, tree: AiterTree | None, base: str | None) -> bool:
    """Makes a release and switches to it, unless there was a rollback since `base` was current.

    A reader of `current` sees the old set or the new one, whole.
    """
    with locked(root):
        if is_held(root) or current_release(root) != base:
            return False
        numbers = sorted(int(path.name) for path in root.glob("releases/*") if path.name.isdecimal())
        release = f"releases/{max(numbers, default=0) + 1}"
        write_tuned(root / release, tuned)
        write_deployment(root / release, tuned, tree)
        before = _switch(root, release)
        for old in {f"releases/{number}" for number in numbers[:-_KEPT]} - {before}:
            shutil.rmtree(root / old)
    return True


def roll_back(root: Path) -> str:
    """Swaps the two links, holds them there, and returns the release that is now current."""
    if not (root / PREVIOUS).is_symlink():
        raise InputError(
            f"{root}: no previous release here; name the out directory of a job that serve has published twice"
        )
    with locked(root):
        release = os.readlink(root / PREVIOUS)
        if not (root / release / ENV_FILE).is_file():  # it is written last
            raise InputError(f"{root / release}: the previous release has been deleted, so nothing was changed")
        write_text(root / _HOLD, "Nothing is published until: aiter-tuner rollback DIR --lift\n")
        _switch(root, release)
    return release


def lift_hold(root: Path) -> None:
    if not is_held(root):
        raise InputError(f"{root}: no rollback is in force here")
    with locked(root):
        (root / _HOLD).unlink(missing_ok=True)


def _switch(root: Path, release: str) -> str | None:
    before = current_release(root)
    for name, target in ((PREVIOUS, before), (CURRENT, release)):
        if target:
            draft = root / f".{name}.link"
            draft.unlink(missing_ok=True)
            draft.symlink_to(target)
            draft.replace(root / name)
    return before
