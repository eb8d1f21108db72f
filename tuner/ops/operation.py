"""What an operation has to provide."""

import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, cast

from tuner.aiter.imported import forget_table_paths
from tuner.aiter.tree import AiterTree
from tuner.csv_files import Cells, CsvFile
from tuner.errors import InputError
from tuner.models.config import Serving
from tuner.models.layers import Layer
from tuner.ops.family import Family, Launcher, ShapeType, Unsupported
from tuner.ops.finding import Finding
from tuner.settings import Settings
from tuner.shape import Shape
from tuner.tables.format import TableFormat
from tuner.tables.shipped import merge_over_shipped
from tuner.tables.table import Row, Table
from tuner.tables.trial import Trial

if TYPE_CHECKING:  # they import torch
    from tuner.ops.case import Case
    from tuner.quant.draw import Draw


@dataclass(frozen=True)
class Operand:
    """One of the tensors that an operation takes."""

    name: str
    size: tuple[int, ...]
    dtype: str  # its name in torch
    is_weight: bool = False  # the same in every call of a layer, and cold in the cache


@dataclass(frozen=True)
class Lookup:
    """A line of a log in which aiter looked for a row."""

    shape: Shape
    is_hit: bool
    other: str = ""  # where the line is worded as ours but is not for us to tune: what it is about
    may_be_ours: bool = False  # the line does not say which table it is about, so --op settles it


@dataclass(frozen=True)
class Launched:
    """What aiter's public op starts for a row's shape."""

    launcher: Launcher
    kernel: str
    obeys_row: bool  # as far as can be seen
    doubt: str = ""  # where that is not far enough: why, and what would settle it
    remedy: str = ""  # where it does not obey the row: what would make it


class Operation(ABC, Generic[ShapeType]):
    """One of aiter's tables, with the op that reads it.

    Only `case`, `public` and `launched` may import torch. What depends on the sizes alone, such as the lookup order
    and the work, belongs to the shape.
    """

    table: ClassVar[TableFormat]
    families: ClassVar[tuple[type[Family], ...]]  # the first that can run on a machine provides the default
    label: ClassVar[str]  # what it is called in a sentence
    examples: ClassVar[tuple[Shape, ...]]  # a shape of each type that it tunes, small enough for the CPU
    shipped_lists: ClassVar[Mapping[str, str]] = {}  # by torch's device type: what to tune when no source is named
    aiter_files: ClassVar[tuple[str, ...]] = ()  # patterns of all that it reads in aiter's tree, besides its tables
    log_mark: ClassVar[str]  # how its lines in a log begin
    other_log_marks: ClassVar[tuple[str, ...]] = ()  # where some begin otherwise
    unlogged_note: ClassVar[str] = ""  # for a log that has none of its lines
    log_warnings: ClassVar[Mapping[str, str]] = {}  # words of aiter's in a log, and the note that each calls for
    module_name: ClassVar[str] = ""  # of the file that `render_module` makes

    @property
    def name(self) -> str:
        return self.table.op

    @property
    def json_key(self) -> str:
        """Under which `shapes --json` lists its shapes."""
        return self.name

    @abstractmethod
    def from_log(self, text: str) -> Lookup | None:
        """The lookup in a line that begins with `log_mark`. Raises ValueError for a garbled one."""

    @abstractmethod
    def miss_line(self, shape: ShapeType) -> str:
        """A miss as aiter would log it."""

    def from_layer(self, layer: Layer) -> ShapeType | None:
        """The call that a model's layer makes for one token, if it is of this operation."""
        return None

    def settle(self, shape: ShapeType, serving: Serving, is_model: bool, tree: AiterTree | None) -> list[ShapeType]:
        """The keys that this aiter looks up, each with its call. A model gives a call, and other sources a key."""
        return [shape]

    def remarks(self, shape: ShapeType, serving: Serving, is_model: bool) -> list[str]:
        """Where the settled call may not be the server's. Raises InputError for a bad option in `serving`."""
        return []

    def from_task(self, sizes: Mapping[str, int]) -> ShapeType | None:
        """The shape of a case in a GPU MODE task, whose names are given in lower case and without underscores."""
        return None

    def from_profile(self, file: CsvFile, err_ratio: float) -> Iterable[Trial]:
        """The trials in a --profile_file of aiter's own tuner."""
        raise InputError(f"{file.path}: aiter's profiles of {self.name} are not read; replay a trials.csv")

    def measured_cells(self, shape: ShapeType, us: float, err_ratio: float) -> dict[str, str]:
        """The measured columns of a row, by aiter's definitions."""
        return {"us": str(round(us, 4))}

    def check(self, table: Table, tree: AiterTree | None) -> Iterable[Finding]:
        """What is wrong with the rows by its own rules. Spelling and repeated keys are checked for every table."""
        return ()

    def check_columns(self, columns: Collection[str], origin: str) -> Iterable[Finding]:
        """What is wrong with a header that has all the columns that aiter needs."""
        return ()

    def duplicate_effect(self, first: Row, second: Row) -> str | None:
        """The harm that two rows under one key do."""
        return None if first.cells == second.cells else "aiter raises"

    def blank_effect(self, row: Row, column: str) -> str | None:
        """The harm that a blank does in an integer column which aiter does not pass to kernels."""
        return None

    def mended(self, row: Row, tree: AiterTree | None) -> Cells:
        """The cells of a row without the faults that `check` calls fixable."""
        return row.cells

    def render_module(self, table: Table) -> str:
        """A Python module that puts the rows into aiter. Only an operation with a `module_name` has one."""
        raise InputError(f"aiter reads {self.name} rows only from a table, so there is no module to export")

    def forget_table(self) -> None:
        """Makes an aiter that is already imported read this table again."""

    def has_sound_default(self, shape: ShapeType) -> bool:
        """False where aiter's own choice for a shape without a row is known to be wrong."""
        return True

    @abstractmethod
    def operands(self, shape: ShapeType) -> Sequence[Operand]:
        """The tensors that its launchers take. The activations come first."""

    @abstractmethod
    def case(self, shape: ShapeType, draw: "Draw", settings: Settings) -> "Case[Any]":
        """Seeded operands, with the reference and the limits to judge a result by."""

    def public(self, shape: ShapeType) -> Launcher:
        """aiter's public op, which follows its active table."""
        raise Unsupported(f"aiter has no public op for {self.name}")

    def as_written(self, row: Row, tree: AiterTree | None) -> Launcher:
        """The public op under this row, whatever kernel it names.

        aiter's own rows stay in the table, since aiter may build a module from it.
        """
        public = self.public(cast(ShapeType, row.key.shape))
        file = tempfile.NamedTemporaryFile("w", suffix=".csv")  # noqa: SIM115 (it lives as long as `run`)
        file.write(merge_over_shipped([Table(self.table, (row,))], tree).table.render())
        file.flush()

        def run(*args: Any) -> Any:
            if os.environ.get(self.table.variable) != file.name:
                os.environ[self.table.variable] = file.name
                forget_table_paths()
                self.forget_table()
            return public.run(*args)

        return replace(public, run=run)

    def launched(
        self, row: Row, case: "Case[Any]", environment: Mapping[str, str], families: Sequence[Family]
    ) -> Launched:
        """What the public op really starts for the row's shape, under these variables."""
        raise Unsupported(f"aiter has no public op for {self.name}")


def rate_cells(us: float, flops: float, moved_bytes: float) -> dict[str, str]:
    """A time, with the two rates that aiter's tables give beside it."""
    return {
        "us": str(round(us, 4)),
        "tflops": str(round(flops / us / 1e6, 2)),
        "bw": str(round(moved_bytes / us / 1e3, 2)),
    }
