"""One of aiter's tuned tables: its format, and its rows in memory, with aiter's lookup."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from tuner.aiter.tree import AiterTree
from tuner.core.candidate import Candidate
from tuner.core.outcomes import Outcome
from tuner.core.shape import Shape
from tuner.support.csv_files import Cells, CsvFile, Record, as_text, read_csv, render_rows, whole_number
from tuner.support.errors import InputError

# What aiter assumes for tables from before the gfx column.
GFX_BY_CU_NUM = {256: "gfx950", 304: "gfx942", 80: "gfx942"}
_SMALL_INTEGERS = frozenset(map(str, range(-1, 1024)))


@dataclass(frozen=True, eq=False)
class TableFormat:
    """This is a table's names and columns. A table with habits of its own overrides the methods."""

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
    # Whose choice a row changes. An engine gets the rows in files of its own. Without a reader, there are no rows.
    reader: str = "aiter"

    @property
    def is_aiters(self) -> bool:
        return self.reader == "aiter"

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
        return not self.is_aiters or tree.capabilities.is_keyed_by_gfx(self.loader)

    def shape_as_read(self, shape: Shape, tree: AiterTree) -> Shape:
        """Returns the part of a key's shape that this aiter tells rows apart by."""
        return shape

    def is_fallback(self, cells: Cells) -> bool:
        """Tells whether aiter keeps this row apart, as a second one under its key."""
        return False

    def is_read(self, cells: Cells, column: str) -> bool:
        """Tells whether aiter uses this integer column of this row."""
        return True

    def kernel_name(self, cells: Cells) -> str:
        return cells.get(self.kernel_columns[0], "")

    def choice(self, cells: Cells) -> str:
        """Returns what a row chooses, as a text that is equal for two rows that launch the same."""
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
        """Returns a choice that spells the whole candidate out in its kernel name."""
        cells = {self.id_column: "-1"} if self.id_column else {}
        return {**cells, **dict.fromkeys(self.launch_columns, "0"), self.kernel_columns[0]: str(candidate)}


class Key(NamedTuple):
    gfx: str
    cu_num: int
    shape: Shape
    fallback: bool = False  # a second row that aiter keeps under one key

    def cells(self) -> dict[str, str]:
        return {"gfx": self.gfx, "cu_num": str(self.cu_num), **self.shape.cells()}

    def stored_cells(self) -> dict[str, str]:
        return {"gfx": self.gfx, "cu_num": str(self.cu_num), **self.shape.stored_cells()}

    def order(self) -> tuple[object, ...]:
        """Sorts each layer's rows together, by rising batch size."""
        return (self.gfx, self.cu_num, self.shape.OP, self.shape.with_batch(0), self.shape.batch, self.fallback)

    def __str__(self) -> str:
        return f"{self.shape} on {self.gfx}"


@dataclass(frozen=True, slots=True)
class Row:
    key: Key
    cells: Cells
    origin: str = ""  # file:line, for a row that was read

    def escaped_cells(self) -> Cells:
        """Returns the cells as a CSV should hold them. Those that come from one stay as their author wrote them."""
        return self.cells if self.origin else {column: as_text(cell) for column, cell in self.cells.items()}


@dataclass(frozen=True)
class Table:
    format: TableFormat
    rows: tuple[Row, ...] = ()

    @cached_property
    def by_key(self) -> dict[Key, Row]:
        """Returns the first row under each key, which is the one that aiter takes."""
        return {row.key: row for row in reversed(self.rows)}

    def lookup(self, gfx: str, cu_num: int, shape: Shape, tree: AiterTree | None = None) -> Row | None:
        """Returns the row that aiter uses for a call of this shape."""
        keys = (Key(gfx, cu_num, padded) for padded in shape.lookup_order(tree))
        return next((self.by_key[key] for key in keys if key in self.by_key), None)

    def fastest(self) -> "Table":
        """Where rows share a key, only the one with the lowest `us` stays, as in aiter's merge."""
        if len(self.by_key) == len(self.rows):
            return self
        best = Table(self.format, tuple(sorted(self.rows, key=_recorded_us))).by_key
        return Table(self.format, tuple(row for row in self.rows if best[row.key] is row))

    def updated(self, add: Iterable[Row] = (), drop: Iterable[Key] = ()) -> "Table":
        """Rows keep their places. New ones come last, unless the table is sorted and can stay so."""
        added, dropped = {row.key: row for row in add}, set(drop)
        old, new = list(dict.fromkeys(row.key for row in self.rows)), added.keys() - self.by_key.keys()
        keys = [*old, *sorted(new, key=Key.order)]
        # aiter can ignore the types in a key and take the first row, so none goes above an old one of its sizes.
        if (
            new
            and old == sorted(old, key=Key.order)
            and {k.shape.sizes for k in old}.isdisjoint(k.shape.sizes for k in new)
        ):
            keys.sort(key=Key.order)
        return Table(self.format, tuple(added.get(key) or self.by_key[key] for key in keys if key not in dropped))

    def render(self) -> str:
        blank = dict.fromkeys(self.format.columns, "")
        for row in self.rows:
            if not row.cells.keys() <= blank.keys():
                blank |= dict.fromkeys(row.cells, "")
        # aiter's own merge fills a column that some rows lack with zeros, and pandas would retype one with blanks.
        foreign = (
            column for column in blank if column not in self.format.known_columns and self._holds_integers(column)
        )
        blank |= {column: "0" for column in (*self.format.integer_columns, *foreign) if column in blank}
        return render_rows([blank, *({**blank, **row.escaped_cells()}.values() for row in self.rows)])

    def _holds_integers(self, column: str) -> bool:
        return all(row.cells.get(column, "0").removeprefix("-").isdecimal() for row in self.rows)


def read_table(path: Path, fmt: TableFormat) -> Table:
    """Reads a file that is known to be of this format."""
    return parse_table(read_csv(path, fmt.known_columns), fmt)


def parse_table(file: CsvFile, fmt: TableFormat) -> Table:
    file.require(("cu_num", *fmt.shape_type.COLUMNS, *fmt.choice_columns))
    parser, path, rows = RowParser(fmt, file.columns), str(file.path), []
    for record in file.records:
        try:
            key, respelled = parser.parse(record)
        except ValueError as error:
            raise InputError(f"{path}:{record.line}: {error}") from None
        rows.append(Row(key, record.cells | respelled if respelled else record.cells, f"{path}:{record.line}"))
    return Table(fmt, tuple(rows))


def parse_key(cells: Cells, shape: Shape, fallback: bool = False) -> Key:
    """Returns the key of `shape` on the device that the cells name. Raises ValueError."""
    cu_num = whole_number(cells, "cu_num")
    gfx = cells.get("gfx", "").lower()
    if gfx in ("", "0", "nan"):  # aiter's own merge fills an absent column with zeros
        if cu_num not in GFX_BY_CU_NUM:
            raise ValueError(f"no gfx, and cu_num = {cu_num} does not tell which GPU this is; add a gfx column")
        gfx = GFX_BY_CU_NUM[cu_num]
    return Key(gfx, cu_num, shape, fallback)


class RowParser:
    """Finds the keys of a file's records. It reads each device and set of types once, since a table repeats them."""

    def __init__(self, fmt: TableFormat, columns: Collection[str]) -> None:
        self._format, self._sizes = fmt, fmt.shape_type.SIZES
        others = ("gfx", "cu_num", *fmt.shape_type.COLUMNS[len(self._sizes) :])
        self._other_cells = itemgetter(*(column for column in others if column in columns))
        self._integers = [column for column in fmt.integer_columns if column in columns]
        self._known: dict[object, tuple[Key, tuple[Any, ...], dict[str, str]]] = {}

    def parse(self, record: Record) -> tuple[Key, dict[str, str]]:
        """Returns the key, and those of its cells and of the integers that we spell otherwise. Raises ValueError."""
        if record.fault:
            raise ValueError(record.fault)
        cells, fmt, sizes = record.cells, self._format, []
        like, rest, respelled = self._known.get(self._other_cells(cells)) or self._first_of_its_kind(cells)
        for column in self._sizes:
            sizes.append(size := whole_number(cells, column))
            if str(size) != cells[column]:
                respelled = {**respelled, column: str(size)}
        for column in self._integers:
            if cells[column] not in _SMALL_INTEGERS and (integer := _integer(fmt, cells, column)) != cells[column]:
                respelled = {**respelled, column: integer}
        return Key(like.gfx, like.cu_num, fmt.shape_type(*sizes, *rest), fmt.is_fallback(cells)), respelled

    def _first_of_its_kind(self, cells: Cells) -> tuple[Key, tuple[Any, ...], dict[str, str]]:
        key = parse_key(cells, self._format.shape_type.from_cells(cells))
        spelled = {column: cell for column, cell in key.cells().items() if column not in self._sizes}
        respelled = {column: cell for column, cell in spelled.items() if cells.get(column) != cell}
        known = self._known[self._other_cells(cells)] = (key, beyond_sizes(key.shape), respelled)
        return known


def beyond_sizes(shape: Shape) -> tuple[Any, ...]:
    """Returns what its constructor takes after the sizes."""
    return tuple(vars(shape).values())[len(shape.SIZES) :]


def _integer(fmt: TableFormat, cells: Cells, column: str) -> str:
    word = cells[column].lower()
    if word in ("", "false", "true"):
        return str(int(word == "true"))
    if not fmt.is_read(cells, column):
        return cells[column]
    return str(whole_number(cells, column, minimum=-1))


def _recorded_us(row: Row) -> float:
    try:
        us = float(row.cells["us"])
    except (KeyError, ValueError):
        return math.inf
    return us if us > 0 else math.inf


@dataclass(frozen=True, slots=True)
class Trial:
    """Says what became of one candidate on one shape."""

    key: Key
    candidate: Candidate
    outcome: Outcome
    winner: bool = False
    kernel_id: str = ""
