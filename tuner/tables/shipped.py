"""The rows that come with an aiter."""

from collections.abc import Collection
from functools import lru_cache
from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.tables.format import TableFormat
from tuner.tables.merge import Merged, key_as_read, merge_tables
from tuner.tables.table import Key, Table, read_table

CONFIGS = "aiter/configs"


def shipped_paths(fmt: TableFormat, tree: AiterTree) -> list[Path]:
    """The files that aiter reads while the format's variable is unset."""
    configs = tree.path(CONFIGS)
    models = sorted(path for path in configs.glob(f"model_configs/*{fmt.stem}*.csv") if "untuned" not in path.name)
    return [path for path in (configs / fmt.file_name, *models) if path.is_file()]


def shipped_table(fmt: TableFormat, tree: AiterTree) -> Table:
    """Read once in a process, and again when a file changes."""
    states = ((path, path.stat()) for path in shipped_paths(fmt, tree))
    return _read_together(fmt, tuple((path, state.st_mtime_ns, state.st_size) for path, state in states))


@lru_cache(maxsize=32)
def _read_together(fmt: TableFormat, files: tuple[tuple[Path, int, int], ...]) -> Table:
    return Table(fmt, tuple(row for path, _, _ in files for row in read_table(path, fmt).rows)).fastest()


def merge_over_shipped(tables: list[Table], tree: AiterTree | None, masked: Collection[Key] = ()) -> Merged:
    """The one file to deploy. Naming a file hides aiter's own rows, so it has to carry all but the `masked` ones."""
    if tree is None:
        return merge_tables(tables)
    fmt = tables[0].format
    shipped = shipped_table(fmt, tree)
    if hidden := {key_as_read(key, fmt, tree) for key in masked if fmt.op == key.shape.OP}:
        shipped = Table(fmt, tuple(row for row in shipped.rows if key_as_read(row.key, fmt, tree) not in hidden))
    return merge_tables([*tables, shipped], tree)
