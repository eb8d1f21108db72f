"""Rows that get in each other's way, in one table or in those that a variable lists."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.csv_files import Sheet
from tuner.errors import InputError
from tuner.ops.finding import MERGE, Finding
from tuner.ops.operation import Operation
from tuner.ops.registry import operations
from tuner.tables.format import TableFormat
from tuner.tables.merge import merge_tables
from tuner.tables.shipped import CONFIGS, shipped_table
from tuner.tables.table import Key, Row, Table, read_table


def collision_findings(op: Operation, table: Table, tree: AiterTree | None) -> Iterator[Finding]:
    ignores_gfx = tree and not op.table.loader_reads_gfx(tree)
    if len(table.by_key) == len(table.rows) and not (ignores_gfx and len({row.key.gfx for row in table.rows}) > 1):
        return
    by_loader: dict[Key, Row] = {}
    for row in table.rows:
        if (first := table.by_key[row.key]) is not row:
            effect = None if tree and _is_merged_quietly(row, tree) else op.rules.duplicate_effect(first, row)
            cause = f"duplicate of {first.origin}, so {effect}" if effect else f"duplicate of {first.origin}"
            yield Finding(row.origin, cause, "keep the faster one", is_error=bool(effect), is_fixable=True)
        elif ignores_gfx and (first := by_loader.setdefault(row.key._replace(gfx=""), row)) is not row:
            yield Finding(row.origin, f"this aiter ignores gfx, so the row is a duplicate of {first.origin}", MERGE)


def _is_merged_quietly(row: Row, tree: AiterTree) -> bool:
    """aiter reads its model files only through a merge, in which the oldest releases keep the faster of two rows."""
    is_model_file = Path(row.origin).resolve().parent == tree.path(f"{CONFIGS}/model_configs").resolve()
    return is_model_file and not tree.capabilities.raises_on_duplicates


def variable_findings(environment: Mapping[str, str], tree: AiterTree | None) -> Iterator[Finding]:
    if environment.get("AITER_FLYDSL_FORCE") == "0":
        cause = "0 sends untuned small MoE batches to a kernel that misreads their weights"
        yield Finding("AITER_FLYDSL_FORCE", cause, "unset it, and run deploy again if an env.sh sets it")
    for op in operations():
        if value := environment.get(op.table.variable):
            yield from _listed(op.table, [Path(name) for name in value.split(":")], tree)


def _listed(fmt: TableFormat, paths: Sequence[Path], tree: AiterTree | None) -> Iterator[Finding]:
    name, tables = fmt.variable, {}
    for path in paths:
        try:
            if path.resolve() in tables:
                yield Finding(name, f"{path} is listed twice, so aiter empties the file and raises", MERGE)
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
            yield Finding(name, f"{cause}, so aiter rewrites these files without the slower rows, and raises", MERGE)
        if len({frozenset(Sheet(path, fmt.known_columns).columns) for path in tables}) > 1:
            yield Finding(name, "the files' columns differ, so most aiter releases raise or drop rows", MERGE, False)
    if tree:
        whole = merge_tables([merged.table, shipped_table(fmt, tree)], tree).table
        if lost := whole.by_key.keys() - merged.table.by_key.keys():
            yield Finding(name, f"it hides {len(lost)} of aiter's own rows, those of model_configs too", MERGE, False)
