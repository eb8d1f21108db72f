"""The rows that come with an aiter."""

from functools import lru_cache
from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.tables.format import TableFormat
from tuner.tables.merge import Merged, merge_tables
from tuner.tables.table import Table, read_table

CONFIGS = "aiter/configs"


def shipped_patterns(fmt: TableFormat) -> list[str]:
    return [f"{CONFIGS}/{fmt.file_name}", f"{CONFIGS}/model_configs/*{fmt.stem}*.csv"]


def shipped_paths(fmt: TableFormat, tree: AiterTree) -> list[Path]:
    """The files that aiter reads while the format's variable is unset."""
    paths = (path for pattern in shipped_patterns(fmt) for path in sorted(tree.root.glob(pattern)))
    return [path for path in paths if path.is_file() and "untuned" not in path.name]


def shipped_table(fmt: TableFormat, tree: AiterTree) -> Table:
    """Read once in a process, and again when a file changes."""
    states = ((path, path.stat()) for path in shipped_paths(fmt, tree))
    return _read_together(fmt, tuple((path, state.st_mtime_ns, state.st_size) for path, state in states))


@lru_cache(maxsize=32)
def _read_together(fmt: TableFormat, files: tuple[tuple[Path, int, int], ...]) -> Table:
    return Table(fmt, tuple(row for path, _, _ in files for row in read_table(path, fmt).rows)).fastest()


def merge_over_shipped(tables: list[Table], tree: AiterTree | None) -> Merged:
    """One table with these rows and then aiter's own, which naming a file would hide."""
    if tree is None:
        return merge_tables(tables)
    return merge_tables([*tables, shipped_table(tables[0].format, tree)], tree)
