"""Every library type of every table."""

from functools import cache

from tuner.csv_files import Cells
from tuner.ops.gemm.a8w8 import tables
from tuner.ops.gemm.a8w8.tables import EightBitShape
from tuner.ops.gemm.bf16.table import BF16_TABLE
from tuner.ops.gemm.native import flydsl, opus
from tuner.ops.gemm.native.asm import Bf16Asm, EightBitAsm
from tuner.ops.gemm.native.ck import Ck
from tuner.ops.gemm.native.library import Library
from tuner.ops.gemm.native.plain import Bf16Triton, Single, Skinny, Torch
from tuner.shape import Shape
from tuner.tables.format import TableFormat

BF16_LOADER, EIGHT_BIT_LOADER = "aiter.tuned_gemm", "aiter.ops.gemm_op_a8w8"
_TRITON = "aiter.ops.triton.gemm.basic"
_BLOCKSCALE = "csrc/ck_gemm_a8w8_blockscale"
_BLOCKSCALE_TILES = (f"{_BLOCKSCALE}/gemm_a8w8_blockscale_cktile_instance.py", f"{_BLOCKSCALE}/gen_instances_cktile.py")


def _ck(table: TableFormat, libtype: str, sources: tuple[str, str], listing: str = "kernels_list") -> Ck:
    """aiter names a CK library's functions and modules after its table."""
    stem = f"gemm_{table.op}" if libtype == "ck" else f"gemm_{table.op}_{libtype}"
    return Ck(
        table=table,
        libtype=libtype,
        entries=(f"{EIGHT_BIT_LOADER}:gemm_{table.op}_{libtype}",),
        public="gemm_a8w8_CK" if table is tables.A8W8_TABLE else f"gemm_{table.op}",
        module=f"module_{stem}",
        sources=sources,
        listing=listing,
        tuning_entry=f"{stem}_tune",
        can_split=table is not tables.BLOCKSCALE_BPRESHUFFLE_TABLE,
    )


def _in(directory: str, catalogue: str) -> tuple[str, str]:
    return f"csrc/{directory}/{catalogue}.py", f"csrc/{directory}/gen_instances.py"


HIPBLASLT = Library(table=BF16_TABLE, libtype="hipblaslt", entries=(f"{BF16_LOADER}:hipb_mm",))

# Within a table, the first that claims to be the default is.
LIBRARIES = (
    Skinny(
        table=BF16_TABLE,
        libtype="skinny",
        entries=("aiter:wv_splitk_small_fp16_bf16", "aiter:wvSpltK", "aiter:LLMM1"),
    ),
    Bf16Asm(
        table=BF16_TABLE,
        libtype="asm",
        entries=(f"{BF16_LOADER}:gemm_a16w16_asm",),
        sources=("hsa/*/bf16gemm/bf16gemm_fp32bf16.csv",),
    ),
    flydsl.Hgemm(
        table=BF16_TABLE,
        libtype="flydsl",
        entries=("aiter.ops.flydsl.gemm_kernels:flydsl_hgemm",),
        sources=(flydsl.HGEMM,),
    ),
    opus.Bf16Opus(
        table=BF16_TABLE,
        libtype="opus",
        entries=("aiter.ops.opus.gemm_op_a16w16:_opus_gemm_a16w16_tune_raw",),
        module=opus.MODULE,
        sources=(opus.CATALOGUE, opus.TUNER),
    ),
    Torch(
        table=BF16_TABLE,
        libtype="torch",
        entries=("torch.nn.functional:linear", "torch:_scaled_mm"),
        kernel_name="native",
    ),
    Bf16Triton(table=BF16_TABLE, libtype="triton", entries=(f"{_TRITON}.gemm_a16w16:gemm_a16w16",), kernel_name="auto"),
    HIPBLASLT,
    _ck(
        tables.BLOCKSCALE_TABLE,
        "ck",
        _in("ck_gemm_a8w8_blockscale", "gemm_a8w8_blockscale_instance"),
        "candidate_kernels_dict",
    ),
    _ck(tables.BLOCKSCALE_TABLE, "cktile", _BLOCKSCALE_TILES, "candidate_kernels_cktile_dict"),
    _ck(
        tables.BLOCKSCALE_BPRESHUFFLE_TABLE,
        "ck",
        _in("ck_gemm_a8w8_blockscale_bpreshuffle", "gemm_a8w8_blockscale_bpreshuffle_common"),
    ),
    _ck(tables.BLOCKSCALE_BPRESHUFFLE_TABLE, "cktile", _BLOCKSCALE_TILES, "candidate_kernels_cktile_dict"),
    EightBitAsm(
        table=tables.BLOCKSCALE_BPRESHUFFLE_TABLE,
        libtype="asm",
        entries=(f"{EIGHT_BIT_LOADER}:gemm_a8w8_blockscale_bpreshuffle_asm",),
        public="gemm_a8w8_blockscale_bpreshuffle",
        sources=(
            "hsa/*/fp8gemm_blockscale/fp8gemm_bf16_blockscale.csv",
            "csrc/py_itfs_cu/asm_a8w8_blockscale_bpreshuffle.cu",
        ),
    ),
    opus.Opus(
        table=tables.BLOCKSCALE_BPRESHUFFLE_TABLE,
        libtype="opus",
        entries=("aiter.ops.opus.gemm_op_a8w8:_opus_gemm_a8w8_blockscale_bpreshuffle_tune_raw",),
        public="gemm_a8w8_blockscale_bpreshuffle",
        devices=("gfx942",),
        module=opus.MODULE,
        sources=(opus.CATALOGUE,),
    ),
    Single(
        table=tables.BLOCKSCALE_BPRESHUFFLE_TABLE,
        libtype="triton",
        entries=(f"{_TRITON}.gemm_a8w8_blockscale:gemm_a8w8_blockscale_preshuffle",),
        public="gemm_a8w8_blockscale_bpreshuffle",
        kernel_name="triton",
    ),
    _ck(tables.BPRESHUFFLE_TABLE, "ck", _in("ck_gemm_a8w8_bpreshuffle", "gemm_a8w8_bpreshuffle_common")),
    _ck(tables.BPRESHUFFLE_TABLE, "cktile", _in("cktile_gemm_a8w8_bpreshuffle", "gemm_a8w8_bpreshuffle_cktile_common")),
    flydsl.Preshuffle(
        table=tables.BPRESHUFFLE_TABLE,
        libtype="flydsl",
        entries=(
            "aiter.ops.flydsl.gemm_kernels:flydsl_preshuffle_gemm_a8",
            "aiter.ops.flydsl.gemm_a8w8_bpreshuffle_8wave:flydsl_8wave_gemm_a8",
        ),
        public="gemm_a8w8_bpreshuffle",
        sources=(flydsl.PRESHUFFLE, flydsl.EIGHT_WAVES),
    ),
    EightBitAsm(
        table=tables.BPRESHUFFLE_TABLE,
        libtype="asm",
        entries=(f"{EIGHT_BIT_LOADER}:gemm_a8w8_asm",),
        public="gemm_a8w8_ASM",
        sources=("hsa/*/i8gemm/i8gemm_bf16_perTokenI8.csv", "csrc/py_itfs_cu/asm_gemm_a8w8.cu"),
    ),
    _ck(tables.A8W8_TABLE, "ck", _in("ck_gemm_a8w8", "gemm_a8w8_common")),
)


@cache
def libraries_of(table: TableFormat) -> dict[str, Library]:
    """By library type."""
    return {library.libtype: library for library in LIBRARIES if library.table is table}


def libtype_of(cells: Cells, shape: Shape) -> str:
    """The library type that aiter takes a row for. The a8w8 table has only CK, and shuffled int8 only ASM."""
    if isinstance(shape, EightBitShape) and shape.IS_SHUFFLED and shape.is_int8:
        return "asm"
    return cells.get("libtype", "ck") if tables.A8W8_TABLE.op != shape.OP else "ck"
