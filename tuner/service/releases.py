"""Numbered sets of tables that never change, and two links: `current` and `previous`."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from tuner.deploy.files import write_deployment
from tuner.deploy.overlay import make_overlay
from tuner.deploy.server import Server
from tuner.support.errors import InputError
from tuner.support.files import read_text, write_text
from tuner.tables import manifest
from tuner.tables.built_modules import copy_modules, read_modules
from tuner.tables.directory import Tuned
from tuner.tables.writing import write_tuned

CURRENT, PREVIOUS = "current", "previous"
_HOLD, _SWITCH = "rolled-back", ".switching"
_KEPT = 5  # a running server may still read one that has been replaced


def current_release(root: Path) -> str | None:
    return os.readlink(root / CURRENT) if (root / CURRENT).is_symlink() else None


@contextmanager
def locked(root: Path) -> Iterator[None]:
    """Has to be held by whoever changes the links or the hold, or writes down what they are.

    It first completes a switch that was cut off.
    """
    with FileLock(root / ".releases.lock"):
        _complete_switch(root)
        yield


def published(root: Path) -> Tuned:
    """Returns the current release, or nothing where there has been none. Raises InputError for one that was deleted."""
    release = current_release(root)
    if release and not (root / release / manifest.FILE_NAME).is_file():
        raise InputError(
            f"{root / release}: the current release has been deleted, so the next would lack its rows. Restore it, "
            f"run rollback, or delete the link {root / CURRENT} to start again from the logs"
        )
    return Tuned.read((root / CURRENT).resolve())


def is_held(root: Path) -> bool:
    """Tells whether a rollback is in force."""
    return (root / _HOLD).exists()


def publish(root: Path, tuned: Tuned, server: Server, base: str | None) -> bool:
    """Makes a release and switches to it, unless there was a rollback since `base` was current.

    A reader of `current` sees the old set or the new one, whole.
    """
    with locked(root):
        if is_held(root) or current_release(root) != base:
            return False
        numbers = sorted(int(path.name) for path in root.glob("releases/*") if path.name.isdecimal())
        release = f"releases/{max(numbers, default=0) + 1}"
        write_tuned(root / release, tuned)
        copy_modules(root / release, make_overlay(tuned, server).builds.ours.values())
        write_deployment(root / release, replace(tuned, modules=read_modules(root / release)), server)
        before = _switch(root, release)
        for old in {f"releases/{number}" for number in numbers[:-_KEPT]} - {before}:
            shutil.rmtree(root / old)
    return True


def roll_back(root: Path) -> str:
    """Swaps the two links, holds them there, and returns the release that is now current."""
    if not ((root / PREVIOUS).is_symlink() or (root / _SWITCH).exists()):
        raise InputError(
            f"{root}: no previous release here; name the out directory of a job that serve has published twice"
        )
    with locked(root):
        release = os.readlink(root / PREVIOUS)
        if not (root / release / manifest.FILE_NAME).is_file():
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
    """Two links cannot change in one step, so where both are to lead is written down first."""
    before = current_release(root)
    write_text(root / _SWITCH, json.dumps({CURRENT: release, PREVIOUS: before}))
    _complete_switch(root)
    return before


def _complete_switch(root: Path) -> None:
    if not (root / _SWITCH).is_file():
        return
    for name, target in json.loads(read_text(root / _SWITCH)).items():
        if target:
            draft = root / f".{name}.link"
            draft.unlink(missing_ok=True)
            draft.symlink_to(target)
            draft.replace(root / name)
    (root / _SWITCH).unlink()
