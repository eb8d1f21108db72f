"""The half of the operation `fmoe` that deals with aiter's kernels and its table."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.aiter.tree import AiterTree
from tuner.csv_files import CsvFile
from tuner.ops.family import Family, Launcher
from tuner.ops.finding import Finding
from tuner.ops.moe.aiter_family import AiterMoe
from tuner.ops.moe.catalogue import FLYDSL_OFF, forces_flydsl, needs_flydsl_off
from tuner.ops.moe.checks import row_findings, shadowed_findings, unreachable_findings
from tuner.ops.moe.overrides import render_overrides
from tuner.ops.moe.profiles import profile_trials
from tuner.ops.moe.shape import MoeShape
from tuner.ops.moe.table import MOE_TABLE, forget_rows
from tuner.ops.operation import Launched, Operation
from tuner.tables.table import Row, Table
from tuner.tables.trial import Trial

if TYPE_CHECKING:
    from tuner.ops.case import Case


class SiluFp4AiterMoe(AiterMoe):
    def refusal(self, shape: MoeShape) -> str | None:
        if shape.unusual_cells() or shape.call_cells():
            return "unsupported: aiter's kernels are searched only for a plain call with SiLU on FP4 x FP4"
        return None


class MoeInAiter(Operation[MoeShape]):
    table = MOE_TABLE
    aiter_families: ClassVar[tuple[type[Family], ...]] = (SiluFp4AiterMoe,)
    module_name = "cfg_2stages.py"

    def from_profile(self, file: CsvFile, err_ratio: float) -> Iterator[Trial]:
        return profile_trials(file)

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
