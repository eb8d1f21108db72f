"""What the surrogate knows about a candidate on a shape: its parameters, its kernel names' fields, and its tiles."""

import math
import re
from collections.abc import Iterable
from functools import cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tuner.core.candidate import Candidate
from tuner.core.shape import Product, Shape
from tuner.ops.tiles import tiles
from tuner.search.settings import SEARCH

_TOKEN = re.compile(r"([A-Za-z]*)(\d+(?:x\d+)*)([A-Za-z]*)")
Floats = NDArray[np.floating]
Indices = NDArray[np.intp]


def fields(candidate: Candidate) -> dict[str, float]:
    """A field that a candidate lacks counts as zero."""
    found = {f"family={candidate.family}": 1.0}
    for name, value in candidate.params:
        found |= {name: _scaled(value)} if isinstance(value, int) else _name_fields(name, value)
    return found


@cache
def _name_fields(parameter: str, name: str) -> dict[str, float]:
    """In "moe1_t32x128_w3_go" these are moe, t (twice), w and go."""
    found: dict[str, float] = {}
    for token in name.split("_"):
        match = _TOKEN.fullmatch(token)
        numbers = [int(number) for number in match[2].split("x")] if match else [0]
        label = f"{parameter}:{match[1]}#{len(numbers)}{match[3]}" if match else f"{parameter}:{token}"
        while f"{label}0" in found:
            label += "'"
        found |= {f"{label}{index}": _scaled(number) for index, number in enumerate(numbers)}
    return found


def _scaled(value: int) -> float:
    return 1 + math.log2(1 + max(value, 0))


def stage_kernels(candidate: Candidate) -> tuple[Candidate, Candidate]:
    """Returns the parts that are compiled apart. A parameter whose name ends in 1 or 2 belongs to that stage alone."""
    first, second = (tuple(pair for pair in candidate.params if not pair[0].endswith(other)) for other in "21")
    return Candidate(candidate.family, first), Candidate(candidate.family, second)


def division(products: ArrayLike, tile_sizes: Floats, cu_num: ArrayLike) -> Floats:
    """Says how each tile divides a product: blocks for a compute unit, steps along K, and padded rows over
    real ones.
    """
    m, n, k, groups = np.transpose(products)
    tile_m, tile_n, tile_k, splits = tile_sizes.T
    rows = np.ceil(m / tile_m)
    blocks = groups * rows * np.ceil(n / tile_n) * splits
    return np.stack([blocks / cu_num, np.ceil(k / tile_k / splits), rows * tile_m / m], axis=1)


class Features:
    """Numbers every candidate of a run once, however many shapes have it, and every kernel of each stage."""

    def __init__(self, candidates: Iterable[Candidate], stages: int, cu_num: int) -> None:
        self.candidates = list(dict.fromkeys(candidates))
        self._index = {candidate: index for index, candidate in enumerate(self.candidates)}
        self._cu_num = cu_num
        self.families = np.array([candidate.family for candidate in self.candidates])
        self.kernels: list[list[Candidate]] = []  # of each stage
        self.kernel_of: list[Indices] = []  # for each stage, the number of each candidate's kernel
        by_stage = list(zip(*map(stage_kernels, self.candidates), strict=True)) if stages > 1 else [self.candidates]
        for kernels in by_stage:
            numbers: dict[Candidate, int] = {}
            self.kernel_of.append(np.array([numbers.setdefault(kernel, len(numbers)) for kernel in kernels], np.intp))
            self.kernels.append(list(numbers))
        self._tiles = [
            np.array([tiles(kernel)[stage] for kernel in kernels], np.float32)[self.kernel_of[stage]]
            for stage, kernels in enumerate(self.kernels)
        ]
        self._pipelines = [
            np.array([_pipeline(kernel) for kernel in kernels], np.float32)[own]
            for kernels, own in zip(self.kernels, self.kernel_of, strict=True)
        ]
        ranks = np.hstack([_ranks(kernels)[own] for kernels, own in zip(self.kernels, self.kernel_of, strict=True)])
        # Fields that always go together, such as the parts of a name or what both stages share, count once.
        self.fields = ranks[:, list({column.tobytes(): index for index, column in enumerate(ranks.T)}.values())]

    def indices(self, candidates: Iterable[Candidate]) -> Indices:
        return np.fromiter(map(self._index.__getitem__, candidates), np.intp)

    def share_tiles(self, indices: Indices, others: list[int]) -> NDArray[np.bool_]:
        """Tells for each whether one of the others has the same tiles in every stage."""
        ours, theirs = (np.hstack([stage[each] for stage in self._tiles]) for each in (indices, others))
        return np.asarray((ours[:, None] == theirs).all(2).any(1))

    def traffic(self, shape: Shape, indices: Indices) -> Floats:
        """Returns the logarithm of the operand elements that the busiest compute unit reads: a first guess at
        the time.
        """
        total = np.zeros(len(indices))
        for product, stage_tiles in zip(shape.work().products, self._tiles, strict=True):
            per_unit, steps, _ = division(product, stage_tiles[indices], self._cu_num).T
            tile_m, tile_n, tile_k, _ = stage_tiles[indices].T
            total += np.maximum(per_unit, 1) * steps * tile_k * (tile_m + tile_n)
        return np.log(total)

    def signs(self, shape: Shape, indices: Indices, least_traffic: float) -> Floats:
        """Returns a column for each sign that a candidate is slow, which is zero where there is none."""
        stages = zip(shape.work().products, self._tiles, self._pipelines, strict=True)
        misfits = sum(self._misfits(product, tiles[indices], own[indices]) for product, tiles, own in stages)
        return np.column_stack([np.log1p(np.maximum(self.traffic(shape, indices) - least_traffic, 0)), misfits])

    def _misfits(self, product: Product, tile_sizes: Floats, pipelines: Floats) -> Floats:
        per_unit, steps, padding = division(product, tile_sizes, self._cu_num).T
        (tile_m, tile_n, tile_k, splits), (warps, depth) = tile_sizes.T, pipelines.T
        fewest, most = SEARCH.warp_outputs
        outputs = np.where(warps > 0, tile_m * tile_n / np.maximum(warps, 1), most)
        launches = product.n * product.k * max(product.m / 64, 1) / SEARCH.launch_elements
        signs = [
            _excess(1 / per_unit),  # compute units are idle
            (product.groups == 1) * np.log(np.ceil(per_unit) / np.maximum(per_unit, 1)),  # or are in the last wave
            np.log(padding),  # rows of the tile are empty
            _excess(SEARCH.pipeline_steps / steps),  # K is too short to fill the pipeline
            (splits > 1) * np.log1p(8 * splits * product.m / product.k),  # partial sums outweigh the weights
            (splits > 1) / (1 + launches),  # adding them up is a large part of a short call
            _excess(outputs / most),
            _excess(fewest / outputs),
            _excess(depth * (tile_m + tile_n) * tile_k / SEARCH.roomy_buffers),  # few blocks fit on a compute unit
            (depth > 0) * (steps > 2) / np.maximum(depth, 1),  # loads are not hidden
        ]
        return np.stack(signs, axis=1)

    def on(self, shape: Shape, indices: Indices) -> Floats:
        """Returns a row for each of these candidates."""
        products = shape.work().products
        columns: list[Floats] = []
        for product, stage_tiles in zip(products, self._tiles, strict=True):
            per_unit, steps, padding = division(product, stage_tiles[indices], self._cu_num).T
            tile_m, tile_n, tile_k, _ = stage_tiles[indices].T
            columns += [per_unit, steps, tile_m * tile_n, padding, np.ceil(product.m / tile_m)]
            columns += [np.ceil(per_unit) * steps * tile_k * (tile_m + tile_n), np.ceil(per_unit) * steps]
        columns += [np.full(len(indices), size) for size in products[0]]
        return np.hstack([self.fields[indices], np.log2(np.stack(columns, axis=1))], dtype=np.float32)


def _excess(ratios: Floats) -> Floats:
    found: Floats = np.log(np.maximum(ratios, 1))
    return found


def _pipeline(kernel: Candidate) -> tuple[int, int]:
    """Returns the warps and the pipeline's depth of one stage's Triton kernel, and zeros for any other."""
    values = {name.rstrip("12"): value for name, value in kernel.integers().items()}
    return values.get("num_warps", 0), values.get("num_stages", 0)


def _ranks(kernels: list[Candidate]) -> Floats:
    """Returns a column for each field that varies, with the rank of each kernel's value."""
    described = [fields(kernel) for kernel in kernels]
    columns = {name: column for column, name in enumerate(sorted({name for found in described for name in found}))}
    matrix = np.zeros((len(described), len(columns)), np.float32)
    for row, found in zip(matrix, described, strict=True):
        row[[columns[name] for name in found]] = list(found.values())
    for column in matrix.T:
        column[:] = np.unique(column, return_inverse=True)[1]
    return matrix[:, matrix.any(0)]
