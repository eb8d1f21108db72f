"""The host time that `tuner.runtime` adds to a call, taken with a launcher that does nothing.

python benchmarks/dispatch.py
"""

import timeit

import torch

from tuner import runtime
from tuner.core.settings import Settings
from tuner.kernels.device import detect_device
from tuner.ops.gemm.a4w4.case import A4w4Case
from tuner.ops.gemm.a4w4.table import A4w4Shape
from tuner.ops.moe.case import MoeCase
from tuner.ops.moe.shape import MoeShape
from tuner.quant.draw import Draw
from tuner.runtime.choices import choices

CALLS = 20_000


def host_us(call: object) -> float:
    return min(timeit.repeat(call, number=CALLS, repeat=25)) / CALLS * 1e6


def main() -> None:
    device = detect_device()
    draw = Draw(0, False, device.kind)
    a, b, b_scale = A4w4Case(A4w4Shape(4, 64, 256), draw, Settings()).args
    hidden, w1, w2, w1_scale, w2_scale, weights, ids = MoeCase(MoeShape(4, 256, 64, 2, 1), draw, Settings()).args
    b_fp4, b_e8m0 = b.view(torch.float4_e2m1fn_x2), b_scale.view(torch.float8_e8m0fnu)

    def nothing(*args: object) -> None:
        pass

    calls = {
        "gemm, uint8 weights": lambda: runtime.gemm(a, b, b_scale),
        "gemm, FP4 weights": lambda: runtime.gemm(a, b_fp4, b_e8m0),
        "fused_moe": lambda: runtime.fused_moe(hidden, w1, w2, weights, ids, w1_scale=w1_scale, w2_scale=w2_scale),
    }
    print(device)
    for name, call in calls.items():
        call()
        for served in choices.values():
            served.launcher = nothing
        print(f"{name}: {host_us(call) - host_us(lambda: nothing(a, b, b_scale)):.2f} µs")


if __name__ == "__main__":
    main()
