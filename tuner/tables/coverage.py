"""Which calls a table serves."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass

from tuner.aiter.tree import AiterTree
from tuner.core.shape import Shape
from tuner.core.table import Key, Row, Table


@dataclass(frozen=True)
class Cover:
    shape: Shape
    result: str  # exact, padded or miss
    row: Row | None  # the one that serves it, or else the nearest
    differences: dict[str, tuple[str, str]]  # for a miss: what aiter asks for, and what that row has


class _Neighbours:
    """Finds the rows that are most like a call, in a time that hardly grows with the table.

    The layers' sizes are sorted once with each size last, so that those which differ only in it stand side by side.
    """

    def __init__(self, table: Table) -> None:
        layers: dict[Key, list[Row]] = {}
        for key, row in table.by_key.items():
            if not key.fallback:
                layers.setdefault(key._replace(shape=key.shape.with_batch(1)), []).append(row)
        self._layers: dict[tuple[int, ...], list[list[Row]]] = {}  # of any device and type, by their sizes
        for key, rows in layers.items():
            self._layers.setdefault(key.shape.sizes[1:], []).append(sorted(rows, key=_batch))
        turns = range(len(table.format.shape_type.SIZES[1:]) or 1)
        self._orders = [sorted(_turned(sizes, turn) for sizes in self._layers) for turn in turns]

    def nearest(self, asked: list[Key]) -> tuple[Key, Row | None]:
        """Returns one of the keys that aiter tries, and the row that comes closest to it."""
        near: set[tuple[int, ...]] = set()
        for turn, order in enumerate(self._orders):
            place = bisect_left(order, _turned(asked[0].shape.sizes[1:], turn))
            near.update(_turned(sizes, -turn) for sizes in order[max(place - 1, 0) : place + 2])
        options = (_nearest_batch(rows, asked) for sizes in sorted(near) for rows in self._layers[sizes])
        return min(options, key=lambda pair: _distance(pair[0], pair[1].key), default=(asked[0], None))


def cover(table: Table, gfx: str, cu_num: int, shapes: Iterable[Shape], tree: AiterTree | None) -> list[Cover]:
    covers, neighbours = [], _Neighbours(table)
    for shape in shapes:
        if row := table.lookup(gfx, cu_num, shape, tree):
            covers.append(Cover(shape, "exact" if row.key.shape == shape else "padded", row, {}))
            continue
        key, row = neighbours.nearest([Key(gfx, cu_num, padded) for padded in shape.lookup_order(tree)])
        covers.append(Cover(shape, "miss", row, _differences(key, row.key) if row else {}))
    return covers


def missing_buckets(table: Table, gfx: str, cu_num: int, shape: Shape, tree: AiterTree | None) -> list[int]:
    """Returns the padded batch sizes at which this layer has no row."""
    return [batch for batch in shape.buckets(tree) if not table.lookup(gfx, cu_num, shape.with_batch(batch), tree)]


def _turned(sizes: tuple[int, ...], turn: int) -> tuple[int, ...]:
    return sizes[turn:] + sizes[:turn]


def _batch(row: Row) -> int:
    return row.key.shape.batch


def _nearest_batch(rows: list[Row], asked: list[Key]) -> tuple[Key, Row]:
    """Returns the nearest of one layer's sorted rows to the keys that aiter tries."""
    places = [bisect_left(rows, key.shape.batch, key=_batch) for key in asked]
    for key, place in zip(asked, places, strict=True):
        if place < len(rows) and _batch(rows[place]) == key.shape.batch:
            return key, rows[place]
    around = rows[max(places[0] - 1, 0) : places[0] + 1]
    return asked[0], min(around, key=lambda row: abs(math.log(_batch(row) / asked[0].shape.batch)))


def _differences(asked: Key, found: Key) -> dict[str, tuple[str, str]]:
    theirs = found.cells()
    return {column: (value, theirs[column]) for column, value in asked.cells().items() if value != theirs[column]}


def _distance(asked: Key, found: Key) -> tuple[int, float]:
    pairs = _differences(asked, found).values()
    apart = (abs(math.log((int(a) + 1) / (int(b) + 1))) if a.isdecimal() else 1.0 for a, b in pairs)
    return len(pairs), sum(apart)
