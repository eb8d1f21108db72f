"""Recorded measurements: our trials.csv, and the --profile_file of aiter's GEMM and MoE tuners."""

import math
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

from tuner.aiter.gemm_catalogue import is_asm
from tuner.candidate import Candidate, Value
from tuner.csv_files import MAX_ROWS, Cells, CsvFile, read_csv, whole_number
from tuner.errors import InputError
from tuner.outcomes import Failed, Fault, Measured, Outcome
from tuner.shapes import GemmShape, MoeShape
from tuner.tables import trials
from tuner.tables.table import KNOWN_COLUMNS, Key, parse_key
from tuner.tables.trials import Trial, number

_MAX_STAGE_ERR = 0.1  # aiter's own limit


class _Run(NamedTuple):
    """A row of a profile."""

    key: Key
    name: str
    integers: dict[str, int]
    stage: str
    us: float  # aiter writes -1 or inf for a kernel that did not run
    error: float


def read_recording(path: Path, err_ratio: float) -> list[Trial]:
    """Where a candidate was recorded twice, as when aiter appends a second sweep, the later one counts."""
    file = read_csv(path, trials.COLUMNS)
    if "family" in file.columns:
        found = trials.parse_trials(file)
    else:
        file = read_csv(path, {*KNOWN_COLUMNS, "stage", "err"})
        found = list(_moe_trials(file) if "token" in file.columns else _gemm_trials(file, err_ratio))
    return list({(trial.key, trial.candidate): trial for trial in found}.values())


def _gemm_trials(file: CsvFile, err_ratio: float) -> Iterator[Trial]:
    file.require(("cu_num", *GemmShape.COLUMNS, "kernelId", "splitK", "us", "kernelName"))
    for run in _runs(file, ("kernelId", "splitK"), "errRatio"):
        family = "aiter_asm" if is_asm(run.name) else "aiter_ck"
        kernel_id, split = run.integers.values()
        candidate = Candidate.of(family, {"kernelName": run.name or f"kernel {kernel_id}", "splitK": split})
        yield Trial(run.key, candidate, _outcome([run], err_ratio), kernel_id=str(kernel_id))


def _moe_trials(file: CsvFile) -> Iterator[Trial]:
    """A candidate is a kernel of each stage with the same block_m, or one that does the whole op."""
    file.require(("stage", "cu_num", *MoeShape.SIZES, "block_m", "ksplit", "us", "kernelName"))
    groups: dict[tuple[Key, int], dict[str, dict[object, _Run]]] = {}
    for run in _runs(file, ("block_m", "ksplit"), "err"):
        if run.name:
            stages = groups.setdefault((run.key, run.integers["block_m"]), {})
            stages.setdefault(run.stage, {})[run.name, run.integers["ksplit"]] = run
    if sum(len(stages.get("stage1", ())) * len(stages.get("stage2", ())) for stages in groups.values()) > MAX_ROWS:
        raise InputError(f"{file.path}: more than the limit of {MAX_ROWS:,} pairs of stage kernels")
    for (key, _), stages in groups.items():
        for first, second in product(stages.pop("stage1", {}).values(), stages.pop("stage2", {}).values()):
            params: dict[str, Value] = {**first.integers, "kernelName1": first.name, "kernelName2": second.name}
            yield Trial(key, Candidate.of("aiter_moe", params), _outcome([first, second], _MAX_STAGE_ERR))
        for run in (run for stage, runs in stages.items() if "1stage" in stage for run in runs.values()):
            whole: dict[str, Value] = {
                "kernelName1": run.name,
                "kernelName2": "Null",
                "run_1stage": 1,
                "xbf16": int("xbf16" in run.stage),
            }
            yield Trial(key, Candidate.of("aiter_moe", {**run.integers, **whole}), _outcome([run], _MAX_STAGE_ERR))


def _runs(file: CsvFile, integers: tuple[str, ...], error_column: str) -> Iterator[_Run]:
    for record in file.records:
        cells: Cells = record.cells
        try:
            if record.fault:
                raise ValueError(record.fault)
            yield _Run(
                parse_key(cells),
                "" if cells["kernelName"].lower() in ("none", "null", "nan") else cells["kernelName"],
                {column: whole_number(cells, column, minimum=-1) for column in integers},
                cells.get("stage", "").lower(),
                number(cells, "us") if cells["us"] else math.inf,
                number(cells, error_column) if cells.get(error_column) else 0.0,
            )
        except ValueError as error:
            raise InputError(f"{file.path}:{record.line}: {error}") from None


def _outcome(runs: list[_Run], limit: float) -> Outcome:
    if not all(0 < run.us < math.inf and run.name for run in runs):
        return Failed(Fault.UNSUPPORTED, "it did not run in the recorded sweep")
    error = max(run.error for run in runs)
    if not all(run.error <= limit for run in runs):
        return Failed(Fault.WRONG, f"recorded error above {limit:.0%}", error)
    return Measured((round(sum(run.us for run in runs), 4),), error, error)
