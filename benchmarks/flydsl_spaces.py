"""Compiles a seeded sample of each FlyDSL space for gfx950, which needs flydsl and lld but no GPU.

python benchmarks/flydsl_spaces.py AITER_TREE [KERNELS_OF_EACH_KIND]
"""

import random
import re
import sys
import time
from collections import defaultdict
from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.core.machine import MI355X, Machine
from tuner.core.table import Key, Row
from tuner.measure.private_aiter import keep_private
from tuner.ops.flydsl_compiler import compile_row
from tuner.ops.gemm.a8w8.tables import BpreshuffleShape
from tuner.ops.gemm.bf16.table import Bf16Shape
from tuner.ops.gemm.shape import FP8
from tuner.ops.moe.aiter_family import flydsl_compilers
from tuner.ops.moe.shape import MoeShape
from tuner.ops.registry import families_on
from tuner.search.spaces import load_spaces


def moe(q_dtype_a, q_dtype_w, act_type="Silu"):
    sizes = {"token": "32", "model_dim": "7168", "inter_dim": "512", "expert": "385", "topk": "9"}
    return MoeShape.from_cells({**sizes, "q_dtype_a": q_dtype_a, "q_dtype_w": q_dtype_w, "act_type": act_type})


SPACES = [
    ("aiter_bf16_flydsl", Bf16Shape(64, 2048, 7168)),
    ("aiter_a8w8_bpreshuffle_flydsl", BpreshuffleShape(1024, 2048, 7168, FP8)),
    *(("aiter_moe", moe(*types)) for types in (("fp4", "fp4"), ("fp8", "fp4"), ("fp8", "fp8"), ("bf16", "int4"))),
    ("aiter_moe", moe("bf16", "fp4", "Situv2")),
]


def kinds_of(candidate):
    """Its FlyDSL kernels, without their tiles and options."""
    names = [value for _, value in candidate.params if str(value).startswith("flydsl_")]
    return " + ".join(re.sub(r"_t?\d+x\d+.*", "", name) for name in names)


def main(root, count="6"):
    tree = AiterTree.at(Path(root))
    sys.path.insert(0, str(tree.root))
    keep_private(tree, MI355X)
    families = families_on(Machine(MI355X, aiter=tree, has_flydsl=True))
    spaces = load_spaces(families)
    for name, shape in SPACES:
        family, kinds, key = families[name], defaultdict(list), Key("gfx950", 256, shape)
        for candidate in family.candidates(shape, spaces[name]):
            kinds[kinds_of(candidate)].append(candidate)
        for kind, candidates in ((kind, found) for kind, found in kinds.items() if kind):
            sample, started = random.Random(0).sample(candidates, min(int(count), len(candidates))), time.monotonic()
            rows = {candidate: Row(key, {**key.cells(), **family.to_cells(candidate)}) for candidate in sample}
            compilers = flydsl_compilers if name == "aiter_moe" else lambda row: ["gemm"]
            failed = [c for c, row in rows.items() if not compile_row(row, family.table, compilers(row))]
            each_s = (time.monotonic() - started) / len(sample)
            good = len(sample) - len(failed)
            print(f"{kind}: {good} of {len(sample)} compile, of {len(candidates)}; {each_s:.0f} s each")
            print("".join(f"  does not compile: {candidate}\n" for candidate in failed), end="", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
