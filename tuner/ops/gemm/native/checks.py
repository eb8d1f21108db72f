"""What can be wrong with the rows of the bf16 and 8-bit tables."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from tuner.aiter.tree import AiterTree
from tuner.core.shape import Shape, next_power_of_two
from tuner.core.table import Row, Table, TableFormat
from tuner.ops.finding import RETUNE, Finding, unjudged
from tuner.ops.gemm.a8w8.tables import A8W8_TABLE, BpreshuffleShape
from tuner.ops.gemm.family import family_on
from tuner.ops.gemm.native.ck import CkFamily
from tuner.ops.gemm.native.family import DEVICES, LibraryFamily
from tuner.ops.gemm.native.hipblaslt import NO_SOLUTIONS_NAME
from tuner.ops.gemm.rebuilding import Unbuilt
from tuner.ops.gemm.shape import FP8, FP8_FNUZ
from tuner.quant.sizes import fp8_of
from tuner.support.csv_files import Cells

_Alike = tuple[object, ...]  # what rows of one verdict share
_KNOWN_LIBTYPES = {"asm", "ck", "cktile", "flydsl", "hipblaslt", "opus", "skinny", "torch", "triton"}
Libraries = tuple[type[LibraryFamily], ...]  # of one table
_UNKNOWN_LIBTYPE = {"bf16": "raises KeyError", "a8w8_blockscale": "fails an assertion"}


@dataclass(slots=True)
class _Verdict:
    """Says what holds for every row with one kernel, layer and device, whatever its M."""

    findings: list[Finding] = field(default_factory=list)
    batch_limit: tuple[float, str] = (math.inf, "")
    library: LibraryFamily | None = None  # where it has the kernel, and a module that may lack it


def library_findings(libraries: Libraries, table: Table, tree: AiterTree | None) -> Iterator[Finding]:
    fmt = table.format
    columns = _alike_columns(fmt)
    verdicts: dict[_Alike, dict[_Alike, _Verdict]] = {}  # by the cells, and then by the layer
    unbuilt = Unbuilt(tree)
    for row in table.rows:
        alike = _alike(row, columns)
        by_layer, layer = verdicts.setdefault(alike[2:], {}), alike[:2]
        if (verdict := by_layer.get(layer)) is None:
            verdict = by_layer[layer] = _judged(row, fmt, libraries, tree)
        for finding in verdict.findings:
            yield replace(finding, origin=row.origin)
        most, why = verdict.batch_limit
        if why and row.key.shape.batch > most:
            yield Finding(row.origin, f"{why}, so aiter raises above M = {most}", RETUNE)
        if verdict.library:
            unbuilt.note(row, verdict.library)
    yield from unbuilt.findings()
    if fmt is A8W8_TABLE:
        yield from _shared_map_findings(table)


def mended(libraries: Libraries, row: Row, tree: AiterTree | None) -> Cells:
    if row.cells.get("kernelName") == NO_SOLUTIONS_NAME:
        return {**row.cells, "kernelName": ""}
    return {**row.cells, "splitK": "0"} if _ignores_split(row, libraries) else row.cells


def libtype_of(cells: Cells, shape: Shape) -> str:
    """Returns the library type that aiter takes a row for. The a8w8 table has only CK, and shuffled int8 only ASM."""
    if isinstance(shape, BpreshuffleShape) and shape.is_int8:
        return "asm"
    return cells.get("libtype", "ck") if A8W8_TABLE.op != shape.OP else "ck"


def _ignores_split(row: Row, libraries: Libraries) -> bool:
    """Tells whether the row sets a splitK that no release passes on."""
    unsplit = {kind.libtype for kind in libraries if issubclass(kind, CkFamily) and not kind.can_split}
    return row.cells.get("libtype") in unsplit and row.cells.get("splitK", "0") != "0"


def _alike_columns(fmt: TableFormat) -> tuple[str, ...]:
    return ("gfx", "cu_num", *fmt.shape_type.COLUMNS[3:], *fmt.choice_columns, "kernelName", *fmt.integer_columns)


def _alike(row: Row, columns: tuple[str, ...]) -> _Alike:
    """Sizes come from the key, since reading them from a large table's cells is slow."""
    shape: Any = row.key.shape
    return (shape.n, shape.k, *map(row.cells.get, columns))


def _judged(row: Row, fmt: TableFormat, libraries: Libraries, tree: AiterTree | None) -> _Verdict:
    gfx, shape = row.key.gfx, row.key.shape
    if not gfx.startswith("gfx"):  # only our runtime reads it
        return _Verdict()
    if gfx not in DEVICES:
        return _Verdict([unjudged("", f"we do not know aiter's {fmt.op} kernels for {gfx}")])
    own_fp8, dtype = f"torch.{fp8_of(gfx)}", row.cells.get("q_dtype_w") or row.cells.get("dtype")
    if dtype in (FP8, FP8_FNUZ) and dtype != own_fp8:
        cause = f"FP8 is {own_fp8} on {gfx}, so no call looks up {dtype}"
        return _Verdict([Finding("", cause, RETUNE, is_error=False)])
    if why := shape.unsupported():
        return _Verdict([unjudged("", why)])

    libtype = libtype_of(row.cells, shape)
    library = next((family_on(kind, tree, *row.key[:2]) for kind in libraries if kind.libtype == libtype), None)
    if library is None or gfx not in library.devices or (tree and library.absence()):
        if (
            tree
            and libtype not in _KNOWN_LIBTYPES
            and tree.capabilities.gemm(fmt.loader).launches("", libtype, fmt.stem)
        ):
            return _Verdict([unjudged("", f"this aiter has a library type for {fmt.op} that we do not know")])
        effect = _UNKNOWN_LIBTYPE.get(fmt.op, "does not launch the row's kernel, though it logs a hit")
        cause = f"{'this ' if tree else ''}aiter has no library type {libtype!r} for {fmt.op} on {gfx}, and {effect}"
        return _Verdict([Finding("", cause, RETUNE, lacks_kernel=True)])
    if not library.does(shape):
        return _Verdict([Finding("", f"aiter has no {libtype} kernels for this row's types", RETUNE)])

    verdict = _Verdict()
    if fault := shape.fault():
        verdict.findings.append(Finding("", fault, "delete the row", is_error=False))
    if _ignores_split(row, libraries):
        cause = f"{libtype} kernels ignore splitK = {row.cells['splitK']} in this table"
        verdict.findings.append(Finding("", cause, "write 0", is_error=False, is_fixable=True))
    if tree is None:
        return verdict
    _judge_kernel(verdict, row, library)
    has_errors = any(finding.is_error for finding in verdict.findings)
    if has_errors and _alike(row, _alike_columns(fmt)) in _shipped_choices(library):
        # Every deployment carries aiter's own rows, and is no worse for this one than aiter is.
        verdict.findings = [
            replace(f, cause=f"{f.cause} (aiter ships it so)", is_error=False) for f in verdict.findings
        ]
    return verdict


def _judge_kernel(verdict: _Verdict, row: Row, library: LibraryFamily) -> None:
    cells, shape, listing = row.cells, row.key.shape, library.listing
    name, _ = library.chosen(cells)
    if listing.denies(name):
        lack = f"this aiter has no {library.libtype} kernel {name or 'without a name'} for {row.key.gfx}"
        remedy = library.unknown_kernel_remedy(name)
        verdict.findings.append(Finding("", f"{lack}, so {library.unknown_kernel_effect}", remedy, lacks_kernel=True))
    elif not listing.find(name):
        verdict.findings.append(unjudged("", f"the catalogue of {library.name} cannot be read ({listing.fault})"))
    else:
        verdict.findings += library.row_findings(cells, shape)
        verdict.batch_limit = library.batch_limit(cells, shape) or verdict.batch_limit
        verdict.library = library


@cache
def _shipped_choices(library: LibraryFamily) -> set[_Alike]:
    columns = _alike_columns(library.table)
    return {_alike(row, columns) for row in library.shipped}


def _shared_map_findings(table: Table) -> Iterator[Finding]:
    """The a8w8 module's compiled map has no type in its key, and pads M to powers of two, unlike Python."""
    has_both_types = len({row.cells["q_dtype_w"] for row in table.rows}) > 1
    earlier: dict[_Alike, Row] = {}
    for row in table.rows:
        if row.key.gfx not in DEVICES:
            continue
        cells, m = row.cells, row.key.shape.batch
        other = earlier.setdefault((*row.key[:2], *row.key.shape.sizes), row) if has_both_types else row
        if other is not row and other.key != row.key and other.cells["kernelName"] != cells["kernelName"]:
            cause = f"aiter compiles one kernel for both types of these sizes, that of {row.origin}"
            yield Finding(other.origin, cause, "keep only the type that you serve", is_error=False)
        if cells["splitK"] != "0" and m % 16 == 0 and m != next_power_of_two(m):
            cause = "smaller batches that aiter pads to this row get its splitK, but not its kernel"
            yield Finding(row.origin, cause, "tune M at powers of two", is_error=False)
