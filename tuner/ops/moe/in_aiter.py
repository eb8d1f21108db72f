"""The half of the operation `fmoe` that deals with aiter's kernels and its table."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.aiter.tree import AiterTree
from tuner.csv_files import CsvFile
from tuner.ops.family import Family, Launcher
from tuner.ops.finding import Finding
from tuner.ops.moe.aiter_family import AHEAD_OF_TIME, AiterMoe
from tuner.ops.moe.catalogue import KERNEL_SOURCES
from tuner.ops.moe.checks import table_findings
from tuner.ops.moe.overrides import render_overrides
from tuner.ops.moe.profiles import profile_trials
from tuner.ops.moe.shape import MoeShape
from tuner.ops.moe.table import MOE_TABLE, forget_rows
from tuner.ops.operation import Launched, Operation
from tuner.tables.table import Row, Table
from tuner.tables.trial import Trial

if TYPE_CHECKING:
    from tuner.ops.case import Case


class MoeInAiter(Operation[MoeShape]):
    table = MOE_TABLE
    aiter_families: ClassVar[tuple[type[Family], ...]] = (AiterMoe,)
    aiter_files = (*KERNEL_SOURCES, AHEAD_OF_TIME)
    module_name = "cfg_2stages.py"

    def from_profile(self, file: CsvFile, err_ratio: float) -> Iterator[Trial]:
        return profile_trials(file)

    def check(self, table: Table, tree: AiterTree | None) -> Iterator[Finding]:
        return table_findings(table, tree)

    def duplicate_effect(self, first: Row, second: Row) -> str:
        return "aiter raises or ignores this row, and the latest releases also rewrite the file"

    def blank_effect(self, row: Row, column: str) -> str | None:
        if column == "run_1stage":
            return "aiter takes a blank run_1stage for true, and runs its one-stage kernel"
        return f"{column} is blank, not a whole number" if row.cells.get("run_1stage", "0") != "0" else None

    def render_module(self, table: Table) -> str:
        return render_overrides(table)

    def forget_table(self) -> None:
        forget_rows()

    def public(self, shape: MoeShape) -> Launcher:
        from tuner.ops.moe import calls

        return calls.public(shape)

    def as_written(self, row: Row, tree: AiterTree | None) -> Launcher:
        from tuner.ops.moe import calls

        return calls.as_written(row)

    def launched(
        self, row: Row, case: "Case[Any]", environment: Mapping[str, str], families: Sequence[Family]
    ) -> Launched:
        from tuner.ops.moe import calls

        return calls.launched(row, case.args, environment)
