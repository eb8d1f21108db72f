"""What differs between aiter's GEMM table and its MoE table."""

from dataclasses import dataclass

from tuner.shapes import GemmShape, MoeShape, Shape


@dataclass(frozen=True)
class Format:
    shape_type: type[GemmShape] | type[MoeShape]
    stem: str
    variable: str
    columns: tuple[str, ...]  # as we write them
    choice_columns: tuple[str, ...]  # what a table needs, beyond its key, to name a kernel
    # One float or blank in such a column makes pandas retype it, and aiter then fails on every row.
    integer_columns: tuple[str, ...]

    @property
    def op(self) -> str:
        return self.shape_type.OP

    @property
    def file_name(self) -> str:
        return f"{self.stem}.csv"

    @property
    def untuned_name(self) -> str:
        return self.file_name.replace("tuned", "untuned")


GEMM = Format(
    GemmShape,
    stem="a4w4_blockscale_tuned_gemm",
    variable="AITER_CONFIG_GEMM_A4W4",
    columns=(
        *("gfx", "cu_num", *GemmShape.COLUMNS),
        *("kernelId", "splitK", "us", "kernelName", "tflops", "bw", "errRatio"),
    ),
    choice_columns=("kernelName",),
    integer_columns=("kernelId", "splitK"),
)
MOE = Format(
    MoeShape,
    stem="tuned_fmoe",
    variable="AITER_CONFIG_FMOE",
    columns=(
        *("gfx", "cu_num", *MoeShape.COLUMNS),
        *("block_m", "ksplit", "us1", "kernelName1", "err1", "us2", "kernelName2", "err2"),
        *("us", "run_1stage", "tflops", "bw", "_tag"),
    ),
    choice_columns=("block_m", "kernelName1", "kernelName2"),
    integer_columns=("block_m", "ksplit", "run_1stage", "xbf16", "flat"),
)
FORMATS = (GEMM, MOE)

# What aiter assumes for tables from before the gfx column.
GFX_BY_CU_NUM = {256: "gfx950", 304: "gfx942", 80: "gfx942"}


def format_for(shape: Shape) -> Format:
    return GEMM if isinstance(shape, GemmShape) else MOE
