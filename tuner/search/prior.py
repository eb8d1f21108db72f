"""A prior over kernels, from the winners of other shapes, such as the rows that aiter ships.

The winners of the nearest shapes vote. Each votes most for its own kernel, and less for one that differs in its fields
or in how it divides the work. Stages are judged apart, so a pair that has never won can still come first.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist

from tuner.candidate import Candidate
from tuner.ops.tiles import tiles
from tuner.search.features import Floats, Indices, division
from tuner.search.fields import fields, stage_kernels
from tuner.shape import Shape
from tuner.tables.table import Key

# The weights are rounded from a fit to aiter's rows. These make a distance between shapes: for each doubling of a size,
# and of a stage's m, n and k; for each type that differs; and for another device.
_SIZE, _PRODUCT, _TYPE, _DEVICE = 0.5, np.array([1, 0.4, 0.4, 0]), 16, 6
_REACH, _FALL = 3, 5.5  # a vote's weight is (reach + distance) to the power of -fall
_FIELD, _FIELD_FALL = 1.5, 3  # and likewise for the number of fields that differ
_DIVISION = np.array([0.4, 0.2, 0.7])  # its logarithm falls so much for each doubling in a column of `division`
_VOTERS = 200


class Kernels(NamedTuple):
    """Of one stage."""

    fields: csr_array  # a column for each value that a field has in some winner, and one that counts all other values
    tiles: Floats


class Prior:
    """For the shapes of one operation, on one device."""

    def __init__(self, winners: Sequence[tuple[Key, Candidate]], gfx: str, cu_num: int) -> None:
        keys, self._cu_num = [key for key, _ in winners], cu_num
        self._sizes = np.log2([key.shape.sizes for key in keys])
        self._products = np.array([key.shape.work().products for key in keys], float)
        self._cu_nums = np.array([key.cu_num for key in keys])
        self._is_foreign = np.array([(key.gfx, key.cu_num) != (gfx, cu_num) for key in keys])
        types: dict[tuple[int | str, ...], int] = {}
        self._type_of = np.array([types.setdefault(_types(key.shape), len(types)) for key in keys])
        self._types = np.array(list(types), object)
        distinct: dict[Candidate, int] = {}
        self._won = np.array([distinct.setdefault(candidate, len(distinct)) for _, candidate in winners])
        self._families = np.array([candidate.family for candidate in distinct])
        values = dict.fromkeys(field for candidate in distinct for field in fields(candidate).items())
        self._columns = {field: column for column, field in enumerate(values)}
        stages = list(zip(*map(stage_kernels, distinct), strict=True))[: self._products.shape[1]]
        self._winners = [self.describe(kernels, stage) for stage, kernels in enumerate(stages)]

    def describe(self, kernels: Sequence[Candidate], stage: int) -> Kernels:
        other = len(self._columns)
        found = [[self._columns.get(field, other) for field in fields(kernel).items()] for kernel in kernels]
        rows = np.repeat(np.arange(len(found)), list(map(len, found)))
        matrix = csr_array((np.ones(len(rows), np.float32), (rows, np.concatenate(found))), (len(found), other + 1))
        return Kernels(matrix, np.array([tiles(kernel)[stage] for kernel in kernels], float))

    def voters(self, shape: Shape, families: Collection[str], leave_out: bool = False) -> Indices:
        """The winners of these families; with `leave_out`, only those of other layers than the shape's."""
        may_vote = np.isin(self._families, list(families))[self._won]
        if leave_out:
            may_vote &= (self._sizes[:, 1:] != np.log2(shape.sizes[1:])).any(1)
        return np.flatnonzero(may_vote)

    def log_odds(self, shape: Shape, stage: int, kernels: Kernels, voters: Indices) -> Floats:
        """That each kernel is the shape's best, but for a constant."""
        product, winners = np.array(shape.work().products[stage]), self._winners[stage]
        distances = (
            _SIZE * np.abs(self._sizes[voters] - np.log2(shape.sizes)).sum(1)
            + np.abs(np.log2(self._products[voters, stage] / product)) @ _PRODUCT
            + _TYPE * (self._types != np.array(_types(shape), object)).sum(1)[self._type_of[voters]]
            + _DEVICE * self._is_foreign[voters]
        )
        nearest = np.argsort(distances, kind="stable")[:_VOTERS]
        voters, weights = voters[nearest], (_REACH + distances[nearest]) ** -_FALL

        their_fields = winners.fields[self._won[voters]].toarray()
        differences = (kernels.fields.sum(1)[:, None] + their_fields.sum(1)) / 2 - kernels.fields @ their_fields.T
        ours = division(product, kernels.tiles, self._cu_num)
        theirs = division(self._products[voters, stage], winners.tiles[self._won[voters]], self._cu_nums[voters])
        apart = cdist(np.log2(ours) * _DIVISION, np.log2(theirs) * _DIVISION, "cityblock")
        odds: Floats = np.log((np.exp(-apart) / (1 + _FIELD * differences) ** _FIELD_FALL) @ weights)
        return odds


def _types(shape: Shape) -> tuple[int | str, ...]:
    return shape.values()[len(shape.SIZES) :]
