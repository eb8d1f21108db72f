"""What the operations of every GEMM table share. Their log lines are worded alike, and only a file's name differs."""

import math
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from importlib import import_module
from typing import Any, NamedTuple

from tuner.aiter.capabilities import A4W4_LOOKUP, BF16_LOOKUP, BLOCKSCALE_LOOKUP
from tuner.aiter.imported import forget_rows, forget_table_paths, module_name
from tuner.aiter.tree import AiterTree
from tuner.core.layers import Layer, Linear
from tuner.core.merge import merge_over_shipped
from tuner.core.shape import Shape
from tuner.core.table import Row, Table, TableFormat
from tuner.ops.family import Launcher
from tuner.ops.finding import MERGE, Finding
from tuner.ops.gemm.shape import GemmShape
from tuner.ops.kinds import UNHANDLED, is_newer_name
from tuner.ops.operation import Launched, LogFormat, Lookup, LookupFunction, ShapeSources, TracedOp
from tuner.support.patching import watched

MARK = "shape is M:"
OTHER_MARKS = ("shape M:", "shape is B:")  # of a hit in the tables that have q_dtype_w, and of the batched tables
_LINE = re.compile(
    r"shape (?:is )?(?P<batch>B:\s*\d+, )?M:\s*(?P<M>\d+), N:\s*(?P<N>\d+), K:\s*(?P<K>\d+)(?P<fields>.*?)"
    r"(?P<result>not found tuned|is tuned|exact miss)(?P<rest>.*)"
)
_FIELD = re.compile(r"\b(dtype|otype|bias|scaleAB|bpreshuffle|q_dtype_w)[=:]\s*'?([\w.]+)")
_FILE = re.compile(r"([^\s/:]+)\.csv")
_STEM = re.compile(r"(?:a4w4_blockscale|bf16|a8w8(?:_blockscale)?(?:_bpreshuffle)?)(?=_tuned_gemm)")
_WITH_Q_DTYPE = ("a8w8", "a8w8_bpreshuffle")
_BLOCK_SCALED = ("a8w8_blockscale", "a8w8_blockscale_bpreshuffle")
_SIZES_ALONE = ("a4w4", *_BLOCK_SCALED)
HANDLED = ("bf16", *_WITH_Q_DTYPE, *_SIZES_ALONE)
LOOKUPS = {
    "a4w4": A4W4_LOOKUP,
    "bf16": BF16_LOOKUP,
    **dict.fromkeys(_WITH_Q_DTYPE, "get_GEMM_config_with_quant_type"),
    **dict.fromkeys(_BLOCK_SCALED, BLOCKSCALE_LOOKUP),
}
_in_force: dict[TableFormat, object] = {}
# The torch ops that take the activations and then the weights, and read the table.
_TRACED = {
    "bf16": ("aiter::gemm_a16w16", "vllm::rocm_unquantized_gemm"),
    **{name: (f"aiter::gemm_{name}",) for name in ("a4w4", *_WITH_Q_DTYPE, *_BLOCK_SCALED)},
}


class GemmLine(NamedTuple):
    """This is a lookup. `tables` are those that it can be in: several where the file's name does not tell."""

    cells: dict[str, str]
    is_hit: bool
    tables: tuple[str, ...]


@lru_cache(maxsize=1)  # every GEMM asks about the same line in turn
def read_line(text: str) -> GemmLine | None:
    if not (match := _LINE.match(text)):
        return None
    cells = {size: match[size] for size in GemmShape.SIZES}
    cells |= {"outdtype" if name == "otype" else name: value for name, value in _FIELD.findall(match["fields"])}
    if match["batch"]:
        tables: tuple[str, ...] = ("batched",)
    elif "dtype" in cells:
        tables = _tables(("bf16",), match["rest"])
    else:
        tables = _tables(_WITH_Q_DTYPE if "q_dtype_w" in cells else _SIZES_ALONE, match["rest"])
    return GemmLine(cells, match["result"] != "not found tuned", tables)


@lru_cache(maxsize=256)
def _tables(worded_so: tuple[str, ...], rest: str) -> tuple[str, ...]:
    """Returns those of the tables `worded_so` that the end of the line leaves possible, or else another."""
    name = next(iter(_FILE.findall(rest)), "").lower()
    if any(kind.stem in name for kind in UNHANDLED) or (is_newer_name(name) and not _STEM.search(name)):
        return (name.partition("_tuned")[0],)
    if stem := _STEM.search(name):
        table = stem[0].replace("a4w4_blockscale", "a4w4")
        if table in worded_so:
            return (table,)
        if worded_so == _SIZES_ALONE:  # from a release that did not log the rest of the key
            return (f"{table} without its types",)
    if worded_so == _SIZES_ALONE and (re.search("a4w4|fp4", name) or re.search("CKGEMM or asmGEMM|f4gemm", rest)):
        return ("a4w4",)
    if worded_so == _SIZES_ALONE and re.search("a8w8|fp8", name):
        worded_so = _BLOCK_SCALED
    return worded_so[-1:] if "bpreshuffle" in name and "a4w4" not in worded_so else worded_so


def gemm_log(table: TableFormat, logged_types: Callable[[Any], str] = lambda shape: "", note: str = "") -> LogFormat:
    """`logged_types` gives the rest of the key, as aiter logs it after the sizes."""

    def read(text: str) -> Lookup | None:
        if not (line := read_line(text)):
            return None
        if line.tables == (table.op,):
            return Lookup(table.shape_type.from_cells(line.cells), line.is_hit)
        if table.op in line.tables:
            other = "GEMM whose table's name does not tell its kind, for which give --op"
            return Lookup(table.shape_type.from_cells(line.cells), line.is_hit, other, may_be_ours=True)
        if table.shape_type.IS_BARE and line.tables[0] not in HANDLED:  # one speaks for all
            return Lookup(table.shape_type.from_cells(line.cells), line.is_hit, f"{line.tables[0]} GEMM")
        return None

    def miss_line(shape: GemmShape) -> str:
        sizes = f"shape is M:{shape.m}, N:{shape.n}, K:{shape.k}"
        return f"{sizes}{logged_types(shape)}, not found tuned config in {table.file_name},"

    return LogFormat((MARK, *OTHER_MARKS), read, miss_line, note)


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

    def from_lookup(args: Mapping[str, Any], call: Mapping[str, Any], tree: AiterTree | None) -> Shape:
        return table.shape_type.from_cells({"outdtype" if k == "otype" else k: str(v) for k, v in args.items()})

    def from_trace(op: TracedOp) -> Shape | None:
        if op.name not in _TRACED[table.op]:
            return None
        *batch, k = op.sizes[0]
        cells = {"M": math.prod(batch), "N": op.sizes[1][0], "K": 2 * k if table.op == "a4w4" else k}
        types = {"dtype": op.dtypes[0], "q_dtype_w": op.dtypes[1], "bias": any(op.sizes[2:3])}
        return table.shape_type.from_cells({name: str(value) for name, value in (cells | types).items()})

    lookup = LookupFunction(module_name(table.loader), LOOKUPS[table.op], from_lookup)
    return ShapeSources(from_layer=from_layer, lookup=lookup, from_trace=from_trace, from_task=from_task)


def gemm_header_findings(columns: Collection[str], origin: str) -> Iterator[Finding]:
    if absent := [column for column in ("gfx", "us") if column not in columns]:
        cause = f"without {' and '.join(absent)} the table works alone, but not in a list with aiter's own"
        yield Finding(origin, cause, MERGE, is_error=False)


def under_row(table: TableFormat, public: Callable[[Shape], Launcher], row: Row, tree: AiterTree | None) -> Launcher:
    """Returns the public op under this row.

    aiter's own rows stay in the table, since aiter may build a module from it.
    """
    launcher = public(row.key.shape)
    file = tempfile.NamedTemporaryFile("w", suffix=".csv")  # noqa: SIM115 (it lives as long as `run`)
    file.write(merge_over_shipped([Table(table, (row,))], tree).table.render())
    file.flush()

    def run(*args: Any) -> Any:
        if os.environ.get(table.variable) != file.name:
            os.environ[table.variable] = file.name
            _in_force[table] = file  # a later build reads it
            forget_table_paths()
            forget_rows(table.loader)
        return launcher.run(*args)

    return replace(launcher, run=run)


def by_its_lookup(row: Row, table: TableFormat, public: Launcher, operands: Sequence[Any]) -> Launched:
    """Judges a row whose launch we cannot watch. If aiter's lookup returns it, aiter does what it did in the trial."""
    with watched(import_module(module_name(table.loader)), LOOKUPS[table.op]) as lookups:
        public(*operands)
    columns = [column for column in (*table.choice_columns, *table.kernel_columns) if row.cells.get(column)]
    found = [lookup.result or {} for lookup in lookups]
    if any(all(str(each.get(column)) == row.cells[column] for column in columns) for each in found):
        return Launched(public, " ".join(dict.fromkeys(row.cells[column] for column in columns)), obeys_row=True)
    return Launched(public, "another row's kernel, or aiter's default", obeys_row=False)
