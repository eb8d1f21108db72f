"""What the operations of every GEMM table share."""

import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from tuner.aiter.imported import forget_table_paths
from tuner.aiter.tree import AiterTree
from tuner.models.layers import Layer, Linear
from tuner.ops.family import Launcher
from tuner.ops.finding import MERGE, Finding
from tuner.ops.gemm import logs
from tuner.ops.gemm.shape import GemmShape
from tuner.ops.operation import LogFormat, Lookup, ShapeSources
from tuner.shape import Shape
from tuner.tables.format import TableFormat
from tuner.tables.shipped import merge_over_shipped
from tuner.tables.table import Row, Table


def gemm_log(table: TableFormat, logged_types: Callable[[Any], str] = lambda shape: "", note: str = "") -> LogFormat:
    """`logged_types` gives the rest of the key, as aiter logs it after the sizes."""

    def read(text: str) -> Lookup | None:
        if not (line := logs.read_line(text)):
            return None
        if line.tables == (table.op,):
            return Lookup(table.shape_type.from_cells(line.cells), line.is_hit)
        if table.op in line.tables:
            other = "GEMM whose table's name does not tell its kind, for which give --op"
            return Lookup(table.shape_type.from_cells(line.cells), line.is_hit, other, may_be_ours=True)
        if table.shape_type.IS_BARE and line.tables[0] not in logs.HANDLED:  # one speaks for all
            return Lookup(table.shape_type.from_cells(line.cells), line.is_hit, f"{line.tables[0]} GEMM")
        return None

    def miss_line(shape: GemmShape) -> str:
        sizes = f"shape is M:{shape.m}, N:{shape.n}, K:{shape.k}"
        return f"{sizes}{logged_types(shape)}, not found tuned config in {table.file_name},"

    return LogFormat((logs.MARK, *logs.OTHER_MARKS), read, miss_line, note)


def gemm_sources(table: TableFormat) -> ShapeSources:
    def from_layer(layer: Layer) -> Shape | None:
        if not isinstance(layer, Linear) or layer.op != table.op:
            return None
        types = {"bias": str(layer.bias), "dtype": layer.dtype, "q_dtype_w": layer.dtype}  # each table takes its own
        return table.shape_type.from_cells({"M": "1", "N": str(layer.n), "K": str(layer.k), **types})

    def from_task(sizes: Mapping[str, int]) -> Shape | None:
        if not sizes.keys() >= {"m", "n", "k"}:
            return None
        return table.shape_type.from_cells({column: str(sizes[column.lower()]) for column in GemmShape.SIZES})

    return ShapeSources(from_layer=from_layer, from_task=from_task)


def gemm_header_findings(columns: Collection[str], origin: str) -> Iterator[Finding]:
    if absent := [column for column in ("gfx", "us") if column not in columns]:
        cause = f"without {' and '.join(absent)} the table works alone, but not in a list with aiter's own"
        yield Finding(origin, cause, MERGE, is_error=False)


def under_row(
    table: TableFormat,
    public: Callable[[Shape], Launcher],
    forget: Callable[[], None],
    row: Row,
    tree: AiterTree | None,
) -> Launcher:
    """The public op under this row. aiter's own rows stay in the table, since aiter may build a module from it."""
    launcher = public(row.key.shape)
    file = tempfile.NamedTemporaryFile("w", suffix=".csv")  # noqa: SIM115 (it lives as long as `run`)
    file.write(merge_over_shipped([Table(table, (row,))], tree).table.render())
    file.flush()

    def run(*args: Any) -> Any:
        if os.environ.get(table.variable) != file.name:
            os.environ[table.variable] = file.name
            forget_table_paths()
            forget()
        return launcher.run(*args)

    return replace(launcher, run=run)
