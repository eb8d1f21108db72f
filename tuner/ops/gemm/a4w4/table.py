"""The key and the columns of a4w4_blockscale_tuned_gemm.csv."""

from dataclasses import dataclass
from typing import ClassVar

from tuner.core.table import TableFormat
from tuner.ops.gemm.shape import GemmShape
from tuner.quant.sizes import MXFP4_BYTES


@dataclass(frozen=True, order=True)
class A4w4Shape(GemmShape):
    """This is bf16 [m, k], quantised to MXFP4, times MXFP4 [n, k], to bf16 [m, n]."""

    OP: ClassVar[str] = "a4w4"
    IS_BARE: ClassVar[bool] = True

    @property
    def element_bytes(self) -> tuple[float, float, float]:
        return 2, MXFP4_BYTES, 2

    def dtype_on(self, gfx: str) -> str:
        return "torch.float4_e2m1fn_x2"

    def fault(self) -> str | None:
        if self.k % 64:
            return f"K = {self.k} is not a multiple of 64, which shuffled MXFP4 weights need"
        if self.n % 16:
            return f"N = {self.n} is not a multiple of 16, which shuffled MXFP4 weights need"
        return None


A4W4_TABLE = TableFormat(
    A4w4Shape,
    stem="a4w4_blockscale_tuned_gemm",
    variable="AITER_CONFIG_GEMM_A4W4",
    loader="aiter/ops/gemm_op_a4w4.py",
    columns=(
        *("gfx", "cu_num", *A4w4Shape.COLUMNS),
        *("kernelId", "splitK", "us", "kernelName", "tflops", "bw", "errRatio"),
    ),
    kernel_columns=("kernelName",),
    choice_columns=("kernelName",),
    integer_columns=("kernelId", "splitK"),
    launch_columns=("splitK",),
    id_column="kernelId",
    kernel_pattern="^(opus_)?a4w4_(?!mxscale)|f4gemm",
)
