"""What can be wrong with the rows of the bf16 and 8-bit tables."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from tuner.aiter.tree import AiterTree
from tuner.ops.finding import RETUNE, Finding, unjudged
from tuner.ops.gemm.a8w8.tables import A8W8_TABLE
from tuner.ops.gemm.native.ck import Ck
from tuner.ops.gemm.native.libraries import LIBRARIES, libraries_of, libtype_of
from tuner.ops.gemm.native.library import DEVICES, Library, Target, Unreadable
from tuner.ops.gemm.rebuilding import START_ONCE, unbuilt_finding
from tuner.ops.gemm.shape import FP8, FP8_FNUZ
from tuner.padding import next_power_of_two
from tuner.quant.sizes import fp8_of
from tuner.tables.format import TableFormat
from tuner.tables.table import Key, Row, Table

_Alike = tuple[object, ...]  # what rows of one verdict share
_KNOWN_LIBTYPES = {library.libtype for library in LIBRARIES}
_UNKNOWN_LIBTYPE = {"bf16": "raises KeyError", "a8w8_blockscale": "fails an assertion"}


@dataclass(slots=True)
class _Verdict:
    """What holds for every row with one kernel, layer and device, whatever its M."""

    findings: list[Finding] = field(default_factory=list)
    batch_limit: tuple[float, str] = (math.inf, "")
    library: Library | None = None  # set where the row may need a rebuild
    unbuilt_effect: str | None = None
    stock_map: Mapping[Key, str] | None = None  # the rows that need none


def table_findings(table: Table, tree: AiterTree | None) -> Iterator[Finding]:
    fmt = table.format
    columns = _alike_columns(fmt)
    verdicts: dict[_Alike, dict[_Alike, _Verdict]] = {}  # by the cells, and then by the layer
    unbuilt: dict[tuple[Library, str], tuple[Row, int]] = {}
    for row in table.rows:
        alike = _alike(row, columns)
        by_layer, layer = verdicts.setdefault(alike[2:], {}), alike[:2]
        if (verdict := by_layer.get(layer)) is None:
            verdict = by_layer[layer] = _judged(row, fmt, tree)
        for finding in verdict.findings:
            yield replace(finding, origin=row.origin)
        most, why = verdict.batch_limit
        if why and row.key.shape.batch > most:
            yield Finding(row.origin, f"{why}, so aiter raises above M = {most}", RETUNE)
        is_stock = verdict.stock_map is not None and verdict.stock_map.get(row.key) == row.cells["kernelName"]
        if verdict.library and verdict.unbuilt_effect and not is_stock:
            first, count = unbuilt.get((verdict.library, verdict.unbuilt_effect), (row, 0))
            unbuilt[verdict.library, verdict.unbuilt_effect] = first, count + 1
    for (library, effect), (first, count) in unbuilt.items():
        assert tree
        yield unbuilt_finding(first, count, effect, library.rebuild_advice(tree, START_ONCE))
    if fmt is A8W8_TABLE:
        yield from _shared_map_findings(table)


def ignores_split(row: Row, fmt: TableFormat) -> bool:
    """Whether the row sets a splitK that no release passes on."""
    library = libraries_of(fmt).get(row.cells.get("libtype", ""))
    return isinstance(library, Ck) and not library.can_split and row.cells.get("splitK", "0") != "0"


def _alike_columns(fmt: TableFormat) -> tuple[str, ...]:
    return ("gfx", "cu_num", *fmt.shape_type.COLUMNS[3:], *fmt.choice_columns, "kernelName", *fmt.integer_columns)


def _alike(row: Row, columns: tuple[str, ...]) -> _Alike:
    """Sizes come from the key, since reading them from a large table's cells is slow."""
    shape: Any = row.key.shape
    return (shape.n, shape.k, *map(row.cells.get, columns))


def _judged(row: Row, fmt: TableFormat, tree: AiterTree | None) -> _Verdict:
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
    library = libraries_of(fmt).get(libtype)
    if library is None or not _is_launched(library, tree, gfx):
        if tree and libtype not in _KNOWN_LIBTYPES and tree.mentions(fmt.loader, _dispatch_on(libtype)):
            return _Verdict([unjudged("", f"this aiter has a library type for {fmt.op} that we do not know")])
        effect = _UNKNOWN_LIBTYPE.get(fmt.op, "does not launch the row's kernel, though it logs a hit")
        cause = f"{'this ' if tree else ''}aiter has no library type {libtype!r} for {fmt.op} on {gfx}, and {effect}"
        return _Verdict([Finding("", cause, RETUNE)])
    if not library.takes(shape):
        return _Verdict([Finding("", f"aiter has no {libtype} kernels for this row's types", RETUNE)])

    verdict = _Verdict()
    if fault := shape.fault():
        verdict.findings.append(Finding("", fault, "delete the row", is_error=False))
    if ignores_split(row, fmt):
        cause = f"{libtype} kernels ignore splitK = {row.cells['splitK']} in this table"
        verdict.findings.append(Finding("", cause, "write 0", is_error=False, is_fixable=True))
    if tree is None:
        return verdict
    target = Target(tree, gfx, row.key.cu_num)
    try:
        _judge_kernel(verdict, row, library, target)
    except Unreadable as error:
        verdict.findings.append(unjudged("", f"the catalogue of {library.family_name} cannot be read ({error})"))
    has_errors = any(finding.is_error for finding in verdict.findings)
    if has_errors and _alike(row, _alike_columns(fmt)) in _shipped_choices(library, target):
        # Every deployment carries aiter's own rows, and is no worse for this one than aiter is.
        verdict.findings = [
            replace(f, cause=f"{f.cause} (aiter ships it so)", is_error=False) for f in verdict.findings
        ]
    return verdict


@cache
def _is_launched(library: Library, tree: AiterTree | None, gfx: str) -> bool:
    return gfx in library.devices and (not tree or (library.is_in(tree) and library.serves(tree, gfx)))


def _dispatch_on(libtype: str) -> str:
    """A pattern for a loader's code that launches rows of this library type."""
    quoted = f'"{re.escape(libtype)}"'
    return rf"libtype\W+== {quoted}|{quoted}: \w+_gemm"


def _judge_kernel(verdict: _Verdict, row: Row, library: Library, target: Target) -> None:
    cells, shape = row.cells, row.key.shape
    if not library.has(cells, target):
        name = library.named(cells, target) or "without a name"
        cause = f"this aiter has no {library.libtype} kernel {name} for {target.gfx}, so {library.UNKNOWN_KERNEL}"
        renamed = library.renamed(name)
        verdict.findings.append(
            Finding("", cause, f"write {renamed}" if renamed in library.kernels(target) else RETUNE)
        )
        return
    verdict.findings += (Finding("", fault, RETUNE) for fault in library.faults(cells, shape, target))
    verdict.batch_limit = library.batch_limit(cells, shape, target) or verdict.batch_limit
    verdict.library = library
    if not isinstance(library, Ck):
        verdict.unbuilt_effect = library.unbuilt_effect(row, target)
        return
    verdict.findings += _ck_findings(row, library, target)
    if library.goes_by_name(target.tree):
        verdict.unbuilt_effect = library.unbuilt_effect(row, target)
    else:
        verdict.unbuilt_effect, verdict.stock_map = library.SILENTLY_ANOTHER, library.stock_map(target)


@cache
def _shipped_choices(library: Library, target: Target) -> set[_Alike]:
    columns = _alike_columns(library.table)
    return {_alike(row, columns) for row in library.shipped(target)}


def _ck_findings(row: Row, library: Ck, target: Target) -> Iterator[Finding]:
    cells = row.cells
    if library.can_split and cells["splitK"] != "0" and not library.split(cells, target.tree):
        yield Finding("", "this aiter passes no splitK to the kernel", RETUNE, is_error=False)
    if library.is_built_from_ids(target.tree):
        wanted = library.kernels(target)[library.named(cells, target)]
        built = library.numbered(target).get(int(cells.get("kernelId", -1)))
        if built is None or built.name != wanted.name:
            cause = f"this aiter builds the row from kernelId, which names {'another' if built else 'no'} kernel"
            yield Finding("", cause, f"write {wanted.id}")
        elif wanted.name != cells["kernelName"]:
            yield Finding("", f"this aiter builds the row from kernelId, which is {wanted.name}", RETUNE, False)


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
