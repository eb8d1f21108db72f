"""Makes one table without collisions from several, such as the files that come with an aiter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from tuner.aiter.capabilities import CONFIGS as CONFIGS
from tuner.aiter.capabilities import table_patterns
from tuner.aiter.tree import AiterTree
from tuner.core.table import GFX_BY_CU_NUM, Key, Row, Table, TableFormat, read_table


@dataclass(frozen=True)
class Overlap:
    kept: Row
    dropped: Row

    def __str__(self) -> str:
        alike = "" if self.kept.key == self.dropped.key else ", since this aiter cannot tell their keys apart"
        return f"{self.kept.key}: {self.kept.origin} wins over {self.dropped.origin}{alike}"


@dataclass(frozen=True)
class Merged:
    table: Table
    overlaps: list[Overlap]
    foreign: list[Row]  # left out because the loader would take them for another GPU's


def merge_tables(tables: Sequence[Table], tree: AiterTree | None = None) -> Merged:
    """Returns the rows of all the tables, but no two that this aiter cannot tell apart.

    Earlier ones win, and stay first.
    """
    fmt = tables[0].format
    kept: dict[Key, Row] = {}
    overlaps, foreign = [], []
    ignores_gfx = tree and not fmt.loader_reads_gfx(tree)
    for table in tables:
        for row in table.rows:
            key = key_as_read(row.key, fmt, tree)
            if ignores_gfx:
                if GFX_BY_CU_NUM.get(key.cu_num, key.gfx) != key.gfx:
                    foreign.append(row)
                    continue
                key = key._replace(gfx="")
            if kept.setdefault(key, row) is not row:
                overlaps.append(Overlap(kept[key], row))
    return Merged(Table(fmt, tuple(kept.values())), overlaps, foreign)


def key_as_read(key: Key, fmt: TableFormat, tree: AiterTree | None) -> Key:
    shape = fmt.shape_as_read(key.shape, tree) if tree else key.shape
    return key if shape is key.shape else key._replace(shape=shape)


def shipped_patterns(fmt: TableFormat) -> list[str]:
    return table_patterns(fmt.stem)


def shipped_paths(fmt: TableFormat, tree: AiterTree) -> list[Path]:
    """Returns the files that aiter reads while the format's variable is unset."""
    return paths_in(tree.root / CONFIGS, fmt)


def paths_in(configs: Path, fmt: TableFormat) -> list[Path]:
    """Returns the files that aiter would merge if this were its own directory of tables."""
    paths = (path for pattern in table_patterns(fmt.stem, ".") for path in sorted(configs.glob(pattern)))
    return [path for path in paths if path.is_file() and "untuned" not in path.name]


def shipped_table(fmt: TableFormat, tree: AiterTree) -> Table:
    """Reads aiter's own rows once in a process, and again when a file changes."""
    states = ((path, path.stat()) for path in shipped_paths(fmt, tree))
    return _read_together(fmt, tuple((path, state.st_mtime_ns, state.st_size) for path, state in states))


@lru_cache(maxsize=32)
def _read_together(fmt: TableFormat, files: tuple[tuple[Path, int, int], ...]) -> Table:
    return Table(fmt, tuple(row for path, _, _ in files for row in read_table(path, fmt).rows)).fastest()


def merge_over_shipped(tables: list[Table], tree: AiterTree | None) -> Merged:
    """Returns one table with these rows and then aiter's own, which naming a file would hide."""
    if tree is None:
        return merge_tables(tables)
    merged = merge_tables([*tables, shipped_table(tables[0].format, tree)], tree)
    given = {id(row) for table in tables for row in table.rows}
    return replace(merged, overlaps=[overlap for overlap in merged.overlaps if id(overlap.kept) in given])
