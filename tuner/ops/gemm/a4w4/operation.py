"""The operation `a4w4`."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.aiter.tree import AiterTree
from tuner.candidate import Candidate
from tuner.csv_files import Cells, CsvFile
from tuner.ops.family import Family, Launcher
from tuner.ops.finding import Finding
from tuner.ops.gemm.a4w4.aiter_triton_families import A16wfp4Preshuffle, Afp4wfp4, Afp4wfp4Preshuffle
from tuner.ops.gemm.a4w4.catalogue import is_asm
from tuner.ops.gemm.a4w4.checks import ignores_split, table_findings
from tuner.ops.gemm.a4w4.native_families import AiterAsm, AiterCk
from tuner.ops.gemm.a4w4.table import A4W4_TABLE, A4w4Shape
from tuner.ops.gemm.a4w4.triton_family import TritonGemm
from tuner.ops.gemm.operation import GemmOperation
from tuner.ops.operation import Launched, Operand, rate_cells
from tuner.ops.profiles import outcome_of, profile_rows
from tuner.quant.sizes import shuffled_scale_shape
from tuner.settings import Settings
from tuner.tables.table import Row, Table
from tuner.tables.trial import Trial

if TYPE_CHECKING:
    from tuner.ops.case import Case
    from tuner.quant.draw import Draw


class A4w4(GemmOperation[A4w4Shape]):
    table = A4W4_TABLE
    families = (AiterAsm, AiterCk, TritonGemm, A16wfp4Preshuffle, Afp4wfp4, Afp4wfp4Preshuffle)
    label = "a4w4 GEMM"
    json_key = "gemm"
    examples = (A4w4Shape(32, 64, 512),)
    shipped_lists: ClassVar[Mapping[str, str]] = {"cpu": "cpu_gemm", "cuda": "gpu_mode_gemm"}
    aiter_files = (
        "aiter/ops/triton/configs/gemm/gfx950-GEMM-A*WFP4*.json",
        "aiter/ops/triton/configs/gfx950/triton/gemm/gemm_a*wfp4*/*.json",
    )
    unlogged_note = "no GEMM lines; AITER_LOG_LEVEL=WARNING hides them, and Triton ops log none"

    def from_profile(self, file: CsvFile, err_ratio: float) -> Iterator[Trial]:
        file.require(("cu_num", *A4w4Shape.COLUMNS, "kernelId", "splitK", "us", "kernelName"))
        for run in profile_rows(file, A4w4Shape, ("kernelId", "splitK"), "errRatio"):
            family = AiterAsm if is_asm(run.name) else AiterCk
            kernel_id, split = run.integers.values()
            candidate = Candidate.of(family.name, {"kernelName": run.name or f"kernel {kernel_id}", "splitK": split})
            yield Trial(run.key, candidate, outcome_of([run], err_ratio), kernel_id=str(kernel_id))

    def measured_cells(self, shape: A4w4Shape, us: float, err_ratio: float) -> dict[str, str]:
        moved = (shape.m + shape.n) * shape.k / 2 + 2 * shape.m * shape.n
        return {**rate_cells(us, shape.work().flops, moved), "errRatio": str(round(err_ratio, 4))}

    def check(self, table: Table, tree: AiterTree | None) -> Iterator[Finding]:
        return table_findings(table, tree)

    def mended(self, row: Row, tree: AiterTree | None) -> Cells:
        return {**row.cells, "splitK": "0"} if ignores_split(row, tree) else row.cells

    def forget_table(self) -> None:
        if module := sys.modules.get("aiter.ops.gemm_op_a4w4"):
            vars(module.get_GEMM_config).pop("gemm_dict", None)
            module.get_GEMM_config.cache_clear()

    def has_sound_default(self, shape: A4w4Shape) -> bool:
        return shape.k % 256 == 0  # the default is an ASM kernel, and these are wrong for any other K

    def operands(self, shape: A4w4Shape) -> Sequence[Operand]:
        return (
            Operand("a", (shape.m, shape.k), "bfloat16"),
            Operand("b", (shape.n, shape.k // 2), "uint8", is_weight=True),
            Operand("b_scale", shuffled_scale_shape(shape.n, shape.k), "uint8", is_weight=True),
        )

    def case(self, shape: A4w4Shape, draw: "Draw", settings: Settings) -> "Case[Any]":
        from tuner.ops.gemm.a4w4.case import A4w4Case

        return A4w4Case(shape, draw, settings)

    def public(self, shape: A4w4Shape) -> Launcher:
        from tuner.ops.gemm.a4w4.calls import PUBLIC

        return PUBLIC

    def launched(
        self, row: Row, case: "Case[Any]", environment: Mapping[str, str], families: Sequence[Family]
    ) -> Launched:
        from tuner.ops.gemm.a4w4.proof import launched

        return launched(row, case.args, families)
