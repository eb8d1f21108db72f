"""The libraries whose kernels no file of aiter's lists."""

from collections.abc import Collection

from tuner.core.candidate import Candidate
from tuner.core.shape import Shape
from tuner.ops.catalogue import Catalogue
from tuner.ops.family import ShapeType
from tuner.ops.gemm.a8w8.tables import BLOCKSCALE_BPRESHUFFLE_TABLE, EightBitShape
from tuner.ops.gemm.bf16.table import BF16_TABLE, Bf16Shape
from tuner.ops.gemm.family import GemmKernel
from tuner.ops.gemm.native.family import LibraryFamily
from tuner.support.csv_files import Cells

_SKINNY_MOST_ROWS = 16
_TRITON = "aiter.ops.triton.gemm.basic"


def _named(*names: str) -> Catalogue[GemmKernel]:
    return Catalogue("fixed", (), lambda source: [GemmKernel(index, name) for index, name in enumerate(names)])


class Bf16Skinny(LibraryFamily[Bf16Shape]):
    """These are three kernels for a few rows, chosen by solidx. aiter's default and its tuner use only the last."""

    name = "aiter_bf16_skinny"
    table = BF16_TABLE
    libtype = "skinny"
    catalogue = _named("sol0", "sol1", "sol2")
    entries = ("aiter:wv_splitk_small_fp16_bf16", "aiter:wvSpltK", "aiter:LLMM1")

    def does(self, shape: Shape) -> bool:
        return isinstance(shape, Bf16Shape) and not (shape.is_fp8 or shape.scaled or shape.shuffled)

    def splits(self, kernel: GemmKernel, shape: Bf16Shape) -> Collection[int]:
        return (0,) if kernel.name == "sol2" and self.default(shape) else ()

    def chosen(self, cells: Cells) -> tuple[str, int]:
        return f"sol{cells['solidx']}", 0

    def batch_limit(self, cells: Cells, shape: Bf16Shape) -> tuple[int, str]:
        return _SKINNY_MOST_ROWS, "skinny kernels are for a few rows"

    def default(self, shape: Bf16Shape) -> Candidate | None:
        most_n = self.machine.device.cu_num * (2 if shape.m == 1 else 1)
        most_k = next((k for m, k in ((4, 9216), (8, 5120), (_SKINNY_MOST_ROWS, 256)) if shape.m <= m), 0)
        return self.candidate("sol2", 0) if shape.k % 8 == 0 and shape.n <= most_n and shape.k <= most_k else None


class _OneCall(LibraryFamily[ShapeType]):
    """There is nothing to choose. The kernel's name is the one that aiter's tuner writes, and aiter ignores it."""

    def chosen(self, cells: Cells) -> tuple[str, int]:
        return self.listing.kernels[0].name, 0


class Bf16Torch(_OneCall[Bf16Shape]):
    name = "aiter_bf16_torch"
    table = BF16_TABLE
    libtype = "torch"
    catalogue = _named("native")
    entries = ("torch.nn.functional:linear", "torch:_scaled_mm")

    def does(self, shape: Shape) -> bool:
        return isinstance(shape, Bf16Shape) and not shape.shuffled

    def default(self, shape: Bf16Shape) -> Candidate:
        return self.candidate("native", 0)


class Bf16Triton(_OneCall[Bf16Shape]):
    """This is aiter's Triton GEMM, as its JSON files configure it."""

    name = "aiter_bf16_triton"
    table = BF16_TABLE
    libtype = "triton"
    catalogue = _named("auto")
    entries = (f"{_TRITON}.gemm_a16w16:gemm_a16w16",)

    def does(self, shape: Shape) -> bool:
        return isinstance(shape, Bf16Shape) and not (shape.scaled or shape.shuffled)


class BlockscaleBpreshuffleTriton(_OneCall[EightBitShape]):
    name = "aiter_a8w8_blockscale_bpreshuffle_triton"
    table = BLOCKSCALE_BPRESHUFFLE_TABLE
    libtype = "triton"
    catalogue = _named("triton")
    entries = (f"{_TRITON}.gemm_a8w8_blockscale:gemm_a8w8_blockscale_preshuffle",)
    public = "gemm_a8w8_blockscale_bpreshuffle"
