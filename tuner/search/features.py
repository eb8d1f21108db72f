"""What the surrogate knows about a candidate on a shape."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from tuner.candidate import Candidate
from tuner.ops.tiles import tiles
from tuner.search.fields import fields, stage_kernels
from tuner.shape import Shape

Floats = NDArray[np.floating]
Indices = NDArray[np.intp]


class Features:
    """Numbers every candidate of a run once, however many shapes have it."""

    def __init__(self, candidates: Iterable[Candidate], cu_num: int) -> None:
        self.candidates = list(dict.fromkeys(candidates))
        self._index = {candidate: index for index, candidate in enumerate(self.candidates)}
        self._cu_num = cu_num
        self.families = np.array([candidate.family for candidate in self.candidates])
        described = [fields(candidate) for candidate in self.candidates]
        columns = {name: column for column, name in enumerate(sorted({name for found in described for name in found}))}
        matrix = np.zeros((len(described), len(columns)), np.float32)
        for row, found in zip(matrix, described, strict=True):
            row[[columns[name] for name in found]] = list(found.values())
        # Fields that always go together, such as the fixed parts of a name, count once.
        matrix = np.unique(matrix[:, np.ptp(matrix, axis=0) > 0], axis=1) if matrix.size else matrix
        ranks = [np.unique(column, return_inverse=True)[1] for column in matrix.T]
        self.fields = (
            np.unique(np.array(ranks, np.float32).reshape(len(ranks), len(matrix)).T, axis=1) if ranks else matrix
        )
        numbers: dict[Candidate, int] = {}
        # For each candidate, the numbers of its two stage kernels.
        self.kernels = np.array(
            [[numbers.setdefault(kernel, len(numbers)) for kernel in stage_kernels(c)] for c in self.candidates],
            np.intp,
        ).reshape(-1, 2)
        self.kernel_count = len(numbers)
        self._tiles = np.array([tiles(candidate) for candidate in self.candidates], np.float32)

    def indices(self, candidates: Iterable[Candidate]) -> Indices:
        return np.fromiter(map(self._index.__getitem__, candidates), np.intp)

    def traffic(self, shape: Shape, indices: Indices) -> Floats:
        """The logarithm of the operand elements that the busiest compute unit reads: a first guess at the time."""
        total = np.zeros(len(indices))
        for stage, (m, n, k, groups) in enumerate(shape.work().products):
            tile_m, tile_n, tile_k, splits = self._tiles[indices, stage].T
            per_unit = groups * np.ceil(m / tile_m) * np.ceil(n / tile_n) * splits / self._cu_num
            total += np.maximum(per_unit, 1) * np.ceil(k / tile_k / splits) * tile_k * (tile_m + tile_n)
        return np.log(total)

    def on(self, shape: Shape, indices: Indices) -> Floats:
        """A row for each of these candidates."""
        sizes = shape.work().products
        columns: list[Floats] = []
        for stage, (m, n, k, groups) in enumerate(sizes):
            tile_m, tile_n, tile_k, splits = self._tiles[indices, stage].T
            rows, row_length = np.ceil(m / tile_m), np.ceil(n / tile_n)
            per_unit = groups * rows * row_length * splits / self._cu_num
            steps = np.ceil(k / tile_k / splits)
            columns += [per_unit, steps, tile_m * tile_n, rows * tile_m / m, rows]
            columns += [np.ceil(per_unit) * steps * tile_k * (tile_m + tile_n), np.ceil(per_unit) * steps]
        columns += [np.ones(len(indices))] * (14 - len(columns))
        columns += [np.full(len(indices), size) for size in sizes[0]]
        return np.hstack([self.fields[indices], np.log2(np.stack(columns, axis=1))], dtype=np.float32)
