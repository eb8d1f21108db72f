"""The keys and the columns of the four 8-bit tables."""

from dataclasses import dataclass
from typing import ClassVar

from typing_extensions import Self

from tuner.aiter.tree import AiterTree
from tuner.core.table import TableFormat
from tuner.ops.gemm.shape import FP8, FP8_FNUZ, INT8, GemmShape, LibtypeTable, dtype_cell
from tuner.quant.sizes import SCALE_BLOCK, fp8_of
from tuner.support.csv_files import Cells, whole_number

_LOADER = "aiter/ops/gemm_op_a8w8.py"


@dataclass(frozen=True, order=True)
class EightBitShape(GemmShape):
    """This is 8-bit [m, k] times 8-bit [n, k], each with scales, to bf16 [m, n]."""

    HAS_BLOCKS: ClassVar[bool] = False  # else a scale for each token and each channel
    IS_SHUFFLED: ClassVar[bool] = False

    def dtype_on(self, gfx: str) -> str:
        """Returns the type of both matrices. Where the key does not say, it is the device's FP8."""
        return f"torch.{fp8_of(gfx)}"

    @property
    def is_int8(self) -> bool:
        return False

    @property
    def scale_dtype(self) -> str:
        """aiter's tuning module for plain int8 is built only for bf16 scales. Its public op takes those too."""
        return "bfloat16" if self.is_int8 and not self.IS_SHUFFLED else "float32"

    @property
    def scale_sizes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """Returns the sizes of the activations' scales and of the weights'."""
        if not self.HAS_BLOCKS:
            return (self.m, 1), (self.n, 1)
        across = -(-self.k // SCALE_BLOCK)
        return (self.m, across), (-(-self.n // SCALE_BLOCK), across)

    @property
    def element_bytes(self) -> tuple[float, float, float]:
        return 1, 1, 2

    def fault(self) -> str | None:
        if self.IS_SHUFFLED and (self.n % 16 or self.k % 32):
            return f"shuffled weights need N to be a multiple of 16 and K of 32, not {self.n} and {self.k}"
        return self.unsupported()


@dataclass(frozen=True, order=True)
class RowScaledShape(EightBitShape):
    """Has a scale for each token and each channel. Its key names its type."""

    COLUMNS: ClassVar[tuple[str, ...]] = (*GemmShape.SIZES, "q_dtype_w")

    q_dtype_w: str = FP8

    @classmethod
    def from_cells(cls, cells: Cells) -> Self:
        m, n, k = (whole_number(cells, column) for column in cls.SIZES)
        return cls(m, n, k, dtype_cell(cells, "q_dtype_w", FP8))

    def dtype_on(self, gfx: str) -> str:
        return self.q_dtype_w

    @property
    def is_int8(self) -> bool:
        return self.q_dtype_w == INT8

    def unsupported(self) -> str | None:
        if self.q_dtype_w not in (FP8, FP8_FNUZ, INT8):
            return f"the {self.OP} table is tuned for FP8 (e4m3) and int8, not {self.q_dtype_w}"
        return None


@dataclass(frozen=True, order=True)
class A8w8Shape(RowScaledShape):
    OP: ClassVar[str] = "a8w8"

    def row_batches(self, tree: AiterTree | None = None) -> tuple[int, int]:
        """The kernel comes from a compiled map that pads M only to 16 or a power of two, and M = 1 not at all."""
        batch = 1 if self.m == 1 else max(self._padded()[1], 16)
        return batch, batch


@dataclass(frozen=True, order=True)
class BpreshuffleShape(RowScaledShape):
    OP: ClassVar[str] = "a8w8_bpreshuffle"
    IS_SHUFFLED: ClassVar[bool] = True


@dataclass(frozen=True, order=True)
class BlockscaleShape(EightBitShape):
    OP: ClassVar[str] = "a8w8_blockscale"
    HAS_BLOCKS: ClassVar[bool] = True


@dataclass(frozen=True, order=True)
class BlockscaleBpreshuffleShape(BlockscaleShape):
    """The scales of its activations are stored column by column."""

    OP: ClassVar[str] = "a8w8_blockscale_bpreshuffle"
    IS_SHUFFLED: ClassVar[bool] = True


def _table(shape_type: type[EightBitShape], kernel_pattern: str, has_libtype: bool = True) -> TableFormat:
    libtype = ("libtype",) if has_libtype else ()
    return (LibtypeTable if has_libtype else TableFormat)(
        shape_type,
        stem=f"{shape_type.OP}_tuned_gemm",
        variable=f"AITER_CONFIG_GEMM_{shape_type.OP.upper()}",
        loader=_LOADER,
        columns=(
            *("gfx", "cu_num", *shape_type.COLUMNS, *libtype),
            *("kernelId", "splitK", "us", "kernelName", "tflops", "bw", "errRatio"),
        ),
        kernel_columns=("kernelName",),
        choice_columns=(*libtype, "kernelName"),
        integer_columns=("kernelId", "splitK"),
        launch_columns=("splitK",),
        id_column="kernelId",
        text_columns=shape_type.COLUMNS[len(shape_type.SIZES) :],
        kernel_pattern=kernel_pattern,
    )


A8W8_TABLE = _table(A8w8Shape, "^a8w8_rowwise", has_libtype=False)
BPRESHUFFLE_TABLE = _table(BpreshuffleShape, "^a8w8_bpreshuffle|I8gemm|^flydsl_bpreshuf")
BLOCKSCALE_TABLE = _table(BlockscaleShape, "^a8w8_blockscale_(?!bpreshuffle)")
BLOCKSCALE_BPRESHUFFLE_TABLE = _table(
    BlockscaleBpreshuffleShape, "^a8w8_blockscale_(bpreshuffle|cktile)|fp8gemm|^opus_gemm_.*a8w8|^flydsl_mxfp8"
)
