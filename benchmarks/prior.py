"""How often the kernel that aiter ships for a gfx950 shape is among the first 16 that the other layers' rows suggest.

    python benchmarks/prior.py AITER_TREE [--layers N] [--rows N]

Each layer is left out in turn. Both methods rank only the kernels that our spaces offer for the shape, so rows whose
winner is not among those are not counted. It needs no GPU, and takes FlyDSL to be installed.
"""

import argparse
import math
import random
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean

from tuner.aiter.tree import AiterTree
from tuner.core.candidate import Candidate
from tuner.core.machine import Device, Machine
from tuner.core.merge import shipped_table
from tuner.core.shape import Shape
from tuner.core.table import Key
from tuner.ops.family import available
from tuner.ops.registry import families_on, op_named
from tuner.report.text import columns
from tuner.search.spaces import load_spaces
from tuner.search.surrogate.features import stage_kernels
from tuner.search.surrogate.prior import Prior
from tuner.tuning.history import winners_in

FIRST = 16
DEVICE = Device("gfx950", 256)
stages_of = cache(stage_kernels)


def by_nearness(shape: Shape, winners: Sequence[tuple[Key, Candidate]]) -> list[Candidate]:
    """Those of other layers: first by device and types, then by sizes, of which the batch counts twice."""

    def distance(key: Key) -> tuple[bool, bool, float]:
        apart = [abs(math.log2(ours / theirs)) for ours, theirs in zip(shape.sizes, key.shape.sizes, strict=True)]
        is_other_type = key.shape.values()[len(apart) :] != shape.values()[len(apart) :]
        return is_other_type, key[:2] != (DEVICE.gfx, DEVICE.cu_num), apart[0] + sum(apart)

    others = (winner for winner in winners if winner[0].shape.sizes[1:] != shape.sizes[1:])
    return [candidate for _, candidate in sorted(others, key=lambda winner: distance(winner[0]))]


def first_of(ranked: Sequence[Candidate], stage: int, offered: Collection[Candidate]) -> list[Candidate]:
    return list(dict.fromkeys(kernel for c in ranked if (kernel := stages_of(c)[stage]) in offered))[:FIRST]


def hits(tree: AiterTree, op: str, layers: int | None, rows: int | None) -> dict[int, list[tuple[bool, bool]]]:
    """For each stage and row, whether the prior and whether the nearest neighbours have its kernel."""
    table, machine = op_named(op).table, Machine(DEVICE, aiter=tree, has_flydsl=True)
    families = available(
        family for family in families_on(machine).values() if family.in_aiter and family.table is table
    )
    spaces = load_spaces({family.name: family for family in families})
    winners = winners_in(shipped_table(table, tree), families)
    prior, rng = Prior(winners, DEVICE.gfx, DEVICE.cu_num), random.Random(0)
    by_layer: dict[str, list[tuple[Shape, Candidate]]] = {}
    for key, candidate in winners:
        if key[:2] == (DEVICE.gfx, DEVICE.cu_num):
            by_layer.setdefault(key.shape.layer, []).append((key.shape, candidate))

    found: dict[int, list[tuple[bool, bool]]] = {}
    for layer in rng.sample(list(by_layer.values()), min(layers or len(by_layer), len(by_layer))):
        listed: list[Candidate] = []
        for shape, winner in rng.sample(layer, min(rows or len(layer), len(layer))):
            candidates = [c for f in families if f.does(shape) for c in f.candidates(shape, spaces[f.name])]
            if candidates != listed:
                listed, stages = candidates, range(len(shape.work().products))
                by_stage = list(zip(*map(stages_of, listed), strict=True))
                offered = [{kernel: i for i, kernel in enumerate(dict.fromkeys(kernels))} for kernels in by_stage]
                described = [prior.describe(list(offered[stage]), stage) for stage in stages if listed]
            voters, nearest = prior.voters(shape, spaces, leave_out=True), by_nearness(shape, winners)
            for stage, kernels in enumerate(described if listed else ()):
                if (kernel := stages_of(winner)[stage]) in offered[stage]:
                    odds = prior.log_odds(shape, stage, kernels, voters)
                    is_among = bool((odds >= odds[offered[stage][kernel]]).sum() <= FIRST)
                    found.setdefault(stage, []).append((is_among, kernel in first_of(nearest, stage, offered[stage])))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path)
    parser.add_argument("--layers", type=int, help="a sample of so many layers of each operation")
    parser.add_argument("--rows", type=int, help="a sample of so many rows of each layer")
    args = parser.parse_args()
    lines = [
        (op, stage + 1, len(found), *(f"{fmean(method):.1%}" for method in zip(*found, strict=True)))
        for op in ("fmoe", "bf16")
        for stage, found in sorted(hits(AiterTree.at(args.tree), op, args.layers, args.rows).items())
    ]
    print(columns(("operation", "stage", "rows", "prior", "nearest neighbours"), lines))


if __name__ == "__main__":
    main()
