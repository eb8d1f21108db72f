"""Rows that get in each other's way, in one table or in those that a variable lists."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tuner.aiter.tree import MOE_OP, AiterTree
from tuner.checks.finding import Finding
from tuner.csv_files import read_csv
from tuner.errors import InputError
from tuner.shapes import MoeShape
from tuner.tables.formats import FORMATS, GEMM, Format
from tuner.tables.merge import merge_tables
from tuner.tables.table import KNOWN_COLUMNS, Key, Row, Table, read_table

_MERGE = "deploy one file, made by aiter-tuner merge"


def collision_findings(table: Table, tree: AiterTree | None) -> Iterator[Finding]:
    fmt = table.format
    ignores_activation = fmt is not GEMM and (tree is None or tree.mentions(MOE_OP, "__ignore__"))
    by_loader: dict[Key, Row] = {}
    by_shape: dict[Key, Row] = {}
    for row in table.rows:
        if (first := table.by_key[row.key]) is not row:
            is_harmless = fmt is GEMM and first.cells == row.cells
            effect = "aiter raises" if fmt is GEMM else "aiter raises, or from v0.1.14 ignores this row"
            cause = f"duplicate of {first.origin}" + ("" if is_harmless else f", so {effect}")
            yield Finding(row.origin, cause, "keep the faster one", not is_harmless, is_fixable=True)
        elif (
            tree
            and not tree.reads_gfx(fmt)
            and (first := by_loader.setdefault(row.key._replace(gfx=""), row)) is not row
        ):
            yield Finding(row.origin, f"this aiter ignores gfx, so the row is a duplicate of {first.origin}", _MERGE)
        elif ignores_activation and isinstance(shape := row.key.shape, MoeShape):
            first = by_shape.setdefault(row.key._replace(shape=replace(shape, act_type="")), row)
            if first is not row:
                cause = f"most aiter releases ignore the activation, and use {first.origin} instead"
                yield Finding(row.origin, cause, "put the row that you serve first", is_error=False)


def variable_findings(environment: Mapping[str, str], tree: AiterTree | None) -> Iterator[Finding]:
    for fmt in FORMATS:
        if value := environment.get(fmt.variable):
            yield from _listed(fmt, [Path(name) for name in value.split(":")], tree)


def _listed(fmt: Format, paths: Sequence[Path], tree: AiterTree | None) -> Iterator[Finding]:
    name, tables = fmt.variable, {}
    for path in paths:
        try:
            if path.resolve() in tables:
                yield Finding(name, f"{path} is listed twice, so aiter empties the file and raises", _MERGE)
            tables[path.resolve()] = read_table(path, fmt)
        except InputError as error:
            yield Finding(name, str(error), "mend the file or the variable")
    if not tables:
        return
    merged = merge_tables(list(tables.values()))
    if len(paths) > 1:
        if overlaps := merged.overlaps:
            kept, dropped = overlaps[0].kept, overlaps[0].dropped
            cause = f"{len(overlaps)} keys are repeated, as at {kept.origin} and {dropped.origin}"
            yield Finding(name, f"{cause}, so aiter rewrites these files without the slower rows, and raises", _MERGE)
        if len({frozenset(read_csv(path, KNOWN_COLUMNS).columns) for path in tables}) > 1:
            yield Finding(name, "the files' columns differ, so most aiter releases raise or drop rows", _MERGE, False)
    if tree and (lost := tree.shipped(fmt).by_key.keys() - merged.table.by_key.keys()):
        usable = merge_tables([merged.table, tree.shipped(fmt)], tree.reads_gfx(fmt)).table.by_key.keys()
        if lost := lost & usable:
            yield Finding(name, f"it hides {len(lost)} of aiter's own rows, those of model_configs too", _MERGE, False)
