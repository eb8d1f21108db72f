"""The description of one of aiter's tuned tables."""

from dataclasses import dataclass

from tuner.aiter.tree import AiterTree
from tuner.candidate import Candidate
from tuner.csv_files import Cells
from tuner.shape import Shape

# What aiter assumes for tables from before the gfx column.
GFX_BY_CU_NUM = {256: "gfx950", 304: "gfx942", 80: "gfx942"}


@dataclass(frozen=True, eq=False)
class TableFormat:
    """A table's names and columns. A table with habits of its own overrides the methods."""

    shape_type: type[Shape]
    stem: str
    variable: str
    loader: str  # the file of aiter's that reads it
    columns: tuple[str, ...]  # as we write them
    kernel_columns: tuple[str, ...]  # that hold a kernel's name
    choice_columns: tuple[str, ...]  # what a table needs, beyond its key, to name a kernel
    # One float or blank in such a column makes pandas retype it for every row.
    integer_columns: tuple[str, ...] = ()
    launch_columns: tuple[str, ...] = ()  # the integer columns that aiter passes to kernels, which refuse floats
    id_column: str = ""  # the integer column that numbers the kernel
    text_columns: tuple[str, ...] = ()  # the key columns that aiter compares letter for letter
    insists_on_gfx: bool = False  # a loader that reads the gfx column raises without it
    kernel_pattern: str = ""  # found in the names of its kernels, and in no other table's

    @property
    def op(self) -> str:
        return self.shape_type.OP

    @property
    def file_name(self) -> str:
        return f"{self.stem}.csv"

    @property
    def untuned_name(self) -> str:
        return self.file_name.replace("tuned", "untuned")

    @property
    def known_columns(self) -> frozenset[str]:
        return frozenset(self.columns + self.integer_columns)

    def loader_reads_gfx(self, tree: AiterTree) -> bool:
        return self.loader in tree.capabilities.keyed_by_gfx

    def shape_as_read(self, shape: Shape, tree: AiterTree) -> Shape:
        """The part of a key's shape that this aiter tells rows apart by."""
        return shape

    def is_fallback(self, cells: Cells) -> bool:
        """Whether aiter keeps this row apart, as a second one under its key."""
        return False

    def is_read(self, cells: Cells, column: str) -> bool:
        """Whether aiter uses this integer column of this row."""
        return True

    def kernel_name(self, cells: Cells) -> str:
        return cells.get(self.kernel_columns[0], "")

    def choice(self, cells: Cells) -> str:
        """What a row chooses, as a text that is equal for two rows that launch the same."""
        columns = (
            *self.choice_columns,
            *self.kernel_columns,
            *(c for c in self.integer_columns if c != self.id_column),
        )
        chosen = (
            f"{column}={cells[column]}" for column in dict.fromkeys(columns) if cells.get(column, "") not in ("", "0")
        )
        return "/".join(chosen)

    def named_cells(self, candidate: Candidate) -> dict[str, str]:
        """A choice that spells the whole candidate out in its kernel name."""
        cells = {self.id_column: "-1"} if self.id_column else {}
        return {**cells, **dict.fromkeys(self.launch_columns, "0"), self.kernel_columns[0]: str(candidate)}
