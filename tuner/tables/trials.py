"""trials.csv, which has a row for each shape and candidate, and the other recordings that can be replayed."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from tuner.core.candidate import Candidate, parse_value
from tuner.core.outcomes import Failed, Fault, Measured, Outcome, status
from tuner.core.table import Key, Trial
from tuner.ops import profiles
from tuner.ops.identity import identify, known_columns
from tuner.ops.operation import Operation
from tuner.ops.registry import shape_columns, stored_key
from tuner.support.csv_files import Cells, CsvFile, number, read_csv, render_csv
from tuner.support.errors import InputError

FILE_NAME = "trials.csv"
_RESULTS = ("status", "compile_s", "rel_err", "us", "samples_us", "winner", "kernelId", "detail")
_WHOLE_FLOAT = re.compile(r"(?<=\d)\.0+$")  # pandas saves a column of whole numbers so if it has a blank
_STATUSES = ("ok", *(fault.value for fault in Fault))


def own_columns() -> tuple[str, ...]:
    """Returns the columns of the format. Any other is a parameter."""
    return ("gfx", "cu_num", *shape_columns(), "family", *_RESULTS)


def render_trials(trials: Sequence[Trial]) -> str:
    rows = [_cells(trial) for trial in trials]
    parameters = sorted({name for trial in trials for name, _ in trial.candidate.params})
    columns = ["gfx", "cu_num", *shape_columns({trial.key.shape for trial in trials}), "family", *parameters, *_RESULTS]
    return render_csv(columns, rows)


def _cells(trial: Trial) -> Cells:
    outcome = trial.outcome
    cells = {
        **trial.key.stored_cells(),
        "family": trial.candidate.family,
        **{name: str(value) for name, value in trial.candidate.params},
        "status": status(outcome),
        "compile_s": f"{outcome.compile_s:.2f}",
        "rel_err": "" if outcome.rel_err is None else f"{outcome.rel_err:.2e}",
        "winner": str(int(trial.winner)),
        "kernelId": trial.kernel_id,
    }
    if isinstance(outcome, Failed):
        return {**cells, "detail": " ".join(outcome.detail.split())}
    return {**cells, "us": str(round(outcome.us, 4)), "samples_us": " ".join(map(str, outcome.samples_us))}


def read_trials_in(directory: Path) -> list[Trial]:
    path = directory / FILE_NAME
    return parse_trials(read_csv(path, own_columns())) if path.exists() else []


def parse_trials(file: CsvFile) -> list[Trial]:
    file.require(("cu_num", "family", "status", "us"))
    parameters = [column for column in file.columns if column not in own_columns()]
    key_columns = [column for column in ("gfx", "cu_num", *shape_columns()) if column in file.columns]
    keys: dict[tuple[str, ...], Key] = {}
    candidates: dict[Candidate, Candidate] = {}
    trials = []
    for record in file.records:
        cells = record.cells
        try:
            if record.fault:
                raise ValueError(record.fault)
            if not cells["family"]:
                raise ValueError("family is blank")
            if (spelt := tuple(map(cells.__getitem__, key_columns))) not in keys:
                keys[spelt] = stored_key(cells)
            values = {name: parse_value(_WHOLE_FLOAT.sub("", cells[name])) for name in parameters if cells[name]}
            candidate = Candidate.of(cells["family"].lower(), values)
            candidate = candidates.setdefault(candidate, candidate)
            won, kernel_id = (_WHOLE_FLOAT.sub("", cells.get(column, "")) for column in ("winner", "kernelId"))
            trials.append(Trial(keys[spelt], candidate, _outcome(cells), won == "1", kernel_id))
        except ValueError as error:
            raise InputError(f"{file.path}:{record.line}: {error}") from None
    return trials


def _outcome(cells: Cells) -> Outcome:
    word = cells["status"].lower()
    if word not in _STATUSES:
        raise ValueError(f"status must be one of {', '.join(_STATUSES)}, not {word[:40]!r}")
    compile_s = number(cells, "compile_s") if cells.get("compile_s") else 0.0
    rel_err = number(cells, "rel_err") if cells.get("rel_err") else None
    if word != "ok":
        return Failed(Fault(word), cells.get("detail", ""), rel_err, compile_s)
    us = number(cells, "us")
    samples = tuple(number({"samples_us": sample}, "samples_us") for sample in cells.get("samples_us", "").split())
    if not all(0 < sample < math.inf for sample in (us, *samples)):
        raise ValueError("a trial that is ok needs times above zero")
    agrees = samples and math.isclose(median(samples), us, rel_tol=1e-4)
    return Measured(samples if agrees else (us,), rel_err or 0.0, compile_s=compile_s)


def read_recording(path: Path, err_ratio: float, named: Operation | None = None) -> list[Trial]:
    """Returns its trials.

    Where a candidate was recorded twice, as when aiter appends a second sweep, the later one counts.
    """
    file = read_csv(path, own_columns())
    if "family" in file.columns:
        found = parse_trials(file)
    else:
        file = read_csv(path, {*known_columns(), *profiles.COLUMNS})
        op = identify(file, named)
        if not op.aiter.read_profile:
            raise InputError(f"{file.path}: aiter's profiles of {op.name} are not read; replay a trials.csv")
        found = list(op.aiter.read_profile(file, err_ratio))
    return list({(trial.key, trial.candidate): trial for trial in found}.values())
