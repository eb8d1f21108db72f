"""What a library type of one table has to say about its kernels. Nothing here imports torch or aiter."""

import ast
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple

from tuner.aiter.modules import Module
from tuner.aiter.tree import AiterTree
from tuner.csv_files import Cells
from tuner.ops.gemm.rebuilding import TUNE_AGAIN, rebuild_advice
from tuner.ops.gemm.shape import GemmShape
from tuner.tables.format import TableFormat
from tuner.tables.shipped import shipped_table
from tuner.tables.table import Row

DEVICES = ("gfx950", "gfx942")
LDS_BYTES = {"gfx950": 160 * 1024, "gfx942": 64 * 1024}


class Unreadable(Exception):
    """A catalogue is missing, or is no longer written as we expect."""


class Target(NamedTuple):
    """An aiter on a device."""

    tree: AiterTree
    gfx: str
    cu_num: int


@dataclass(frozen=True)
class Kernel:
    id: int
    name: str
    traits: Any = None  # aiter's own description of it


@dataclass(frozen=True, eq=False, kw_only=True)
class Library:
    """The kernels that one `libtype` names in one table. A subclass serves each kind of library."""

    table: TableFormat
    libtype: str
    entries: tuple[str, ...]  # "module:function": the public op calls one of these to launch a kernel
    public: str = ""  # the loader's function that reads such rows, where the loader holds several
    devices: tuple[str, ...] = DEVICES
    module: str = ""  # the compiled module that holds only some of the kernels
    sources: tuple[str, ...] = ()  # patterns of the files that the catalogue is read from

    SPLITS: ClassVar[range] = range(1)  # the values of splitK that can work
    UNKNOWN_KERNEL: ClassVar[str] = "aiter raises"  # what follows from a kernel that the library lacks
    # What runs where `is_default`: a kernel that a row can name too, or else what aiter's lookup returns on a miss.
    DEFAULT_KERNEL: ClassVar[str] = ""
    DEFAULT_ROW: ClassVar[Mapping[str, object] | None] = None

    @property
    def family_name(self) -> str:
        return f"aiter_{self.table.op}_{self.libtype}"

    def is_in(self, tree: AiterTree) -> bool:
        """Whether this aiter launches rows of this library type."""
        return f'"{self.libtype}"' in self.dispatch_source(tree)

    def serves(self, tree: AiterTree, gfx: str) -> bool:
        """False where this aiter has these kernels only for other architectures."""
        return True

    def dispatch_source(self, tree: AiterTree) -> str:
        return _source(tree, self.table.loader, self.public)

    def takes(self, shape: Any) -> bool:
        """Whether it has kernels for the shape's types."""
        return True

    def read(self, tree: AiterTree, gfx: str) -> list[Kernel]:
        """The catalogue. It may raise anything."""
        return []

    def kernels(self, target: Target) -> Mapping[str, Kernel]:
        """The catalogue by name, with the first id where a name repeats. Raises Unreadable."""
        return self._catalogue(target).by_name

    def numbered(self, target: Target) -> Mapping[int, Kernel]:
        """The catalogue by id. Raises Unreadable."""
        return self._catalogue(target).by_id

    def _catalogue(self, target: Target) -> "_Catalogue":
        found = _read(self, target.tree, target.gfx)
        if isinstance(found, str):
            raise Unreadable(found)
        return found

    def splits(self, kernel: Kernel, shape: Any, target: Target) -> Collection[int]:
        """The values of splitK that are worth a trial; none where the kernel does not fit the shape."""
        return (0,)

    def slices(self, name: str, split: int, target: Target) -> int:
        """How many rounded parts add up to an output."""
        return 1

    def named(self, cells: Cells, target: Target) -> str:
        """The name of the kernel that a row chooses."""
        return cells.get("kernelName", "")

    def renamed(self, name: str) -> str:
        """What later releases call a kernel that was once called so."""
        return name

    def split(self, cells: Cells, tree: AiterTree) -> int:
        """A row's splitK, or 0 where aiter passes it over."""
        return 0

    def has(self, cells: Cells, target: Target) -> bool:
        """Whether aiter knows the kernel that a row chooses. Raises Unreadable."""
        return not self.sources or self.named(cells, target) in self.kernels(target)

    def faults(self, cells: Cells, shape: Any, target: Target) -> Iterator[str]:
        """Why aiter raises on a row whose kernel it has. M is left to `batch_limit`."""
        yield from ()

    def batch_limit(self, cells: Cells, shape: Any, target: Target) -> tuple[int, str] | None:
        """The largest M that the row's kernel takes in this layer, and why."""
        return None

    def is_default(self, shape: Any, target: Target) -> bool:
        """Whether aiter turns to this library when no row serves the shape."""
        return False

    def unbuilt_effect(self, row: Row, target: Target) -> str | None:
        """What a stock build of aiter does with the row, where it lacks the kernel."""
        return None

    def modules_for(self, row: Row, target: Target) -> list[Module]:
        """The compiled modules that may have been built without the row's kernel."""
        return [Module(self.module)] if self.unbuilt_effect(row, target) else []

    def rebuild_advice(self, tree: AiterTree, then: str = TUNE_AGAIN) -> str:
        return rebuild_advice(tree, self.module, then)

    def shipped(self, target: Target) -> list[Row]:
        """aiter's own rows of this library type for the device. A build leaves out those of another CU count."""
        rows = (row for row in _shipped(self.table, target.tree) if row.key[:2] == (target.gfx, target.cu_num))
        return [row for row in rows if row.cells.get("libtype", "ck") == self.libtype]


def output_tiles(shape: GemmShape, tile_m: int, tile_n: int) -> int:
    return -(-shape.m // tile_m) * -(-shape.n // tile_n)


class _Catalogue(NamedTuple):
    by_name: dict[str, Kernel]
    by_id: dict[int, Kernel]


@cache
def _read(library: Library, tree: AiterTree, gfx: str) -> _Catalogue | str:
    """The catalogue, or why there is none."""
    try:
        kernels = library.read(tree, gfx)
    except Exception as error:  # we run aiter's code here, and a later release can change it in any way
        return f"{type(error).__name__}: {error}"
    by_name: dict[str, Kernel] = {}
    for kernel in kernels:
        by_name.setdefault(kernel.name, kernel)
    return _Catalogue(by_name, {kernel.id: kernel for kernel in kernels})


@cache
def _shipped(fmt: TableFormat, tree: AiterTree) -> tuple[Row, ...]:
    return shipped_table(fmt, tree).rows


@cache
def _source(tree: AiterTree, file: str, function: str) -> str:
    """The text of a function, or of the whole file where none is named; empty if this aiter lacks it."""
    path = tree.path(file)
    text = path.read_text(encoding="utf-8") if path.is_file() else ""
    if not function:
        return text
    found = [node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef) and node.name == function]
    return "\n".join(text.splitlines()[found[0].lineno - 1 : found[0].end_lineno]) if found else ""
