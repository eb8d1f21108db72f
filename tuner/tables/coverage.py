"""Which calls a table serves."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

from tuner.aiter.tree import AiterTree
from tuner.core.shape import Shape
from tuner.core.table import Key, Row, Table


@dataclass(frozen=True)
class Cover:
    shape: Shape
    result: str  # exact, padded or miss
    row: Row | None  # the one that serves it, or else the nearest
    differences: dict[str, tuple[str, str]]  # for a miss: what aiter asks for, and what that row has


def cover(table: Table, gfx: str, cu_num: int, shapes: Iterable[Shape], tree: AiterTree | None) -> list[Cover]:
    def layer(row: Row) -> tuple[object, ...]:
        return row.key.order()[:4]

    ordered = sorted((row for row in table.rows if not row.key.fallback), key=layer)
    layers = [list(rows) for _, rows in groupby(ordered, layer)]
    covers = []
    for shape in shapes:
        if row := table.lookup(gfx, cu_num, shape, tree):
            covers.append(Cover(shape, "exact" if row.key.shape == shape else "padded", row, {}))
            continue
        asked = [Key(gfx, cu_num, padded) for padded in shape.lookup_order(tree)]
        options = [_nearest(rows, asked) for rows in layers]
        key, row = min(options, key=lambda pair: _distance(pair[0], pair[1].key), default=(asked[0], None))
        covers.append(Cover(shape, "miss", row, _differences(key, row.key) if row else {}))
    return covers


def missing_buckets(table: Table, gfx: str, cu_num: int, shape: Shape, tree: AiterTree | None) -> list[int]:
    """Returns the padded batch sizes at which this layer has no row."""
    return [batch for batch in shape.buckets(tree) if not table.lookup(gfx, cu_num, shape.with_batch(batch), tree)]


def _nearest(rows: list[Row], asked: list[Key]) -> tuple[Key, Row]:
    """Returns the nearest of one layer's rows to the keys that aiter tries."""
    for key in asked:
        if row := next((row for row in rows if row.key.shape.batch == key.shape.batch), None):
            return key, row
    return asked[0], min(rows, key=lambda row: abs(math.log(row.key.shape.batch / asked[0].shape.batch)))


def _differences(asked: Key, found: Key) -> dict[str, tuple[str, str]]:
    theirs = found.cells()
    return {column: (value, theirs[column]) for column, value in asked.cells().items() if value != theirs[column]}


def _distance(asked: Key, found: Key) -> tuple[int, float]:
    pairs = _differences(asked, found).values()
    apart = (abs(math.log((int(a) + 1) / (int(b) + 1))) if a.isdecimal() else 1.0 for a, b in pairs)
    return len(pairs), sum(apart)
