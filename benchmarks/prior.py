"""Fits the prior's weights to the rows that aiter ships for gfx950, and scores them on models that are left out.

    python benchmarks/prior.py AITER_TREE [--layers N] [--rows N]

The score is how often the shipped kernel is among the first 16 that other makers' rows suggest. The makers are split in
two, and each half is scored with weights that were fitted to the other. Only kernels that our spaces offer are ranked,
so rows whose winner is not among those are not counted. It needs no GPU, and takes FlyDSL to be installed.
"""

import argparse
import math
import random
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from fit import settings
from scipy.special import log_softmax

from tuner.aiter.tree import AiterTree
from tuner.core.candidate import Candidate
from tuner.core.machine import Device, Machine
from tuner.core.merge import shipped_paths
from tuner.core.shape import Shape
from tuner.core.table import Key, read_table
from tuner.ops.family import available
from tuner.ops.registry import families_on, op_named
from tuner.report.text import columns
from tuner.search.spaces import load_spaces
from tuner.search.surrogate.features import stage_kernels
from tuner.search.surrogate.prior import Kernels, Prior
from tuner.tuning.history import winners_in

FIRST, RIVALS = 16, 100
DEVICE = Device("gfx950", 256)
NEUTRAL = {
    **dict.fromkeys(("size_distance", "vote_reach", "field_reach"), 1.0),
    **dict.fromkeys(("type_distance", "device_distance", "vote_fall", "field_fall"), 4.0),
    "product_distance": (0.5,) * 4,
    "division_fall": (0.5,) * 3,
}
FACTORS = (2, 2, 1.4, 1.2)  # by which each weight is tried larger and smaller, in one pass each
stages_of = cache(stage_kernels)


class Question(NamedTuple):
    """Asks for the kernel of one stage of a shipped row."""

    name: str
    maker: str
    prior: Prior
    shape: Shape
    stage: int
    voters: np.ndarray  # the rows of other makers
    everyone: np.ndarray  # the rows of all other shapes
    kernels: Kernels
    answer: int
    sample: Kernels  # the answer, and then some others
    is_near: bool  # whether the nearest neighbours have it

    def is_found(self) -> bool:
        odds = self.prior.log_odds(self.shape, self.stage, self.kernels, self.voters)
        return bool((odds >= odds[self.answer]).sum() <= FIRST)

    def likelihood(self) -> float:
        """A user's model may be new to aiter, or have rows for other sizes, so both count."""
        odds = (self.prior.log_odds(self.shape, self.stage, self.sample, v) for v in (self.voters, self.everyone))
        return sum(log_softmax(own)[0] for own in odds)


def maker_of(path: Path) -> str:
    """Returns the first letters of the model's name, or none for the main table."""
    return re.sub("a8w8_blockscale_tuned_fmoe_", "", path.name)[:2] if path.parent.name == "model_configs" else ""


def by_nearness(shape: Shape, winners: Sequence[tuple[Key, Candidate]]) -> list[Candidate]:
    """Orders them first by device and types, then by sizes, of which the batch counts twice."""

    def distance(key: Key) -> tuple[bool, bool, float]:
        apart = [abs(math.log2(ours / theirs)) for ours, theirs in zip(shape.sizes, key.shape.sizes, strict=True)]
        is_other_type = key.shape.values()[len(apart) :] != shape.values()[len(apart) :]
        return is_other_type, key[:2] != (DEVICE.gfx, DEVICE.cu_num), apart[0] + sum(apart)

    return [candidate for _, candidate in sorted(winners, key=lambda winner: distance(winner[0]))]


def questions(tree: AiterTree, op: str, layers: int, rows: int) -> Iterator[Question]:
    table, machine = op_named(op).table, Machine(DEVICE, aiter=tree, has_flydsl=True)
    families = available(f for f in families_on(machine).values() if f.in_aiter and f.table is table)
    spaces = load_spaces({family.name: family for family in families})
    shipped = [
        (maker_of(p), won) for p in shipped_paths(table, tree) for won in winners_in(read_table(p, table), families)
    ]
    makers, winners = np.array([maker for maker, _ in shipped]), [winner for _, winner in shipped]
    prior, rng = Prior(winners, DEVICE.gfx, DEVICE.cu_num), random.Random(0)
    by_layer: dict[tuple[str, str], list[tuple[Shape, Candidate]]] = {}
    for maker, (key, candidate) in shipped:
        if maker and key[:2] == (DEVICE.gfx, DEVICE.cu_num):
            by_layer.setdefault((maker, key.shape.layer), []).append((key.shape, candidate))

    for (maker, _), layer in rng.sample(list(by_layer.items()), min(layers, len(by_layer))):
        for shape, winner in rng.sample(layer, min(rows, len(layer))):
            voters = prior.voters(shape, spaces, leave_out=True)
            voters = voters[makers[voters] != maker]
            everyone = np.flatnonzero([key.shape != shape for key, _ in winners])
            nearest = by_nearness(shape, [winners[voter] for voter in voters])
            listed = [stages_of(c) for f in families if f.does(shape) for c in f.candidates(shape, spaces[f.name])]
            for stage in range(len(shape.work().products)):
                offered = dict.fromkeys(kernels[stage] for kernels in listed)
                if (kernel := stages_of(winner)[stage]) in offered:
                    near = list(dict.fromkeys(k for c in nearest if (k := stages_of(c)[stage]) in offered))[:FIRST]
                    kernels, answer = prior.describe(list(offered), stage), list(offered).index(kernel)
                    some = [answer, *rng.sample(range(len(offered)), min(RIVALS, len(offered)))]
                    sample, name = Kernels(kernels.fields[some], kernels.tiles[some]), f"{op}, stage {stage + 1}"
                    yield Question(
                        name, maker, prior, shape, stage, voters, everyone, kernels, answer, sample, kernel in near
                    )


def fitted(asked: Sequence[Question]) -> dict[str, object]:
    """Returns the weights under which the shipped kernels are likeliest, found one weight at a time."""

    def likelihood(weights: dict[str, object]) -> float:
        with settings(weights):
            return fmean(question.likelihood() for question in asked)

    def scaled(weights: dict[str, object], name: str, place: int, factor: float) -> dict[str, object]:
        values = [round(v * factor ** (i == place), 2) for i, v in enumerate(np.atleast_1d(weights[name]).tolist())]
        return weights | {name: tuple(values) if len(values) > 1 else values[0]}

    best = likelihood(NEUTRAL), NEUTRAL
    places = [(name, place) for name, values in NEUTRAL.items() for place in range(np.size(values))]
    for factor in FACTORS:
        for name, place in places:
            tried = (scaled(best[1], name, place, step) for step in (factor, 1 / factor))
            best = max(best, *((likelihood(weights), weights) for weights in tried), key=lambda pair: pair[0])
    return best[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path)
    parser.add_argument("--layers", type=int, default=40, help="a sample of so many layers of each operation")
    parser.add_argument("--rows", type=int, default=4, help="a sample of so many rows of each layer")
    args = parser.parse_args()
    asked = [q for op in ("fmoe", "bf16") for q in questions(AiterTree.at(args.tree), op, args.layers, args.rows)]
    makers, found = sorted({question.maker for question in asked}), {}
    for half in (makers[::2], makers[1::2]):
        with settings(fitted([question for question in asked if question.maker not in half])):
            for question in (question for question in asked if question.maker in half):
                found.setdefault(question.name, []).append((question.is_found(), question.is_near))
    lines = [
        (name, len(hits), *(f"{fmean(own):.0%}" for own in zip(*hits, strict=True))) for name, hits in found.items()
    ]
    print(columns(("kernel", "rows", "prior", "nearest neighbours"), sorted(lines)))
    print("fitted to all:", fitted(asked))


if __name__ == "__main__":
    main()
