"""The tuning state on disk: an Optuna journal that takes each trial in one write, as it ends."""

import json
import logging
import os
from pathlib import Path
from typing import Any

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial

from tuner.support.errors import InputError
from tuner.support.files import named_in_errors, read_text, write_text

FORMAT_VERSION = 1

optuna.logging.set_verbosity(optuna.logging.WARNING)


class _NoLock:
    """The run holds the whole directory. Optuna's lock file would outlive a killed run and stall the next."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


class _JournalFile(JournalFileBackend):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path), _NoLock())  # type: ignore[arg-type]
        self._path = path

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with named_in_errors(self._path):
            super().append_logs(logs)


class Journal:
    def __init__(self, directory: Path) -> None:
        version, log = directory / "format", directory / "journal.log"
        if not version.exists():
            write_text(version, f"{FORMAT_VERSION}\n")
        if (found := read_text(version).strip()) != str(FORMAT_VERSION):
            raise InputError(
                f"{version}: state format {found[:20]} is from a newer aiter-tuner; upgrade, or use another --out"
            )
        if log.exists():
            _cut_damaged_end(log)
        try:
            self._storage = JournalStorage(_JournalFile(log))
        except (ValueError, KeyError, TypeError, AssertionError) as error:
            raise InputError(f"{log}: damaged ({error}); move it away to tune afresh, the tables are kept") from None
        self._studies = {study.study_name: study for study in self._storage.get_all_studies()}

    def open(self, name: str) -> "StoredStudy":
        if stored := self._studies.get(name):
            return StoredStudy(self._storage, stored._study_id)
        return StoredStudy(self._storage, self._storage.create_new_study([optuna.study.StudyDirection.MINIMIZE], name))


def _cut_damaged_end(path: Path) -> None:
    """Removes what follows the last record, which the next write would run into. Whole lines are kept beside it."""
    *lines, _ = path.read_bytes().split(b"\n")  # a killed run or a full disk can leave half a line
    garbage: list[bytes] = []
    while lines and not _is_record(lines[-1]):
        garbage.insert(0, lines.pop() + b"\n")
    if garbage:
        with (kept := path.with_suffix(".damaged")).open("ab") as file:
            file.writelines(garbage)
        logging.getLogger(__name__).warning(
            "%s: its last %d lines are no records; moved to %s", path, len(garbage), kept
        )
    os.truncate(path, sum(map(len, lines)) + len(lines))


def _is_record(line: bytes) -> bool:
    try:
        record = json.loads(line)
    except ValueError:
        return False
    return isinstance(record, dict) and record.keys() >= {"op_code", "worker_id"}


class StoredStudy:
    def __init__(self, storage: JournalStorage, study_id: int) -> None:
        self._storage, self._id = storage, study_id

    def trials(self) -> list[FrozenTrial]:
        return self._storage.get_all_trials(self._id, deepcopy=False)

    def add(self, trial: FrozenTrial) -> None:
        self._storage.create_new_trial(self._id, trial)

    def get(self, key: str) -> Any:
        return self._storage.get_study_user_attrs(self._id).get(key)

    def set(self, key: str, value: Any) -> None:
        self._storage.set_study_user_attr(self._id, key, value)
