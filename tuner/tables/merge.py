"""One table without collisions, from several."""

from collections.abc import Sequence
from dataclasses import dataclass

from tuner.aiter.tree import AiterTree
from tuner.tables.format import GFX_BY_CU_NUM, TableFormat
from tuner.tables.table import Key, Row, Table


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
    """The rows of all the tables, but no two that this aiter cannot tell apart. Earlier ones win, and stay first."""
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
