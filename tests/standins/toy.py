"""A GEMM family in plain PyTorch. Every kind but "good" has a fault, and is faster than any good one."""

import ctypes
import os
import random
import time
from functools import partial
from itertools import product

from standins import clock
from tuner.core.candidate import Candidate
from tuner.ops.family import Family, Launcher
from tuner.ops.gemm.a4w4.table import A4W4_TABLE

SOAK_SHARES = {"segfault": 0.05, "hang": 0.01, "partial": 0.05}


def toy(kind="good", number=0):
    return Candidate.of("toy", {"kind": kind, "number": number})


def soak_kind(shape, number):
    """For the kind "mixed": what this candidate really is."""
    draw = random.Random(f"{shape} {number}").random()
    for kind, share in SOAK_SHARES.items():
        if (draw := draw - share) < 0:
            return kind
    return "good"


class Toy(Family):
    name = "toy"
    table = A4W4_TABLE
    parameters = ("kind", "number")

    def candidates(self, shape, space):
        return [toy(*values) for values in product(space.get("kind", ["good"]), space.get("number", [1, 2, 3]))]

    def default(self, shape):
        return toy(os.environ.get("TOY_DEFAULT", "good"))

    def bind(self, shape, candidate):
        clock.install()
        kind, number = candidate.values()["kind"], candidate.values()["number"]
        if log := os.environ.get("TOY_LOG"):
            with open(log, "a") as file:
                file.write(f"{os.getpid()} {shape} {candidate}\n")
        time.sleep(float(os.environ.get("TOY_DELAY", 0)))
        kind = soak_kind(shape, number) if kind == "mixed" else kind
        return Launcher(partial(_run, kind, number, shape.m), (("triton",),))


def _run(kind, number, tuned_m, a, b, b_scale):
    import torch

    from standins.natives import dequantised
    from tuner.quant import mxfp4

    clock.spend({"good": 50 + 100 / (1 + number), "slow": 1000}.get(kind, 10))
    result = mxfp4.round_trip(a, "hip" if kind == "other_rounding" else "triton") @ dequantised(b, b_scale).T
    out = torch.empty(result.shape, dtype=torch.bfloat16, device=a.device)
    if kind == "partial":
        out[:, :-16] = result[:, :-16]
    elif kind == "needs_zeros":
        out += result
    elif kind == "ignores_nan":
        out[:] = out.nan_to_num() + result
    elif kind == "split_k" and a.shape[1] >= 2048:
        out[:] = sum((result / 2048).bfloat16() for _ in range(2048))  # each partial sum rounds to bf16
    elif kind == "narrow_scales":
        out[:] = mxfp4.round_trip(a, "triton") @ dequantised(b, b_scale.clamp(120, 134)).T
    else:
        out[:] = result
    if kind == "out_of_bounds":
        ctypes.memset(out.data_ptr() + out.nbytes, 0, 64)
    elif kind == "only_its_own_m" and len(a) != tuned_m:
        out[-1] = torch.nan
    elif kind == "one_element":
        out[0, 0] += 3 * result.std()
    elif kind == "spoils_input":
        a[0, 0] += 1
    elif kind == "raises":
        raise RuntimeError("This GEMM is not supported!")
    elif kind == "trips_our_code":
        mxfp4.round_trip(a, "no such rule")
    elif kind == "segfault":
        ctypes.string_at(0)
    elif kind == "hang":
        time.sleep(3600)
    return out
