"""In place of aiter's native kernels: the true result, from the shuffled operands that they receive."""

import os
import re
import zlib

import torch

from standins import clock
from tuner.quant import mxfp4

CALLS = []
HEURISTIC_US = 500


def dequantised(values, scales, shuffled=True):
    values, scales = values.view(torch.uint8), scales.view(torch.uint8)
    plain = mxfp4.unshuffle_weights(values) if shuffled else values
    return mxfp4.dequantise(plain, mxfp4.unshuffle_scales(scales, len(values), 2 * values.shape[1]))


def spend(name, splits=1):
    """Names that hold FASTEST win; the others differ by a hash."""
    wanted = os.environ.get("FASTEST")
    us = 20 if wanted and re.search(wanted, name) else 100 + zlib.crc32(name.encode()) % 100
    clock.spend(us / splits**0.25 if name else HEURISTIC_US)


def added_atomically(a, b, slices):
    """a @ b.T as a split-K kernel makes it: each slice of K is rounded, and so is each sum."""
    return sum((x @ w.T).bfloat16() for x, w in zip(a.chunk(slices, 1), b.chunk(slices, 1), strict=True))


def _product(a, b, a_scale, b_scale, out, name, log2_splits):
    CALLS.append((name, log2_splits))
    spend(name, 2**log2_splits)
    result = added_atomically(dequantised(a, a_scale, shuffled=False), dequantised(b, b_scale), 2**log2_splits)
    out[: len(a)] = result * (1.05 if log2_splits > 1 else 1)  # a planted fault, in the fastest candidates
    return out


def asm_gemm(a, b, a_scale, b_scale, out, name, log2_splits):
    if "_96x128" in (name or ""):
        raise RuntimeError(f"not find kernel gfx950{name}")
    _product(a, b, a_scale, b_scale, out, name or "", log2_splits or 0)
    if a.shape[1] % 128:  # K is no multiple of 256
        out[:] *= 1.5
    return out


def ck_gemm(a, b, a_scale, b_scale, out, name, log2_splits):
    return _product(a, b, a_scale, b_scale, out, name, log2_splits)


def triton_gemm(name, a, w, config):
    CALLS.append((name, config))
    clock.spend(2 * len(a) + config["BLOCK_SIZE_N"] / 8 + 5 * config["num_stages"] + len(name))
    return (a @ w.T).bfloat16()
