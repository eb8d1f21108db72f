"""In place of aiter's native kernels: the true result, from the shuffled operands that they receive."""

import os
import re
import zlib
from functools import cache
from pathlib import Path

import torch

from standins import clock, device
from tuner.aiter.tree import AiterTree
from tuner.core.merge import shipped_table
from tuner.core.table import read_table
from tuner.ops.gemm.a4w4.native_families import CK_MODULE
from tuner.ops.gemm.a4w4.table import A4W4_TABLE, A4w4Shape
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


def compiled_in(fmt, module, shape):
    """The cells of the row that a module holds for a shape, or None."""
    row = _built_from(fmt, module).lookup(*device(), shape)
    return row and row.cells


def is_built(fmt, module, name):
    return any(row.cells["kernelName"] == name for row in _built_from(fmt, module).rows)


def module_file(module):
    """In a directory of the tuner's, a module is a file, which a process reads once. Elsewhere it has none."""
    directory = Path(os.environ.get("AITER_JIT_DIR", os.devnull))
    return directory / f"{module}.so" if (directory / "installed").is_symlink() else None


def _built_from(fmt, module):
    """A module holds the table of its build. One without a file is new, or with STANDIN_STALE stock."""
    active = None if os.environ.get("STANDIN_STALE") else os.environ.get(fmt.variable)
    if not (path := module_file(module)):
        return _table(fmt, active)
    if not path.exists():
        if module in os.environ.get("STANDIN_BROKEN_BUILD", "") and "proofs" in path.parts:
            raise RuntimeError(f"[aiter] build [{module}] failed")
        path.write_text(_table(fmt, active).render())
    return _table(fmt, str(path))


@cache
def _table(fmt, path):
    return read_table(Path(path), fmt) if path else shipped_table(fmt, AiterTree.installed())


def profiled(call):
    """The kernels' names. With STANDIN_PROFILER=blind there are none, and with `vague` all are alike."""
    before = len(CALLS)
    call()
    names = frozenset(str(launch[0]) for launch in CALLS[before:])
    return {"blind": frozenset(), "vague": frozenset(["kernel"])}.get(os.environ.get("STANDIN_PROFILER"), names)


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


def serving_ck_gemm(a, b, a_scale, b_scale, out, name, log2_splits, first_kernel):
    """Older releases pass no name, and run the row that was compiled in, or else their first kernel."""
    if name and not is_built(A4W4_TABLE, CK_MODULE, name):
        raise RuntimeError(f"kernel '{name}' is not present in the compiled registry")
    if not name:
        row = compiled_in(A4W4_TABLE, CK_MODULE, A4w4Shape(len(a), len(b), 2 * b.shape[1]))
        name = row["kernelName"] if row and "_ZN" not in row["kernelName"] else first_kernel
    return _product(a, b, a_scale, b_scale, out, name, log2_splits)


def triton_gemm(name, a, w, config):
    CALLS.append((name, config))
    clock.spend(2 * len(a) + config["BLOCK_SIZE_N"] / 8 + 5 * config["num_stages"] + len(name))
    return (a @ w.T).bfloat16()
