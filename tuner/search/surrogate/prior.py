"""A prior over kernels, from the winners of other shapes, such as the rows that aiter ships.

The winners of the nearest shapes vote. Each votes most for its own kernel, and less for one that differs in its fields
or in how it divides the work. Stages are judged apart, so a pair that has never won can still come first.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist

from tuner.core.candidate import Candidate
from tuner.core.shape import Shape
from tuner.core.table import Key
from tuner.ops.tiles import tiles
from tuner.search.settings import SEARCH
from tuner.search.surrogate.features import Floats, Indices, division, fields, stage_kernels


class Kernels(NamedTuple):
    """Describes the kernels of one stage."""

    fields: csr_array  # a column for each value that a field has in some winner, and one that counts all other values
    tiles: Floats


class Prior:
    """Says which kernels are likely to win, for the shapes of one operation on one device."""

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
        """Returns the winners of these families; with `leave_out`, only those of other layers than the shape's."""
        may_vote = np.isin(self._families, list(families))[self._won]
        if leave_out:
            may_vote &= (self._sizes[:, 1:] != np.log2(shape.sizes[1:])).any(1)
        return np.flatnonzero(may_vote)

    def log_odds(self, shape: Shape, stage: int, kernels: Kernels, voters: Indices) -> Floats:
        """Returns the log odds that each kernel is the shape's best, but for a constant."""
        product, winners = np.array(shape.work().products[stage]), self._winners[stage]
        distances = (
            SEARCH.size_distance * np.abs(self._sizes[voters] - np.log2(shape.sizes)).sum(1)
            + np.abs(np.log2(self._products[voters, stage] / product)) @ np.array(SEARCH.product_distance)
            + SEARCH.type_distance * (self._types != np.array(_types(shape), object)).sum(1)[self._type_of[voters]]
            + SEARCH.device_distance * self._is_foreign[voters]
        )
        nearest = np.argsort(distances, kind="stable")[: SEARCH.voters]
        voters, weights = voters[nearest], (SEARCH.vote_reach + distances[nearest]) ** -SEARCH.vote_fall

        their_fields = winners.fields[self._won[voters]].toarray()
        differences = (kernels.fields.sum(1)[:, None] + their_fields.sum(1)) / 2 - kernels.fields @ their_fields.T
        ours = division(product, kernels.tiles, self._cu_num)
        theirs = division(self._products[voters, stage], winners.tiles[self._won[voters]], self._cu_nums[voters])
        apart = cdist(np.log2(ours) * SEARCH.division_fall, np.log2(theirs) * SEARCH.division_fall, "cityblock")
        odds: Floats = np.log((np.exp(-apart) / (1 + SEARCH.field_reach * differences) ** SEARCH.field_fall) @ weights)
        return odds


def _types(shape: Shape) -> tuple[int | str, ...]:
    return shape.values()[len(shape.SIZES) :]
