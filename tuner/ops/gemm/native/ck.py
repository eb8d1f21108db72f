"""CK and CKTile kernels. A serving build holds only those of the table that was active when it was compiled."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

from tuner.aiter.modules import Module
from tuner.aiter.tree import AiterTree
from tuner.aiter.whole_file import run_file
from tuner.csv_files import Cells
from tuner.ops.gemm.a8w8.tables import EightBitShape
from tuner.ops.gemm.native.library import Kernel, Library, Target, output_tiles
from tuner.tables.table import Key, Row

_MOST_GROUPS_PER_CU = 4  # slices are for filling the device, and beyond this it is full
# Each catalogue has its own words for the tile.
_TILE_FIELDS = (("MPerBLOCK", "NPerBLOCK", "KPerBLOCK"), ("MTile", "NTile", "KTile"), ("M_Tile", "N_Tile", "K_Tile"))


@dataclass(frozen=True, eq=False, kw_only=True)
class Ck(Library):
    """splitK is the log2 of the number of slices. `sources` are the catalogue and the generator of the module."""

    listing: str  # the catalogue's name in its file
    tuning_entry: str  # aiter's function that launches any of the kernels by id
    can_split: bool = True

    SPLITS: ClassVar[range] = range(7)
    SILENTLY_ANOTHER: ClassVar[str] = "silently runs another kernel"
    UNKNOWN_KERNEL: ClassVar[str] = "aiter fails when it builds or launches the row"

    def is_in(self, tree: AiterTree) -> bool:
        return super().is_in(tree) if "libtype" in self.table.columns else bool(self.dispatch_source(tree))

    def takes(self, shape: EightBitShape) -> bool:
        return not (shape.IS_SHUFFLED and shape.is_int8)

    def read(self, tree: AiterTree, gfx: str) -> list[Kernel]:
        listed = run_file(tree.path(self.sources[0]), {"get_gfx": lambda: gfx})[self.listing]
        return [Kernel(index, instance.name, _tile(instance)) for index, instance in listed.items()]

    def goes_by_name(self, tree: AiterTree) -> bool:
        """Whether Python passes the row's name on. If not, a map of shapes that is compiled in picks the kernel."""
        return "kernelName=kernelName" in self.dispatch_source(tree)

    def is_built_from_ids(self, tree: AiterTree) -> bool:
        return not tree.mentions(self.sources[1], "kernels_by_name=")

    def _honours_split(self, tree: AiterTree) -> bool:
        return self.can_split and "splitK" in self.dispatch_source(tree)

    def splits(self, kernel: Kernel, shape: EightBitShape, target: Target) -> Collection[int]:
        if not self._honours_split(target.tree):
            return (0,)
        tile_m, tile_n, tile_k = kernel.traits
        tiles = output_tiles(shape, tile_m, tile_n)
        room = _MOST_GROUPS_PER_CU * target.cu_num
        return [0, *(s for s in self.SPLITS[1:] if tiles << s <= room and tile_k << s < 2 * shape.k)]

    def slices(self, name: str, split: int, target: Target) -> int:
        return 1 << min(max(split, 0), self.SPLITS[-1])

    def named(self, cells: Cells, target: Target) -> str:
        """The name, since ids drift between releases. The id stands in where aiter builds from it alone."""
        name = cells["kernelName"]
        if name in self.kernels(target) or not self.is_built_from_ids(target.tree):
            return name
        kernel = self.numbered(target).get(int(cells.get("kernelId", -1)))
        return kernel.name if kernel else name

    def split(self, cells: Cells, tree: AiterTree) -> int:
        return int(cells.get("splitK", 0)) if self._honours_split(tree) else 0

    def faults(self, cells: Cells, shape: EightBitShape, target: Target) -> Iterator[str]:
        split = self.split(cells, target.tree)
        if not 0 <= split < shape.k.bit_length():
            yield f"splitK is the log2 of the number of slices here, and K = {shape.k} has no 2^{split} slices"

    def is_default(self, shape: EightBitShape, target: Target) -> bool:
        return self.libtype == "ck"

    def unbuilt_effect(self, row: Row, target: Target) -> str | None:
        name, (by_key, names) = row.cells["kernelName"], _built(self, target)
        if self.goes_by_name(target.tree):
            holds_all = target.tree.mentions(self.sources[1], r"runtime_kernels\.update\(")
            return None if holds_all or name in names else "raises an error"
        return None if by_key.get(row.key) == name else self.SILENTLY_ANOTHER

    def modules_for(self, row: Row, target: Target) -> list[Module]:
        if self.goes_by_name(target.tree):
            return [Module(self.module, row.cells["kernelName"])]
        return super().modules_for(row, target)

    def stock_map(self, target: Target) -> Mapping[Key, str]:
        """The kernel for each key in a build from aiter's own rows."""
        return _built(self, target)[0]


def _tile(instance: object) -> tuple[int, ...]:
    fields = next((fields for fields in _TILE_FIELDS if hasattr(instance, fields[0])), _TILE_FIELDS[0])
    return tuple(getattr(instance, field) for field in fields)


@cache
def _built(library: Ck, target: Target) -> tuple[dict[Key, str], set[str]]:
    """What a build from aiter's own rows holds."""
    by_key = {row.key: row.cells["kernelName"] for row in library.shipped(target)}
    return by_key, set(by_key.values())
