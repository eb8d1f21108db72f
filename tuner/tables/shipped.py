"""The rows that come with an aiter."""

from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.tables.format import TableFormat
from tuner.tables.merge import Merged, merge_tables
from tuner.tables.table import Table, read_table

CONFIGS = "aiter/configs"


def shipped_paths(fmt: TableFormat, tree: AiterTree) -> list[Path]:
    """The files that aiter reads while the format's variable is unset."""
    configs = tree.path(CONFIGS)
    models = sorted(path for path in configs.glob(f"model_configs/*{fmt.stem}*.csv") if "untuned" not in path.name)
    return [path for path in (configs / fmt.file_name, *models) if path.is_file()]


def shipped_table(fmt: TableFormat, tree: AiterTree) -> Table:
    return Table(fmt, tuple(row for path in shipped_paths(fmt, tree) for row in read_table(path, fmt).rows)).fastest()


def merge_over_shipped(tables: list[Table], tree: AiterTree | None) -> Merged:
    """The one file to deploy. Naming a file hides aiter's own rows, so it has to carry them."""
    if tree is None:
        return merge_tables(tables)
    fmt = tables[0].format
    return merge_tables([*tables, shipped_table(fmt, tree)], fmt.loader_reads_gfx(tree))
