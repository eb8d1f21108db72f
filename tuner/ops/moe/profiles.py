"""The --profile_file of aiter's MoE tuner, which has a row for each stage kernel."""

from collections.abc import Iterator
from itertools import product

from tuner.candidate import Candidate, Value
from tuner.csv_files import MAX_ROWS, CsvFile
from tuner.errors import InputError
from tuner.ops.moe.shape import MoeShape
from tuner.ops.profiles import ProfileRow, outcome_of, profile_rows
from tuner.tables.table import Key
from tuner.tables.trial import Trial

_MAX_STAGE_ERR = 0.1  # aiter's own limit


def profile_trials(file: CsvFile) -> Iterator[Trial]:
    """The trials of a profile. A candidate is a kernel of each stage with one block_m, or a one-stage kernel."""
    file.require(("stage", "cu_num", *MoeShape.SIZES, "block_m", "ksplit", "us", "kernelName"))
    groups: dict[tuple[Key, int], dict[str, dict[object, ProfileRow]]] = {}
    for run in profile_rows(file, MoeShape, ("block_m", "ksplit"), "err"):
        if run.name:
            stages = groups.setdefault((run.key, run.integers["block_m"]), {})
            stages.setdefault(run.stage, {})[run.name, run.integers["ksplit"]] = run
    if sum(len(stages.get("stage1", ())) * len(stages.get("stage2", ())) for stages in groups.values()) > MAX_ROWS:
        raise InputError(f"{file.path}: more than the limit of {MAX_ROWS:,} pairs of stage kernels")
    for (key, _), stages in groups.items():
        for first, second in product(stages.pop("stage1", {}).values(), stages.pop("stage2", {}).values()):
            params: dict[str, Value] = {**first.integers, "kernelName1": first.name, "kernelName2": second.name}
            yield Trial(key, Candidate.of("aiter_moe", params), outcome_of([first, second], _MAX_STAGE_ERR))
        for run in (run for stage, runs in stages.items() if "1stage" in stage for run in runs.values()):
            whole: dict[str, Value] = {
                "kernelName1": run.name,
                "kernelName2": "Null",
                "run_1stage": 1,
                "xbf16": int("xbf16" in run.stage),
            }
            yield Trial(key, Candidate.of("aiter_moe", {**run.integers, **whole}), outcome_of([run], _MAX_STAGE_ERR))
