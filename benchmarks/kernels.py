"""Our tuned kernels beside PyTorch's bf16, aiter's Triton GEMM and each shape's floors, on one timer.

    python benchmarks/kernels.py OURS [AITERS]

OURS is the --out of a run on this GPU. AITERS is that of one with --family aiter_triton_afp4wfp4.
"""

import sys
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import torch
from torch import Tensor

from tuner.core.candidate import Candidate
from tuner.core.outcomes import Measured
from tuner.core.settings import Settings
from tuner.core.shape import Shape
from tuner.measure.device_worker import DeviceWorker
from tuner.measure.timing import Call, clocks_for, interleave
from tuner.ops.gemm.a4w4.table import A4w4Shape
from tuner.ops.moe.shape import MoeShape
from tuner.ops.registry import family_types
from tuner.report.roofline import floor, peaks_of
from tuner.report.text import columns, micros
from tuner.tables.directory import Tuned
from tuner.tables.trials import read_trials_in

ROUNDS = 41
RIVALS = ("ours", "aiter", "bf16", "reading")  # the last is a sum over as many bytes as the routed experts have


def winners(directory: str) -> dict[Shape, Candidate]:
    entries = Tuned.require(Path(directory)).manifest.entries
    return {key.shape: Candidate.parse(entry.winner) for key, entry in entries.items()}


def aiters_best(directory: str) -> dict[Shape, Candidate]:
    """From the trials, since our default took part in that run too."""
    theirs = [t for t in read_trials_in(Path(directory)) if t.candidate.family == "aiter_triton_afp4wfp4"]
    slowest_first = sorted((t for t in theirs if isinstance(t.outcome, Measured)), key=lambda t: -t.outcome.us)
    return {trial.key.shape: trial.candidate for trial in slowest_first}


def bf16(*size: int) -> Tensor:
    return torch.randn(size, dtype=torch.bfloat16, device="cuda")


def bf16_matmul(shape: A4w4Shape, copies: int) -> list[Call]:
    a = bf16(shape.m, shape.k)
    return [partial(torch.mm, a, bf16(shape.n, shape.k).T) for _ in range(copies)]


def bf16_grouped(shape: MoeShape, ids: Tensor) -> list[Call]:
    """The two grouped products alone: sorting, activation and the weighted sum are not charged to it."""
    ends = ids.flatten().bincount(minlength=shape.expert).cumsum(0).int()
    x, w1 = bf16(ids.numel(), shape.model_dim), bf16(shape.expert, 2 * shape.inter_dim, shape.model_dim).mT
    y, w2 = bf16(ids.numel(), shape.inter_dim), bf16(shape.expert, shape.model_dim, shape.inter_dim).mT
    return [lambda: (torch._grouped_mm(x, w1, ends), torch._grouped_mm(y, w2, ends))]


def main(ours: str, aiters: str | None = None) -> None:
    worker = DeviceWorker(family_types(), Settings(), 0)
    bench, device = worker.bench, worker.machine.device
    peaks, rivals = peaks_of(device.gfx, device.cu_num, device.name), aiters_best(aiters) if aiters else {}
    rows, gains = [], []
    for shape, winner in winners(ours).items():
        launcher = worker.bind(shape, winner)
        bench.check(shape, launcher)
        ops = {"ours": bench.cold_calls(shape, launcher)}
        if isinstance(shape, A4w4Shape):
            ops["bf16"] = bf16_matmul(shape, len(ops["ours"]))
        else:
            ids = bench.case(shape).operands["topk_ids"]
            ops["bf16"] = bf16_grouped(shape, ids)
            ops["reading"] = [
                torch.ones(
                    int(shape.work().weight_bytes / shape.active_experts * len(ids.unique())) // 4, device="cuda"
                ).sum
            ]
        if shape in rivals:
            ops["aiter"] = bench.cold_calls(shape, worker.bind(shape, rivals[shape]))
        samples = interleave(clocks_for(list(ops.values()), device), ROUNDS)
        us = dict(zip(ops, map(median, samples), strict=True))
        gains += [us["aiter"] / us["ours"]] if "aiter" in us else []
        floors = floor(shape, peaks) if peaks else (None, None)
        rows.append((shape, *map(micros, (*map(us.get, RIVALS), *floors))))
    print(f"{device}, {worker.machine.versions}")
    print(columns(("µs", *RIVALS, "memory floor", "compute floor"), rows))
    if gains:
        print(f"against aiter: {geometric_mean(gains):.2f}x in geometric mean, {min(gains):.2f}x at least")


if __name__ == "__main__":
    main(*sys.argv[1:])
