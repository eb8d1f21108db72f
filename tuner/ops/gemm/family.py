"""The bases of the GEMM families: aiter's native kernels, each of a catalogue and with a splitK, and plain torch."""

from abc import abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from tuner.aiter.modules import FoundBy, Module
from tuner.aiter.tree import AiterTree
from tuner.core.candidate import Candidate
from tuner.core.machine import Device, Machine
from tuner.core.merge import shipped_table
from tuner.core.table import Key, Row, TableFormat
from tuner.ops.catalogue import Catalogue, Listing, Source
from tuner.ops.family import Family, ShapeType, SomeFamily, Space, TableFamily, Unsupported, matches
from tuner.ops.gemm.shape import Gemm, GemmShape
from tuner.support.csv_files import Cells

_SAMPLE_SIZES = {"M": "32", "N": "1024", "K": "1024"}


@dataclass(frozen=True)
class GemmKernel:
    id: int  # -1 for one that aiter launches by its name without listing it
    name: str
    traits: Any = None  # what its family needs to know of it


class CatalogueFamily(TableFamily[ShapeType]):
    """A subclass declares its catalogue, and says which splits suit a kernel. Each library has its own splitK."""

    catalogue: Catalogue[GemmKernel]
    parameters: tuple[str, ...] = ("kernelName", "splitK")

    @cached_property
    def listing(self) -> Listing[GemmKernel]:
        return self.catalogue.of(Source(self.tree, self.machine.device.gfx))

    @abstractmethod
    def splits(self, kernel: GemmKernel, shape: ShapeType) -> Collection[int]:
        """Returns the values of splitK that are worth a trial; none where the kernel does not fit the shape."""

    @abstractmethod
    def chosen(self, cells: Cells) -> tuple[str, int]:
        """Returns the kernel and the splitK that aiter takes from a row of this family."""

    def warnings(self) -> list[str]:
        self._fitting(self.table.shape_type.from_cells(_SAMPLE_SIZES), self.listing.kernels)
        if not (fault := self.listing.fault):
            return []
        cost = "so only those that rows name are tried"
        return [f"the kernels of {self.name} are unknown, as their catalogue cannot be read ({fault}), {cost}"]

    def knows(self, row: Row) -> bool:
        return self.chosen(row.cells)[0] in self.listing.by_name

    def candidates(self, shape: ShapeType, space: Space) -> list[Candidate]:
        fitting = self._fitting(shape, self.listing.by_name.values())
        return [self.candidate(kernel.name, split) for kernel, split in fitting if _is_listed(kernel, split, space)]

    def offers(self, shape: ShapeType, space: Space, candidate: Candidate) -> bool:
        name, split = choice_of(candidate)
        kernel = self.listing.by_name.get(name)
        return bool(kernel and _is_listed(kernel, split, space) and (kernel, split) in self._fitting(shape, [kernel]))

    def to_cells(self, candidate: Candidate) -> dict[str, str]:
        name, split = choice_of(candidate)
        cells = {self.table.id_column: str(self.kernel_named(name).id), "splitK": str(split), "kernelName": name}
        return {"libtype": self.libtype, **cells} if "libtype" in self.table.columns else cells

    def from_cells(self, cells: Cells) -> Candidate | None:
        is_ours = "libtype" not in self.table.columns or cells.get("libtype") == self.libtype
        return self.candidate(*self.chosen(cells)) if is_ours and not self.listing.fault else None

    def candidate(self, name: str, split: int) -> Candidate:
        return Candidate.of(self.name, {"kernelName": name, "splitK": split})

    def kernel_named(self, name: str) -> GemmKernel:
        if kernel := self.listing.find(name):
            return kernel
        if self.listing.fault:
            raise Unsupported(f"the catalogue of {self.name} cannot be read ({self.listing.fault})")
        raise Unsupported(f"this aiter has no kernel {name}")

    def kernel_numbered(self, number: int) -> GemmKernel | None:
        return self._by_id.get(number)

    @cached_property
    def _by_id(self) -> dict[int, GemmKernel]:
        return {kernel.id: kernel for kernel in self.listing.kernels}

    @cached_property
    def shipped(self) -> list[Row]:
        """Returns aiter's own rows of this family for the device. A build leaves out those of another CU count."""
        device = (self.machine.device.gfx, self.machine.device.cu_num)
        rows = (row for row in _shipped(self.table, self.tree) if row.key[:2] == device)
        return [row for row in rows if row.cells.get("libtype", self.libtype) == self.libtype]

    def _fitting(self, shape: Any, kernels: Iterable[GemmKernel]) -> list[tuple[GemmKernel, int]]:
        try:
            return [(kernel, split) for kernel in kernels for split in self.splits(kernel, shape)]
        except Exception as error:  # the rules are aiter's code too
            self.listing.blame(error)
            return []


class CkModuleFamily(CatalogueFamily[ShapeType]):
    """These are kernels of a module that holds only those of the table that was active when it was compiled."""

    module: str

    @cached_property
    def goes_by_name(self) -> bool:
        return self.tree.capabilities.gemm(self.table.loader).passes_name(self.module)

    def modules_for(self, row: Row) -> list[Module]:
        name = row.cells["kernelName"]
        if not self.goes_by_name:
            return [Module(self.module, f"{row.key.shape} {name}", FoundBy.SHAPE, self._stock_map.get(row.key) == name)]
        return [Module(self.module, name, FoundBy.NAME, self._builds_every_kernel or name in self._stock_names)]

    @cached_property
    def _builds_every_kernel(self) -> bool:
        return any(map(self.tree.capabilities.builds_every_kernel, self.catalogue.files[1:]))

    @cached_property
    def _stock_map(self) -> dict[Key, str]:
        """Returns the kernel for each key in a build from aiter's own rows."""
        return {row.key: row.cells["kernelName"] for row in self.shipped}

    @cached_property
    def _stock_names(self) -> set[str]:
        return set(self._stock_map.values())


@cache
def family_on(kind: type[SomeFamily], tree: AiterTree | None, gfx: str, cu_num: int) -> SomeFamily:
    """Returns the family as it reads the rows of a device, which need not be present."""
    return kind(Machine(Device(gfx, cu_num), aiter=tree))


def choice_of(candidate: Candidate) -> tuple[str, int]:
    values = candidate.values()
    return str(values.get("kernelName", "")), int(values.get("splitK", 0))


def output_tiles(shape: GemmShape, tile_m: int, tile_n: int) -> int:
    return -(-shape.m // tile_m) * -(-shape.n // tile_n)


def _is_listed(kernel: GemmKernel, split: int, space: Space) -> bool:
    """A family whose kernels no file lists has no space of its own, so anything is listed."""
    names = space.get("kernelName", ["*"])
    return split in space.get("splitK", [split]) and (matches(kernel.name, names) or kernel.id in names)


@cache
def _shipped(fmt: TableFormat, tree: AiterTree) -> tuple[Row, ...]:
    return shipped_table(fmt, tree).rows


class TorchFamily(Family[Gemm]):
    """This is a GEMM in plain torch, with which the whole pipeline runs on any device and without aiter."""

    parameters = ()

    @property
    def is_opt_in(self) -> bool:
        """Beside aiter's kernels it would only cost time: where a row can name torch, aiter's own call takes part."""
        return self.machine.device.is_amd and self.machine.aiter is not None and not self.machine.aiter_fault

    def refusal(self, shape: Gemm) -> str | None:
        return shape.refusal_on(self.machine.device)
