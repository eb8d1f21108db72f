"""`aiter-tuner tune` against `triton.autotune`: one kernel, one space, cold caches, whole processes timed.

python benchmarks/autotune.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import triton

from tuner.core.candidate import Candidate
from tuner.core.settings import Settings
from tuner.kernels.gemm import _gemm
from tuner.kernels.launch import Hints, launch_options
from tuner.kernels.quantise import quantise_activations
from tuner.measure.device_worker import DeviceWorker
from tuner.ops.gemm.a4w4.table import A4w4Shape
from tuner.ops.registry import family_types
from tuner.tables.directory import Tuned

SHAPE, TRIALS = A4w4Shape(256, 3072, 1536), 32
SPACE = {
    "BLOCK_M": [16, 32, 64, 128],
    "BLOCK_N": [32, 64, 128],
    "BLOCK_K": [256, 512],
    "num_warps": [4, 8],
    "num_stages": [2, 3, 4],
    "SPLIT_K": [1],
    "FUSE_QUANT": [0],
    "DOT_SCALED": [0],
}


def with_autotune() -> None:
    worker = DeviceWorker(family_types(), Settings(), 0)
    configs = {}
    for candidate in worker.families["triton_gemm"].candidates(SHAPE, SPACE):
        p = candidate.integers()
        tiles = {name: p[name] for name in ("BLOCK_M", "BLOCK_N", "BLOCK_K")}
        configs[triton.Config(tiles, p["num_warps"], p["num_stages"])] = candidate
    kernel = triton.autotune(list(configs), key=[])(
        triton.heuristics({"steps": lambda p: p["K"] // p["BLOCK_K"]})(_gemm)
    )
    a, b, b_scale = worker.bench.case(SHAPE).args
    out = torch.empty((SHAPE.m, SHAPE.n), dtype=torch.bfloat16, device="cuda")
    kernel[lambda p: (triton.cdiv(SHAPE.m, p["BLOCK_M"]), triton.cdiv(SHAPE.n, p["BLOCK_N"]))](
        *(*quantise_activations(a, scaled=False), b, b_scale, out, SHAPE.m, SHAPE.n, SHAPE.k),
        **{"EVEN_K": True, "QUANTISE": False, "SCALED": False, **Hints().options(), **launch_options()},
    )
    print(len(configs), configs[kernel.best_config])


def timed(*args: object) -> tuple[float, str]:
    with tempfile.TemporaryDirectory() as cache:
        started, env = time.perf_counter(), {**os.environ, "TRITON_CACHE_DIR": cache}
        printed = subprocess.check_output([sys.executable, *map(str, args)], env=env, text=True)
        return time.perf_counter() - started, printed


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        space, out = Path(name, "triton_gemm.toml"), Path(name, "out")
        space.write_text("[parameters]\n" + "".join(f"{key} = {values}\n" for key, values in SPACE.items()))
        our_s, _ = timed(
            "-m", "tuner", "tune", SHAPE, "--family", "triton_gemm", "--space", space, "--trials", TRIALS, "--out", out
        )
        (entry,) = Tuned.require(out).manifest.entries.values()
    print(f"aiter-tuner: {our_s:.1f} s for {TRIALS} trials, with validation and verify", flush=True)
    their_s, printed = timed(__file__, "autotune")
    count, theirs = printed.split()[-2:]
    worker = DeviceWorker(family_types(), Settings(), 0)
    times = worker.race(SHAPE, [Candidate.parse(entry.winner), Candidate.parse(theirs)])
    print(f"triton.autotune: {their_s:.1f} s for {count} configurations, {their_s / our_s:.1f}x as long")
    print(f"ours {times[0].us:.2f} µs {entry.winner}\ntheirs {times[1].us:.2f} µs {theirs}\n{worker.machine.device}")


if __name__ == "__main__":
    with_autotune() if sys.argv[1:] else main()
