"""The operation `fmoe`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.aiter.tree import AiterTree
from tuner.csv_files import CsvFile
from tuner.models.layers import Experts, Layer
from tuner.ops.family import Family, Launcher
from tuner.ops.finding import Finding
from tuner.ops.moe.aiter_family import AiterMoe
from tuner.ops.moe.catalogue import FLYDSL_OFF, forces_flydsl, needs_flydsl_off
from tuner.ops.moe.checks import row_findings, shadowed_findings, unreachable_findings
from tuner.ops.moe.overrides import render_overrides
from tuner.ops.moe.profiles import profile_trials
from tuner.ops.moe.shape import FP4, MoeShape
from tuner.ops.moe.table import MOE_TABLE, forget_rows
from tuner.ops.moe.triton_family import TritonMoe
from tuner.ops.operation import Launched, Lookup, Operand, Operation, rate_cells
from tuner.padding import round_up
from tuner.quant.sizes import shuffled_scale_shape
from tuner.settings import Settings
from tuner.tables.table import Row, Table
from tuner.tables.trial import Trial

if TYPE_CHECKING:
    from tuner.ops.case import Case
    from tuner.quant.draw import Draw

_LINE = re.compile(
    r"\[fused_moe\] (using \dstage(?: xbf16)? default|using \dstage|no tuned FlyDSL config)"
    r".*? for \((?:'gfx\w+', )?\d+, ([^()]*)\)"
)


class FusedMoe(Operation[MoeShape]):
    table = MOE_TABLE
    families = (AiterMoe, TritonMoe)
    label = "MoE"
    json_key = "moe"
    examples = (MoeShape(4, 256, 256, 3, 2),)
    shipped_lists: ClassVar[Mapping[str, str]] = {"cpu": "cpu_moe", "cuda": "gpu_mode_moe"}
    log_mark = "[fused_moe] "
    module_name = "cfg_2stages.py"

    def from_log(self, text: str) -> Lookup | None:
        if not (match := _LINE.match(text)):
            return None
        cells = [re.sub(r"^<|: \d+>$", "", cell.strip("'\" ")) for cell in match[2].split(",")]
        shape = MoeShape.from_cells(dict(zip(MoeShape.COLUMNS, cells, strict=True)))
        is_mxfp4 = shape.q_dtype_w == FP4 and shape.q_type == "QuantType.per_1x32"
        other = "" if is_mxfp4 else f"{shape.q_dtype_w.removeprefix('torch.')} MoE"
        return Lookup(shape, not match[1].endswith(("default", "config")), other)

    def miss_line(self, shape: MoeShape) -> str:
        return f"[fused_moe] using 2stage default for {(0, *shape.values())}"

    def from_layer(self, layer: Layer) -> MoeShape | None:
        if not isinstance(layer, Experts):
            return None
        activation = f"ActivationType.{layer.activation}"
        return MoeShape(1, layer.model_dim, layer.inter_dim, layer.count, layer.topk, activation)

    def from_task(self, sizes: Mapping[str, int]) -> MoeShape | None:
        if not sizes.keys() >= {"bs", "dhidden", "dexpert", "nroutedexperts", "nexpertspertoken"}:
            return None
        shared = sizes.get("nsharedexperts", 0)
        dims = [round_up(sizes[name], 256) for name in ("dhidden", "dexpert")]  # as the task pads its weights
        counts = [sizes["nroutedexperts"] + shared, sizes["nexpertspertoken"] + shared]
        values = (sizes["bs"] * sizes.get("seqlen", 1), *dims, *counts)
        return MoeShape.from_cells(dict(zip(MoeShape.SIZES, map(str, values), strict=True)))

    def from_profile(self, file: CsvFile, err_ratio: float) -> Iterator[Trial]:
        return profile_trials(file)

    def measured_cells(self, shape: MoeShape, us: float, err_ratio: float) -> dict[str, str]:
        work = shape.work()
        moved = work.weights + 3 * shape.token * shape.model_dim  # aiter counts every expert, at a byte a value
        # The whole call is timed and checked, so the stages have no figures of their own.
        stages = {"us1": "0", "us2": "0", "err1": f"{err_ratio:.1%}", "err2": f"{err_ratio:.1%}"}
        return rate_cells(us, work.flops, moved) | stages

    def check(self, table: Table, tree: AiterTree | None) -> Iterator[Finding]:
        yield from shadowed_findings(table, tree)
        yield from unreachable_findings(table, tree)
        for row in table.rows:
            yield from row_findings(row, tree)

    def duplicate_effect(self, first: Row, second: Row) -> str:
        return "aiter raises, or from v0.1.14 ignores this row"

    def blank_effect(self, row: Row, column: str) -> str | None:
        if column == "run_1stage":
            return "aiter takes a blank run_1stage for true, and runs its one-stage kernel"
        return f"{column} is blank, not a whole number" if row.cells.get("run_1stage", "0") != "0" else None

    def switches(self, table: Table, tree: AiterTree | None) -> Mapping[str, str]:
        return FLYDSL_OFF if forces_flydsl(tree) and any(map(needs_flydsl_off, table.rows)) else {}

    def render_module(self, table: Table) -> str:
        return render_overrides(table)

    def forget_table(self) -> None:
        forget_rows()

    def operands(self, shape: MoeShape) -> Sequence[Operand]:
        experts, model_dim, inter_dim = shape.expert, shape.model_dim, shape.inter_dim
        return (
            Operand("hidden", (shape.token, model_dim), "bfloat16"),
            Operand("w1", (experts, 2 * inter_dim, model_dim // 2), "uint8", is_weight=True),
            Operand("w2", (experts, model_dim, inter_dim // 2), "uint8", is_weight=True),
            Operand("w1_scale", shuffled_scale_shape(experts * 2 * inter_dim, model_dim), "uint8", is_weight=True),
            Operand("w2_scale", shuffled_scale_shape(experts * model_dim, inter_dim), "uint8", is_weight=True),
            Operand("topk_weights", (shape.token, shape.topk), "float32"),
            Operand("topk_ids", (shape.token, shape.topk), "int32"),
        )

    def case(self, shape: MoeShape, draw: "Draw", settings: Settings) -> "Case[Any]":
        from tuner.ops.moe.case import MoeCase

        return MoeCase(shape, draw, settings)

    def public(self, shape: MoeShape) -> Launcher:
        from tuner.ops.moe.calls import PUBLIC

        return PUBLIC

    def launched(
        self, row: Row, case: "Case[Any]", environment: Mapping[str, str], families: Sequence[Family]
    ) -> Launched:
        from tuner.ops.moe.calls import PinnedMoe

        assert isinstance(row.key.shape, MoeShape)
        pinned = PinnedMoe.as_deployed(row.key.shape, environment)
        return Launched(pinned.launcher, str(pinned.stages), pinned.stages.obeys(row.cells))
