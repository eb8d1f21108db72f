"""ASM kernels. They are loaded by name from their code objects, so a new row needs no rebuild."""

import csv
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from tuner.aiter.tree import AiterTree
from tuner.csv_files import Cells
from tuner.ops.gemm.a8w8.tables import EightBitShape
from tuner.ops.gemm.bf16.table import Bf16Shape
from tuner.ops.gemm.native.library import Kernel, Library, Target, output_tiles
from tuner.ops.gemm.shape import BF16, FP32
from tuner.padding import round_up

_MOST_SPLIT_TILES = 1024  # the bf16 kernels count finished slices in an array of this size
_SLICE_STEP = 128  # of the 8-bit kernels


class _Traits(NamedTuple):
    tile_m: int
    tile_n: int
    splits: bool
    shuffled: bool
    has_bias: bool
    step_k: int


@dataclass(frozen=True, eq=False, kw_only=True)
class _Asm(Library):
    """splitK is the number of slices. An id is only a label. `sources` has a `*` for the architecture."""

    def _listing(self, tree: AiterTree, gfx: str) -> Path:
        return tree.path(self.sources[0].replace("*", gfx))

    def serves(self, tree: AiterTree, gfx: str) -> bool:
        """Where no architecture has the file, it has moved, and that calls for a warning instead."""
        having = [device for device in self.devices if self._listing(tree, device).is_file()]
        return gfx in having or not having

    def read(self, tree: AiterTree, gfx: str) -> list[Kernel]:
        lines = self._listing(tree, gfx).read_text(encoding="utf-8").splitlines()
        # The tables spell their titles differently: tileM, tile_m.
        listed = (
            {title.lower().replace("_", ""): cell for title, cell in row.items()} for row in csv.DictReader(lines)
        )
        return [Kernel(index, cells["knlname"], _traits(cells)) for index, cells in enumerate(listed)]

    def slices(self, name: str, split: int, target: Target) -> int:
        return max(split, 1) if name else self.SPLITS[-1]  # without a name, aiter chooses

    def split(self, cells: Cells, tree: AiterTree) -> int:
        return int(cells.get("splitK", 1))


def _traits(cells: Cells) -> _Traits:
    flags = (cells["splitk"] == "1", cells["bpreshuffle"] == "1", cells.get("bias") == "1")
    return _Traits(int(cells["tilem"]), int(cells["tilen"]), *flags, int(cells.get("subk", _SLICE_STEP)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Bf16Asm(_Asm):
    SPLITS: ClassVar[range] = range(1, 17)
    DEFAULT_ROW: ClassVar[Mapping[str, object]] = {"libtype": "asm", "solidx": 0, "splitK": None, "kernelName": None}

    def takes(self, shape: Bf16Shape) -> bool:
        return shape.dtype == BF16 and shape.outdtype in (BF16, FP32) and not shape.scaled

    def splits(self, kernel: Kernel, shape: Bf16Shape, target: Target) -> Collection[int]:
        traits: _Traits = kernel.traits
        if shape.k % 64 or _misfit(traits, shape):
            return ()
        if not traits.splits:
            return (1,)
        tiles = output_tiles(shape, traits.tile_m, traits.tile_n)
        if tiles > _MOST_SPLIT_TILES:
            return ()
        useful = max(target.cu_num // tiles, 4)
        return range(2, min(useful, shape.k // traits.step_k, self.SPLITS[-1]) + 1)

    def faults(self, cells: Cells, shape: Bf16Shape, target: Target) -> Iterator[str]:
        name, split = cells["kernelName"], self.split(cells, target.tree)
        traits: _Traits = self.kernels(target)[name].traits
        if misfit := _misfit(traits, shape):
            yield f"{name} {misfit}"
        elif split >= 0 and (min(split, shape.k // traits.step_k) > 1) != traits.splits:
            yield f"{name} needs {'2 to 16 slices' if traits.splits else 'splitK = 1'}, and splitK counts them here"

    def batch_limit(self, cells: Cells, shape: Bf16Shape, target: Target) -> tuple[int, str] | None:
        traits: _Traits = self.kernels(target)[cells["kernelName"]].traits
        most = _MOST_SPLIT_TILES // -(-shape.n // traits.tile_n) * traits.tile_m
        return (most, f"a split ASM kernel takes {_MOST_SPLIT_TILES} tiles of output") if traits.splits else None

    def is_default(self, shape: Bf16Shape, target: Target) -> bool:
        return shape.shuffled and target.gfx != "gfx942" and shape.n % 64 == shape.k % 64 == 0


def _misfit(traits: _Traits, shape: Bf16Shape) -> str | None:
    if traits.shuffled != shape.shuffled:
        return f"is for {'shuffled' if traits.shuffled else 'plain'} weights"
    if shape.bias and not traits.has_bias:
        return "takes no bias"
    return f"needs N to be a multiple of {traits.tile_n}" if shape.n % traits.tile_n else None


@dataclass(frozen=True, eq=False, kw_only=True)
class EightBitAsm(_Asm):
    """For int8 scaled by row, or FP8 scaled by block. The second of `sources` is the launcher."""

    SPLITS: ClassVar[range] = range(1, 9)

    def is_in(self, tree: AiterTree) -> bool:
        # The int8 kernels have a public op of their own, which does not look at libtype.
        return bool(self.dispatch_source(tree)) if self.public.endswith("_ASM") else super().is_in(tree)

    def takes(self, shape: EightBitShape) -> bool:
        return shape.HAS_BLOCKS or shape.is_int8

    def splits(self, kernel: Kernel, shape: EightBitShape, target: Target) -> Collection[int]:
        traits: _Traits = kernel.traits
        if not traits.shuffled or self._misfit(traits, shape):
            return ()
        return [split for split in self.SPLITS if _fills(shape.k, split)] if traits.splits else (1,)

    def slices(self, name: str, split: int, target: Target) -> int:
        return max(split, 1)

    def faults(self, cells: Cells, shape: EightBitShape, target: Target) -> Iterator[str]:
        name, split = cells["kernelName"], self.split(cells, target.tree)
        traits: _Traits = self.kernels(target)[name].traits
        if self._misfit(traits, shape):
            yield f"{name} needs N to be a multiple of {traits.tile_n} and K of {_SLICE_STEP}"
        elif traits.splits and split > 0 and not _fills(shape.k, split) and self._refuses_empty_slices(target.tree):
            yield f"splitK counts the slices here, and K = {shape.k} leaves one of {split} empty"

    def _refuses_empty_slices(self, tree: AiterTree) -> bool:
        """Older launchers use fewer slices instead."""
        return tree.mentions(self.sources[1], r"== actual_(splitK|ksplit)")

    def _misfit(self, traits: _Traits, shape: EightBitShape) -> bool:
        return shape.HAS_BLOCKS and bool(shape.n % traits.tile_n or shape.k % _SLICE_STEP)

    def is_default(self, shape: EightBitShape, target: Target) -> bool:
        return shape.is_int8


def _fills(k: int, slices: int) -> bool:
    """Whether the last slice still holds something, once each is rounded up to whole steps."""
    return (slices - 1) * round_up(-(-k // slices), _SLICE_STEP) < k
