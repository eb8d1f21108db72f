"""What goes wrong where aiter merges several files into one table, as it does when it starts."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from tuner.aiter.capabilities import MODEL_CONFIGS
from tuner.aiter.tree import AiterTree
from tuner.core.merge import merge_tables, paths_in, shipped_paths, shipped_table
from tuner.core.table import Row, Table, TableFormat, read_table
from tuner.ops.finding import MERGE, Finding
from tuner.ops.registry import operations
from tuner.support.csv_files import Sheet
from tuner.support.errors import InputError
from tuner.tables.check.tables import Checked

_RAISES = "aiter rewrites these files without the slower rows, and raises"


def with_merge_findings(
    findings: list[Finding], checked: Mapping[Path, Checked], given: Collection[Path], tree: AiterTree | None
) -> list[Finding]:
    """Adds to the findings of single files those that show only beside other files. `given` were named one by one."""
    tables = {path: each.table for path, each in checked.items() if each.table}
    duplicates = {f.origin for f in findings if f.is_error and f.is_duplicate}
    added = {f.origin: f for f in _merged_findings(tables, tree) if f.origin not in duplicates}
    beside: dict[Path, dict[Path, Table]] = {}
    for path, table in tables.items():
        beside.setdefault(Path() if path in given else path.parent, {})[path.resolve()] = table
    for first, row in (pair for files in beside.values() if len(files) > 1 for pair in _repeats(files.values())):
        if _file_of(first) != _file_of(row):
            cause = f"duplicate of {first.origin}, so aiter raises if it is given both files"
            added.setdefault(row.origin, Finding(row.origin, cause, MERGE, is_error=False))
    return [*findings, *added.values()]


def _merged_findings(tables: Mapping[Path, Table], tree: AiterTree | None) -> Iterator[Finding]:
    """Judges the files of each configs/ and its model_configs/ together, with those of them that were not named."""
    checked = {path.resolve(): table for path, table in tables.items()}
    raises = not tree or tree.capabilities.raises_on_duplicates
    effect = _RAISES if raises else "this aiter keeps the faster row, and later ones raise"
    for fmt, home in dict.fromkeys((table.format, _home(path)) for path, table in tables.items()):
        merged = [path.resolve() for path in paths_in(home, fmt)]
        if not (named := {path: checked[path] for path in merged if path in checked}):
            continue
        if tree and not (home / fmt.file_name).exists():  # these model files are to join aiter's own
            merged += [path for path in shipped_paths(fmt, tree) if path.name not in {each.name for each in merged}]
        others = _readable([path for path in merged if path not in named], fmt)
        for first, row in _repeats([*others, *named.values()] if len(merged) > 1 else ()):
            if _file_of(row).resolve() in named:
                cause = f"duplicate of {first.origin} among files that are merged at start, so {effect}"
                yield Finding(row.origin, cause, "delete the slower row", is_error=raises)


def _home(path: Path) -> Path:
    folder = path.parent.resolve()
    return folder.parent if folder.name == MODEL_CONFIGS else folder


def _file_of(row: Row) -> Path:
    return Path(row.origin.rpartition(":")[0])


def _readable(paths: Iterable[Path], fmt: TableFormat) -> list[Table]:
    tables = []
    for path in paths:
        with suppress(InputError):  # a check of that file says why
            tables.append(read_table(path, fmt))
    return tables


def _repeats(tables: Iterable[Table]) -> Iterator[tuple[Row, Row]]:
    """Yields each row that aiter's merge cannot tell from an earlier one, after that one. It compares their tags."""
    firsts: dict[object, Row] = {}
    for row in (row for table in tables for row in table.rows):
        if (first := firsts.setdefault((row.key, row.cells.get("_tag", "")), row)) is not row:
            yield first, row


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
    if len(paths) > 1:
        if repeats := list(_repeats(tables.values())):
            first, row = repeats[0]
            cause = f"{len(repeats)} keys are repeated, as at {first.origin} and {row.origin}, so {_RAISES}"
            yield Finding(name, cause, MERGE)
        if len({frozenset(Sheet(path, fmt.known_columns).columns) for path in tables}) > 1:
            yield Finding(name, "the files' columns differ, so most aiter releases raise or drop rows", MERGE, False)
    if tree:
        merged = merge_tables(list(tables.values()))
        whole = merge_tables([merged.table, shipped_table(fmt, tree)], tree).table
        if lost := whole.by_key.keys() - merged.table.by_key.keys():
            yield Finding(name, f"it hides {len(lost)} of aiter's own rows, those of model_configs too", MERGE, False)
