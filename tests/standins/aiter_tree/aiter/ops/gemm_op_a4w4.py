import os
from functools import cache
from pathlib import Path

import pandas
import torch
from aiter.jit.core import AITER_CONFIGS

from standins import device, natives
from tuner.aiter.tree import AiterTree
from tuner.ops.gemm.a4w4.native_families import listing_for


@cache
def get_GEMM_config(m, n, k):
    if not hasattr(get_GEMM_config, "gemm_dict"):
        table = pandas.read_csv(
            AITER_CONFIGS.get_config_file("AITER_CONFIG_GEMM_A4W4", "a4w4_blockscale_tuned_gemm.csv")
        )
        get_GEMM_config.gemm_dict = table.set_index(["gfx", "cu_num", "M", "N", "K"]).to_dict("index")
    keys = ((*device(), padded, n, k) for padded in (m, m + -m % 16, 2 ** (m - 1).bit_length()))
    return next(filter(None, map(get_GEMM_config.gemm_dict.get, keys)), None)


def _ck_names():
    return list(listing_for("a4w4_", AiterTree(Path(__file__).parents[2])).by_name)


def gemm_a4w4_asm(a, b, a_scale, b_scale, out, kernelName, bias=None, bpreshuffle=True, log2_k_split=None):
    return natives.asm_gemm(a, b, a_scale, b_scale, out, kernelName, log2_k_split)


def gemm_a4w4_blockscale(a, b, a_scale, b_scale, out, splitK=0, kernelName=""):
    return natives.serving_ck_gemm(a, b, a_scale, b_scale, out, kernelName, splitK, _ck_names()[0])


def gemm_a4w4_blockscale_tune(a, b, a_scale, b_scale, out, kernelId, splitK=0):
    return natives.ck_gemm(a, b, a_scale, b_scale, out, _ck_names()[kernelId], splitK)


def gemm_a4w4(a, b, a_scale, b_scale, dtype=torch.bfloat16, bpreshuffle=True):
    row = None if os.environ.get("STANDIN_IGNORES_ROWS") else get_GEMM_config(len(a), len(b), 2 * a.shape[1])
    kernelName, splitK = (row["kernelName"], row["splitK"]) if row else ("", 0)
    out = torch.empty((len(a) + -len(a) % 32, len(b)), dtype=dtype)
    if row and "_ZN" not in kernelName:
        gemm_a4w4_blockscale(a, b, a_scale, b_scale, out, splitK=splitK, kernelName=kernelName)
    else:
        gemm_a4w4_asm(a, b, a_scale, b_scale, out, kernelName, log2_k_split=splitK)
    return out[: len(a)]
