"""aiter's bf16 op, with two of its library types and one that we have never seen."""

from functools import cache
from types import SimpleNamespace

import torch
from aiter.ops.gemm_op_a8w8 import lookup

from standins import clock, native_gemm

gemm_a16w16_asm = native_gemm.bf16_asm
get_GEMM_A16W16_config_ = cache(dict)


@cache
def get_GEMM_A16W16_config(*key):
    return lookup("bf16", *key) or {"libtype": "torch"}


def _mm(x, w, bias, otype, *scales):
    row = get_GEMM_A16W16_config(len(x), *w.shape, bias is not None, str(x.dtype), str(otype), False, False)
    if row["libtype"] == "asm":
        return gemm_a16w16_asm(x, w, torch.empty(len(x), len(w), dtype=otype), bias, row["splitK"], row["kernelName"])
    if row["libtype"] == "wave":  # a library that no aiter has
        return native_gemm.product(row["kernelName"], 1, x, w, torch.empty(len(x), len(w), dtype=otype), bias)
    clock.spend(500)
    return torch.nn.functional.linear(x, w, bias).to(otype)


tgemm = SimpleNamespace(mm=_mm)
