"""Recorded measurements: our trials.csv, and the --profile_file of aiter's tuners."""

from pathlib import Path

from tuner.csv_files import read_csv
from tuner.errors import InputError
from tuner.ops import profiles
from tuner.ops.identity import identify, known_columns
from tuner.ops.operation import Operation
from tuner.store import trials
from tuner.tables.trial import Trial


def read_recording(path: Path, err_ratio: float, named: Operation | None = None) -> list[Trial]:
    """Its trials. Where a candidate was recorded twice, as when aiter appends a second sweep, the later one counts."""
    file = read_csv(path, trials.own_columns())
    if "family" in file.columns:
        found = trials.parse_trials(file)
    else:
        file = read_csv(path, {*known_columns(), *profiles.COLUMNS})
        op = identify(file, named)
        if not op.aiter.read_profile:
            raise InputError(f"{file.path}: aiter's profiles of {op.name} are not read; replay a trials.csv")
        found = list(op.aiter.read_profile(file, err_ratio))
    return list({(trial.key, trial.candidate): trial for trial in found}.values())
