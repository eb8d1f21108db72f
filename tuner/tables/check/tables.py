"""Checks a table's rows: each by its operation's rules, and all for getting in each other's way."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.core.merge import CONFIGS, merge_tables, shipped_table
from tuner.core.table import Key, Row, Table, TableFormat, read_table
from tuner.ops.finding import MERGE, Finding
from tuner.ops.identity import known_columns
from tuner.ops.operation import Operation
from tuner.ops.registry import operations
from tuner.support.csv_files import Sheet
from tuner.support.errors import InputError
from tuner.tables.check.names import name_findings
from tuner.tables.check.scan import collector_paused, identify_sheet, scan
from tuner.tables.directory import directory_of


def check_table(path: Path, tree: AiterTree | None, named: Operation | None = None) -> tuple[list[Finding], int]:
    """Checks a file that aiter is to read as it stands, and returns the findings in order of line, and the table."""
    if path.is_file() and not path.stat().st_size:
        return [Finding(f"{path}:1", "aiter raises on an empty file", "write the header, or delete the file")], 0
    with collector_paused():
        return _check_sheet(Sheet(path, known_columns()), tree, named)


def _check_sheet(sheet: Sheet, tree: AiterTree | None, named: Operation | None) -> tuple[list[Finding], int]:
    op, header = identify_sheet(sheet, named), f"{sheet.path}:{sheet.header_line}"
    fmt = op.table
    needed = dict.fromkeys(("cu_num", *fmt.shape_type.COLUMNS, *fmt.choice_columns, *fmt.launch_columns))
    if missing := [column for column in needed if column not in sheet.columns]:
        is_list = not set(fmt.choice_columns) & set(sheet.columns)
        remedy = "this is a list of shapes: tune it" if is_list else "add it"
        count = sum(1 for line in sheet.body if sheet.record(line))
        return [Finding(header, f"missing column {', '.join(missing)}", remedy)], count

    found = scan(sheet, op, tree)
    findings = [*found.unreadable, *found.misspelt, *collision_findings(op, found.table, tree)]
    findings += row_findings(op, found.table, tree, sheet.path)
    if fmt.insists_on_gfx and "gfx" not in sheet.columns and tree and fmt.loader_reads_gfx(tree):
        findings.append(Finding(header, "this aiter raises KeyError on a table without gfx", MERGE))
    findings += op.rules.header_findings(sheet.columns, header)
    return in_order(findings), len(found.table.rows) + len(found.unreadable)


def row_findings(op: Operation, table: Table, tree: AiterTree | None, path: Path) -> list[Finding]:
    """Returns what is wrong with the rows of the table at `path`, whichever file aiter gets them from."""
    findings = list(op.rules.findings(table, tree))
    faulty = {finding.origin for finding in findings if finding.is_error}
    directory = directory_of(path) if directory_of(path).is_dir() else path.parent
    return findings + [found for found in name_findings(op, table, tree, directory) if found.origin not in faulty]


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """Returns those of one file, by line."""
    return sorted(findings, key=lambda finding: finding.line)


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
