"""The --profile_file of aiter's MoE tuner, which has a row for each stage kernel."""

from collections.abc import Iterator
from itertools import product

from tuner.csv_files import MAX_ROWS, CsvFile
from tuner.errors import InputError
from tuner.ops.moe.choice import NO_KERNEL, Choice
from tuner.ops.moe.shape import MoeShape
from tuner.ops.profiles import ProfileRow, outcome_of, profile_rows
from tuner.tables.table import Key
from tuner.tables.trial import Trial

_MAX_STAGE_ERR = 0.1  # aiter's own limit
# aiter's tuner counts the elements that are 1% off. Its shipped kernels for block FP8, and those that requantise,
# record up to a quarter.
MOST_SOUND_ERR = 0.3


def profile_trials(file: CsvFile) -> Iterator[Trial]:
    """The trials of a profile. A candidate is a kernel of each stage with one block_m, or a one-stage kernel."""
    file.require(("stage", "cu_num", *MoeShape.SIZES, "block_m", "ksplit", "us", "kernelName"))
    groups: dict[tuple[Key, int], dict[str, dict[object, ProfileRow]]] = {}
    for run in profile_rows(file, MoeShape, ("block_m", "ksplit"), "err", optional=("flat",)):
        if run.name:
            stages = groups.setdefault((run.key, run.integers["block_m"]), {})
            stages.setdefault(run.stage, {})[run.name, run.integers["ksplit"]] = run
    if sum(len(stages.get("stage1", ())) * len(stages.get("stage2", ())) for stages in groups.values()) > MAX_ROWS:
        raise InputError(f"{file.path}: more than the limit of {MAX_ROWS:,} pairs of stage kernels")
    for (key, _), stages in groups.items():
        for first, second in product(stages.pop("stage1", {}).values(), stages.pop("stage2", {}).values()):
            choice = Choice(first.integers["block_m"], first.integers["ksplit"], first.name, second.name)
            yield _trial(key, choice, [first, second])
        for run in (run for stage, runs in stages.items() if "1stage" in stage for run in runs.values()):
            block_m, ksplit, flat = (run.integers.get(column, 0) for column in ("block_m", "ksplit", "flat"))
            xbf16 = "xbf16" in run.stage or flat > 0  # every flat kernel quantises its own input
            yield _trial(key, Choice(block_m, ksplit, run.name, NO_KERNEL, True, int(xbf16), flat), [run])


def _trial(key: Key, choice: Choice, runs: list[ProfileRow]) -> Trial:
    assert isinstance(key.shape, MoeShape)
    limit = MOST_SOUND_ERR if key.shape.q_type == "QuantType.per_1x128" else _MAX_STAGE_ERR
    return Trial(key, choice.candidate(), outcome_of(runs, limit))
