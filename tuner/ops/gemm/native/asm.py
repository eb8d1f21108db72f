"""ASM kernels. They are loaded by name from their code objects, so a new row needs no rebuild."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from tuner.core.candidate import Candidate
from tuner.core.shape import Shape, round_up
from tuner.ops.catalogue import Catalogue, Source
from tuner.ops.family import ShapeType, Space
from tuner.ops.finding import Finding
from tuner.ops.gemm.a8w8.tables import BLOCKSCALE_BPRESHUFFLE_TABLE, BPRESHUFFLE_TABLE, BpreshuffleShape, EightBitShape
from tuner.ops.gemm.bf16.table import BF16_TABLE, Bf16Shape
from tuner.ops.gemm.family import GemmKernel, choice_of, output_tiles
from tuner.ops.gemm.native.family import LibraryFamily, row_error
from tuner.ops.gemm.shape import BF16, BF16_LOADER, EIGHT_BIT_LOADER, FP32
from tuner.support.csv_files import Cells

_MOST_SPLIT_TILES = 1024  # the bf16 kernels count finished slices in an array of this size
_MOST_BF16_SLICES, _MOST_SLICES = 16, 8
_SLICE_STEP = 128  # of the 8-bit kernels


class _Traits(NamedTuple):
    tile_m: int
    tile_n: int
    splits: bool
    shuffled: bool
    has_bias: bool
    step_k: int


def _catalogue(listed_in: str, *launcher: str) -> Catalogue[GemmKernel]:
    """`listed_in` has a `*` for the architecture. An id is only a label."""

    def read(source: Source) -> Iterator[GemmKernel]:
        for index, cells in enumerate(source.rows(listed_in.replace("*", source.gfx))):
            flags = (cells["splitk"] == "1", cells["bpreshuffle"] == "1", cells.get("bias") == "1")
            traits = _Traits(int(cells["tilem"]), int(cells["tilen"]), *flags, int(cells.get("subk", _SLICE_STEP)))
            yield GemmKernel(index, cells["knlname"], traits)

    return Catalogue("ASM", (listed_in, *launcher), read)


class _AsmFamily(LibraryFamily[ShapeType]):
    """splitK is the number of slices."""

    libtype = "asm"

    def absence(self) -> str | None:
        """Where no architecture has the list, it has moved, and that calls for a warning instead."""
        having = [gfx for gfx in self.devices if self.tree.path(self.catalogue.files[0].replace("*", gfx)).is_file()]
        is_elsewhere = having and self.machine.device.gfx not in having
        return super().absence() or (
            f"this aiter has no such kernels for {self.machine.device.gfx}" if is_elsewhere else None
        )

    def chosen(self, cells: Cells) -> tuple[str, int]:
        return cells.get("kernelName", ""), int(cells.get("splitK", 1))

    def slices(self, candidate: Candidate) -> int:
        return max(choice_of(candidate)[1], 1)


class Bf16Asm(_AsmFamily[Bf16Shape]):
    name = "aiter_bf16_asm"
    table = BF16_TABLE
    catalogue = _catalogue("hsa/*/bf16gemm/bf16gemm_fp32bf16.csv")
    allowed: Space = {"splitK": range(1, _MOST_BF16_SLICES + 1)}
    entries = (f"{BF16_LOADER}:gemm_a16w16_asm",)
    default_row = {"libtype": "asm", "solidx": 0, "splitK": None, "kernelName": None}

    def does(self, shape: Shape) -> bool:
        return (
            isinstance(shape, Bf16Shape) and shape.dtype == BF16 and shape.outdtype in (BF16, FP32) and not shape.scaled
        )

    def splits(self, kernel: GemmKernel, shape: Bf16Shape) -> Collection[int]:
        traits: _Traits = kernel.traits
        if shape.k % 64 or _misfit(traits, shape):
            return ()
        if not traits.splits:
            return (1,)
        tiles = output_tiles(shape, traits.tile_m, traits.tile_n)
        if tiles > _MOST_SPLIT_TILES:
            return ()
        useful = max(self.machine.device.cu_num // tiles, 4)
        return range(2, min(useful, shape.k // traits.step_k, _MOST_BF16_SLICES) + 1)

    def slices(self, candidate: Candidate) -> int:
        return super().slices(candidate) if choice_of(candidate)[0] else _MOST_BF16_SLICES  # else aiter chooses

    def default(self, shape: Bf16Shape) -> Candidate | None:
        is_default = shape.shuffled and self.machine.device.gfx != "gfx942" and shape.n % 64 == shape.k % 64 == 0
        return Candidate(self.name) if is_default else None

    def row_findings(self, cells: Cells, shape: Bf16Shape) -> Iterator[Finding]:
        name, split = self.chosen(cells)
        traits: _Traits = self.kernel_named(name).traits
        if misfit := _misfit(traits, shape):
            yield row_error(f"{name} {misfit}")
        elif split >= 0 and (min(split, shape.k // traits.step_k) > 1) != traits.splits:
            needed = "2 to 16 slices" if traits.splits else "splitK = 1"
            yield row_error(f"{name} needs {needed}, and splitK counts them here")

    def batch_limit(self, cells: Cells, shape: Bf16Shape) -> tuple[int, str] | None:
        traits: _Traits = self.kernel_named(cells["kernelName"]).traits
        most = _MOST_SPLIT_TILES // -(-shape.n // traits.tile_n) * traits.tile_m
        return (most, f"a split ASM kernel takes {_MOST_SPLIT_TILES} tiles of output") if traits.splits else None


class _EightBitAsm(_AsmFamily[EightBitShape]):
    """The second file of its catalogue is the launcher."""

    allowed: Space = {"splitK": range(1, _MOST_SLICES + 1)}

    def splits(self, kernel: GemmKernel, shape: EightBitShape) -> Collection[int]:
        traits: _Traits = kernel.traits
        if not traits.shuffled or _misfits_blocks(traits, shape):
            return ()
        return [split for split in range(1, _MOST_SLICES + 1) if _fills(shape.k, split)] if traits.splits else (1,)

    def row_findings(self, cells: Cells, shape: EightBitShape) -> Iterator[Finding]:
        name, split = self.chosen(cells)
        traits: _Traits = self.kernel_named(name).traits
        is_strict = self.tree.capabilities.refuses_empty_slices(self.catalogue.files[1])
        if _misfits_blocks(traits, shape):
            yield row_error(f"{name} needs N to be a multiple of {traits.tile_n} and K of {_SLICE_STEP}")
        elif traits.splits and split > 0 and not _fills(shape.k, split) and is_strict:
            yield row_error(f"splitK counts the slices here, and K = {shape.k} leaves one of {split} empty")


class BlockscaleBpreshuffleAsm(_EightBitAsm):
    name = "aiter_a8w8_blockscale_bpreshuffle_asm"
    table = BLOCKSCALE_BPRESHUFFLE_TABLE
    catalogue = _catalogue(
        "hsa/*/fp8gemm_blockscale/fp8gemm_bf16_blockscale.csv", "csrc/py_itfs_cu/asm_a8w8_blockscale_bpreshuffle.cu"
    )
    entries = (f"{EIGHT_BIT_LOADER}:gemm_a8w8_blockscale_bpreshuffle_asm",)
    public = "gemm_a8w8_blockscale_bpreshuffle"


class BpreshuffleAsm(_EightBitAsm):
    """These are the int8 kernels, which have a public op of their own."""

    name = "aiter_a8w8_bpreshuffle_asm"
    table = BPRESHUFFLE_TABLE
    catalogue = _catalogue("hsa/*/i8gemm/i8gemm_bf16_perTokenI8.csv", "csrc/py_itfs_cu/asm_gemm_a8w8.cu")
    entries = (f"{EIGHT_BIT_LOADER}:gemm_a8w8_asm",)
    public = "gemm_a8w8_ASM"

    def does(self, shape: Shape) -> bool:
        return isinstance(shape, BpreshuffleShape) and shape.is_int8

    def default(self, shape: EightBitShape) -> Candidate:
        return Candidate(self.name)


def _misfits_blocks(traits: _Traits, shape: EightBitShape) -> bool:
    return shape.HAS_BLOCKS and bool(shape.n % traits.tile_n or shape.k % _SLICE_STEP)


def _misfit(traits: _Traits, shape: Bf16Shape) -> str | None:
    if traits.shuffled != shape.shuffled:
        return f"is for {'shuffled' if traits.shuffled else 'plain'} weights"
    if shape.bias and not traits.has_bias:
        return "takes no bias"
    return f"needs N to be a multiple of {traits.tile_n}" if shape.n % traits.tile_n else None


def _fills(k: int, slices: int) -> bool:
    """Tells whether the last slice still holds something, once each is rounded up to whole steps."""
    return (slices - 1) * round_up(-(-k // slices), _SLICE_STEP) < k
