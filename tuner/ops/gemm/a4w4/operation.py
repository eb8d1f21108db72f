"""The operation `a4w4`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from tuner.core.candidate import Candidate
from tuner.core.table import Trial
from tuner.ops.gemm.a4w4.aiter_triton import A16wfp4Preshuffle, Afp4wfp4, Afp4wfp4Preshuffle
from tuner.ops.gemm.a4w4.checks import mended, table_findings
from tuner.ops.gemm.a4w4.native_families import AiterAsm, AiterCk, is_asm
from tuner.ops.gemm.a4w4.table import A4W4_TABLE, A4w4Shape
from tuner.ops.gemm.a4w4.triton_family import TritonGemm
from tuner.ops.gemm.operation import gemm_header_findings, gemm_log, gemm_sources, under_row
from tuner.ops.operation import AiterOp, Operand, Operation, RowRules, imported_on_call, rate_cells
from tuner.ops.profiles import outcome_of, profile_rows
from tuner.quant.sizes import shuffled_scale_shape
from tuner.support.csv_files import CsvFile

_CALLS = "tuner.ops.gemm.a4w4.calls"


def _operands(shape: A4w4Shape) -> Sequence[Operand]:
    return (
        Operand("a", (shape.m, shape.k), "bfloat16"),
        Operand("b", (shape.n, shape.k // 2), "uint8", is_weight=True),
        Operand("b_scale", shuffled_scale_shape(shape.n, shape.k), "uint8", is_weight=True),
    )


def _measured_cells(shape: A4w4Shape, us: float, err_ratio: float) -> dict[str, str]:
    moved = (shape.m + shape.n) * shape.k / 2 + 2 * shape.m * shape.n
    return {**rate_cells(us, shape.work().flops, moved), "errRatio": str(round(err_ratio, 4))}


def _read_profile(file: CsvFile, err_ratio: float) -> Iterator[Trial]:
    file.require(("cu_num", *A4w4Shape.COLUMNS, "kernelId", "splitK", "us", "kernelName"))
    for run in profile_rows(file, A4w4Shape, ("kernelId", "splitK"), "errRatio"):
        family = AiterAsm if is_asm(run.name) else AiterCk
        kernel_id, split = run.integers.values()
        candidate = Candidate.of(family.name, {"kernelName": run.name or f"kernel {kernel_id}", "splitK": split})
        yield Trial(run.key, candidate, outcome_of([run], err_ratio), kernel_id=str(kernel_id))


A4W4_GEMM = Operation(
    A4W4_TABLE,
    label="a4w4 GEMM",
    families=(AiterAsm, AiterCk, TritonGemm, A16wfp4Preshuffle, Afp4wfp4, Afp4wfp4Preshuffle),
    examples=(A4w4Shape(32, 64, 512),),
    operands=_operands,
    case=imported_on_call("tuner.ops.gemm.a4w4.case", "A4w4Case"),
    log=gemm_log(A4W4_TABLE, note="no GEMM lines; AITER_LOG_LEVEL=WARNING hides them, and Triton ops log none"),
    measured_cells=_measured_cells,
    sources=replace(
        gemm_sources(A4W4_TABLE), json_key="gemm", shipped_lists={"cpu": "cpu_gemm", "cuda": "gpu_mode_gemm"}
    ),
    rules=RowRules(table_findings, gemm_header_findings, mended=mended),
    aiter=AiterOp(
        files=(
            "aiter/ops/triton/configs/gemm/gfx950-GEMM-A*WFP4*.json",
            "aiter/ops/triton/configs/gfx950/triton/gemm/gemm_a*wfp4*/*.json",
        ),
        public=imported_on_call(_CALLS, "public"),
        under_row=partial(under_row, A4W4_TABLE, imported_on_call(_CALLS, "public")),
        launched=imported_on_call("tuner.ops.gemm.a4w4.proof", "launched"),
        has_sound_default=lambda shape: shape.k % 256 == 0,  # the default is an ASM kernel, and wrong for any other K
        read_profile=_read_profile,
    ),
)
