"""The operation `fmoe`."""

import re
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path

from tuner.core.candidate import parse_value
from tuner.core.layers import Experts
from tuner.core.shape import round_up
from tuner.core.table import Key, Row, Table, Trial
from tuner.ops.moe.aiter_family import AiterMoe
from tuner.ops.moe.catalogue import KERNEL_SOURCES
from tuner.ops.moe.catalogue.kernel import MoeTypes
from tuner.ops.moe.checks import table_findings
from tuner.ops.moe.choice import NO_KERNEL, Choice, can_be_pinned
from tuner.ops.moe.families import TorchMoe, TritonMoe
from tuner.ops.moe.formats import FP4, PER_32
from tuner.ops.moe.observed import from_lookup, from_trace
from tuner.ops.moe.operands import operands_of
from tuner.ops.moe.serving import call_remarks, layer_shape, settled
from tuner.ops.moe.shape import MoeCall, MoeShape
from tuner.ops.moe.table import MOE_TABLE, MOST_SOUND_ERR
from tuner.ops.operation import (
    AiterOp,
    LogFormat,
    Lookup,
    LookupFunction,
    Operation,
    RowRules,
    ShapeSources,
    imported_on_call,
    rate_cells,
)
from tuner.ops.profiles import ProfileRow, outcome_of, profile_rows
from tuner.support.csv_files import MAX_ROWS, CsvFile
from tuner.support.errors import InputError

_MAX_STAGE_ERR = 0.1  # aiter's own limit
_TEMPLATE = Path(__file__).with_name("cfg_2stages_template.py")
_CALLS = "tuner.ops.moe.calls"
# The key begins with the device in all but the oldest releases.
_LINE = re.compile(
    r"\[fused_moe\] (using \dstage(?: xbf16)? (?:default|\([^()]*\))|using '\w+'|no tuned FlyDSL config)"
    r" for \((?:'gfx\w+', )?(?:\d+, )??((?:\d+, ){5}[^\d()][^()]*)\)"
)
_NOT_SHUFFLED = (
    "aiter warns that the server's MoE weights are not marked as shuffled (is_shuffled=False). Tuned kernels expect "
    "shuffled weights and may give wrong results there; mend the server before you deploy rows"
)
_PASSED_OVER = "aiter found a row and did not use it"
_WARNINGS = {
    "but is_shuffled=False": _NOT_SHUFFLED,
    "] discarding Opus tuned config": f"{_PASSED_OVER}, since its Opus kernel does not suit the call",
    "] Opus stage2 config unsupported": f"{_PASSED_OVER}, since its Opus kernel does not suit the call",
    "] flydsl unavailable": f"{_PASSED_OVER}, since the server has no FlyDSL; install it there",
    "] tuned route bucket mismatch": "",
    "] SwiGLU MXFP4 with unshuffled weights": "",
    "] duplicate tuned rows": "",
    "] duplicate fallback rows": "",
}
_GPT_OSS = MoeCall(bias=True, swiglu_limit=7.0, intermediate_pad=64)


def profile_trials(file: CsvFile) -> Iterator[Trial]:
    """Yields the trials of a profile. A candidate is a kernel of each stage with one block_m, or a one-stage kernel."""
    file.require(("stage", "cu_num", *MoeShape.SIZES, "block_m", "ksplit", "us", "kernelName"))
    groups: dict[tuple[Key, int], dict[str, dict[object, ProfileRow]]] = {}
    for run in profile_rows(file, MoeShape, ("block_m", "ksplit"), "err", optional=("flat",)):
        if run.name:
            stages = groups.setdefault((run.key, run.integers["block_m"]), {})
            stages.setdefault(run.stage, {})[run.name, run.integers["ksplit"]] = run
    if sum(len(stages.get("stage1", ())) * len(stages.get("stage2", ())) for stages in groups.values()) > MAX_ROWS:
        raise InputError(f"{file.path}: more than the limit of {MAX_ROWS:,} pairs of stage kernels; split the file")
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


def render_overrides(table: Table) -> str:
    rows = [row for key, row in reversed(table.by_key.items()) if not key.fallback]
    lines = "".join(f"    {_literal(row)!r},\n" for row in rows)
    return _TEMPLATE.read_text().replace(" = []\n", f" = [\n{lines}]\n", 1)


def _literal(row: Row) -> tuple[object, ...]:
    key, cells = row.key, {"ksplit": "0", "run_1stage": "0", **row.cells}
    index = (key.gfx, key.cu_num, *key.shape.values())
    choice = {column: cells[column] for column in MOE_TABLE.choice_columns}
    integers = {column: parse_value(cells[column]) for column in MOE_TABLE.integer_columns if column in cells}
    assert isinstance(key.shape, MoeShape)
    types = MoeTypes.of(key.gfx, key.shape)
    return index, {**choice, **integers}, types is not None and can_be_pinned(Choice.of(cells), types)


def _example(q_dtype_a: str, q_dtype_w: str, q_type: str = "per_1x32", **cells: str) -> MoeShape:
    sizes = dict(zip(MoeShape.SIZES, ("4", "256", "256", "3", "2"), strict=True))
    return MoeShape.from_cells({**sizes, "q_dtype_a": q_dtype_a, "q_dtype_w": q_dtype_w, "q_type": q_type, **cells})


# A tiny shape of each format. Between them they have every activation and every option of a call.
EXAMPLES = (
    _example("fp4", "fp4"),
    _example("bf16", "fp4", act_type="Swiglu").with_call(_GPT_OSS.cells()),
    _example("fp8", "fp4", act_type="Situv2"),
    _example("fp8", "fp8"),
    _example("fp8", "fp8", "per_1x128").with_call(MoeCall(global_experts=6, choices=2).cells()),
    _example("fp8", "fp8", "per_Token", doweight_stage1="1"),
    _example("fp8_fnuz", "fp8_fnuz", "per_Tensor"),
    _example("bf16", "int4"),
    _example("bf16", "bf16", "No", act_type="Gelu"),
)


def _from_log(text: str) -> Lookup | None:
    if not (match := _LINE.match(text)):
        return None
    cells = [re.sub(r"^<|: \d+>$", "", cell.strip("'\" ")) for cell in match[2].split(",")]
    shape = MoeShape.from_cells(dict(zip(MoeShape.COLUMNS, cells, strict=True)))
    is_mxfp4 = shape.q_dtype_w == FP4 and shape.q_type == PER_32
    other = "" if is_mxfp4 or not shape.unsupported() else f"{shape.q_dtype_w.removeprefix('torch.')} MoE"
    return Lookup(shape, not match[1].endswith(("default", "config")), other)


def _from_task(sizes: Mapping[str, int]) -> MoeShape | None:
    if not sizes.keys() >= {"bs", "dhidden", "dexpert", "nroutedexperts", "nexpertspertoken"}:
        return None
    shared = sizes.get("nsharedexperts", 0)
    dims = [round_up(sizes[name], 256) for name in ("dhidden", "dexpert")]  # as the task pads its weights
    counts = [sizes["nroutedexperts"] + shared, sizes["nexpertspertoken"] + shared]
    values = (sizes["bs"] * sizes.get("seqlen", 1), *dims, *counts)
    return MoeShape.from_cells(dict(zip(MoeShape.SIZES, map(str, values), strict=True)))


def _measured_cells(shape: MoeShape, us: float, err_ratio: float) -> dict[str, str]:
    work = shape.work()
    moved = work.weights + 3 * shape.token * shape.model_dim  # aiter counts every expert, at a byte a value
    # The whole call is timed and checked, so the stages have no figures of their own.
    stages = {"us1": "0", "us2": "0", "err1": f"{err_ratio:.1%}", "err2": f"{err_ratio:.1%}"}
    return rate_cells(us, work.flops, moved) | stages


def _blank_effect(row: Row, column: str) -> str | None:
    if column == "run_1stage":
        return "aiter takes a blank run_1stage for true, and runs its one-stage kernel"
    return f"{column} is blank, not a whole number" if row.cells.get("run_1stage", "0") != "0" else None


FUSED_MOE = Operation(
    MOE_TABLE,
    label="MoE",
    families=(AiterMoe, TritonMoe, TorchMoe),
    examples=EXAMPLES,
    operands=operands_of,
    case=imported_on_call("tuner.ops.moe.case", "MoeCase"),
    log=LogFormat(
        marks=("[fused_moe] ",),
        read=_from_log,
        miss_line=lambda shape: f"[fused_moe] using 2stage default for {(0, *shape.values())}",
        warnings=_WARNINGS,
    ),
    measured_cells=_measured_cells,
    sources=ShapeSources(
        json_key="moe",
        shipped_lists={"cpu": "cpu_moe", "cuda": "gpu_mode_moe"},
        from_layer=lambda layer: layer_shape(layer) if isinstance(layer, Experts) else None,
        lookup=LookupFunction("aiter.fused_moe", "get_2stage_cfgs", from_lookup, public="fused_moe"),
        from_trace=from_trace,
        from_task=_from_task,
        settle=settled,
        remarks=call_remarks,
    ),
    rules=RowRules(
        findings=table_findings,
        duplicate_effect=lambda *_: "aiter raises or ignores this row, and the latest releases also rewrite the file",
        blank_effect=_blank_effect,
    ),
    aiter=AiterOp(
        files=KERNEL_SOURCES,
        public=imported_on_call(_CALLS, "public"),
        under_row=imported_on_call(_CALLS, "under_row"),
        launched=imported_on_call(_CALLS, "launched"),
        read_profile=lambda file, err_ratio: profile_trials(file),
        module_name="cfg_2stages.py",
        render_module=render_overrides,
    ),
)
