"""One table without collisions, from several."""

from collections.abc import Sequence
from dataclasses import dataclass

from tuner.tables.format import GFX_BY_CU_NUM
from tuner.tables.table import Key, Row, Table


@dataclass(frozen=True)
class Overlap:
    kept: Row
    dropped: Row

    def __str__(self) -> str:
        return f"{self.kept.key}: {self.kept.origin} wins over {self.dropped.origin}"


@dataclass(frozen=True)
class Merged:
    table: Table
    overlaps: list[Overlap]
    foreign: list[Row]  # left out because the loader would take them for another GPU's


def merge_tables(tables: Sequence[Table], loader_reads_gfx: bool = True) -> Merged:
    """The rows of all the tables. Earlier ones win, and stay first, since aiter can ignore a part of the key."""
    kept: dict[Key, Row] = {}
    overlaps, foreign = [], []
    for table in tables:
        for row in table.rows:
            key = row.key
            if not loader_reads_gfx:
                if GFX_BY_CU_NUM.get(key.cu_num, key.gfx) != key.gfx:
                    foreign.append(row)
                    continue
                key = key._replace(gfx="")
            if kept.setdefault(key, row) is not row:
                overlaps.append(Overlap(kept[key], row))
    return Merged(Table(tables[0].format, tuple(kept.values())), overlaps, foreign)
