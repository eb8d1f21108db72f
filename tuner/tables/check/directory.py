"""Checks what a directory of results holds that is fit to commit."""

import math
from collections.abc import Iterator
from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.core.candidate import Candidate
from tuner.core.table import Key
from tuner.ops.finding import RETUNE, Finding
from tuner.ops.identity import open_table
from tuner.ops.registry import operations
from tuner.support.csv_files import number
from tuner.support.errors import InputError
from tuner.tables import dispatch, manifest
from tuner.tables.check.names import Names
from tuner.tables.check.tables import collision_findings, in_order, row_findings
from tuner.tables.directory import TUNING_SUFFIX, Tuned
from tuner.tables.dispatch import Route, dispatch_rows, dispatch_sheet

_RESTORE = "mend it, or restore it"


def directory_findings(directory: Path, tree: AiterTree | None) -> list[Finding]:
    """Returns the errors and warnings in its tables and in dispatch.csv.

    How a table is spelled does not count, since aiter reads only the copy in deploy/.
    """
    findings = []
    for op in operations():
        if (path := directory / op.table.file_name).exists():
            if directory.suffix == TUNING_SUFFIX and directory.with_suffix(".csv").exists():
                path = directory.with_suffix(".csv")  # the user's table, of which this is only a copy
            try:
                table = open_table(path, op)
            except InputError as error:
                findings.append(Finding.of_error(path, error, _RESTORE))
            else:
                findings += in_order([*collision_findings(op, table, tree), *row_findings(op, table, tree, path)])
    return [finding for finding in (*findings, *record_findings(directory, tree)) if finding.is_judged]


def record_findings(directory: Path, tree: AiterTree | None) -> list[Finding]:
    """Returns those in dispatch.csv and the manifest, and those that show only beside them."""
    if not (directory / dispatch.FILE_NAME).exists():
        return []
    findings: list[Finding] = []
    for name, read in ((manifest.FILE_NAME, manifest.read_manifest), (dispatch.FILE_NAME, dispatch.read_dispatch)):
        try:
            if (directory / name).exists():
                read(directory / name)
        except InputError as error:
            findings.append(Finding.of_error(directory / name, error, _RESTORE))
    if findings:
        return findings
    try:
        tuned = Tuned.read(directory)
    except InputError:  # a table's fault, which its own check names
        tuned = Tuned({}, {}, manifest.Manifest())
    return [*_route_findings(directory, tuned), *(() if tree else _cut_rows(tuned))]


def _route_findings(directory: Path, tuned: Tuned) -> Iterator[Finding]:
    path, names = directory / dispatch.FILE_NAME, Names(directory)
    firsts: dict[Key, tuple[int, Route]] = {}
    for line, key, route in dispatch_rows(dispatch_sheet(path)):
        origin, entry = f"{path}:{line}", tuned.manifest.entries.get(key)
        first_line, first = firsts.setdefault(key, (line, route))
        if first_line != line:
            yield Finding(origin, f"duplicate of {path}:{first_line}", "delete one", is_error=first != route)
        for name in dict.fromkeys(filter(None, (route.kernel, route.table_kernel))):
            if entry and _is_cut(name, entry.winner) and name != entry.default:
                yield Finding(origin, f"{name} is cut short: the manifest has {entry.winner}", RETUNE)
            else:
                yield from names.findings(name, key, origin)
        for column in ("us", "table_us"):
            if (cell := getattr(route, column)) and not _is_time(cell):
                yield Finding(origin, f"{column} must be a time, not {cell[:40]!r}", _RESTORE)


def _cut_rows(tuned: Tuned) -> Iterator[Finding]:
    """Without an aiter to look a kernel up in, dispatch.csv still knows its whole name."""
    for op, table in tuned.tables.items():
        for row in (row for row in table.rows if row.key in tuned.routes and row.key.gfx.startswith("gfx")):
            values = Candidate.parse(tuned.routes[row.key].table_kernel).values()
            for column in op.table.kernel_columns:
                name, whole = row.cells.get(column, ""), str(values.get(column, ""))
                if name and name != whole and whole.startswith(name):
                    yield Finding(row.origin, f"{name} is cut short: {dispatch.FILE_NAME} has {whole}", RETUNE)


def _is_cut(name: str, whole: str) -> bool:
    """A name that ends where a value does can be another kernel's, as ksplit=1 is beside ksplit=16."""
    last_value = name.rpartition("=")[2]
    return name != whole and whole.startswith(name) and not last_value.isdecimal()


def _is_time(cell: str) -> bool:
    try:
        return 0 <= number({"us": cell}, "us") < math.inf
    except ValueError:
        return False
