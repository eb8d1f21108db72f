"""Two of aiter's 8-bit ops: one passes a row's kernel name on, and one leaves the choice to its compiled map."""

from functools import cache

import pandas
import torch
from aiter.jit.core import AITER_CONFIGS

from standins import device, native_gemm

_CKGEMM_CONFIG_CACHE = {}


def lookup(stem, m, *rest):
    path = AITER_CONFIGS.get_config_file(f"AITER_CONFIG_GEMM_{stem.upper()}", f"{stem}_tuned_gemm.csv")
    table = pandas.read_csv(path)
    rows = table.set_index(list(table.columns[: 3 + len(rest)])).to_dict("index")
    keys = ((*device(), padded, *rest) for padded in (m, m + -m % 16, 2 ** (m - 1).bit_length()))
    return next(filter(None, map(rows.get, keys)), None)


@cache
def get_CKGEMM_config(m, n, k):
    return lookup("a8w8_blockscale", m, n, k)


@cache
def get_GEMM_config_with_quant_type(m, n, k, dtype):
    return lookup("a8w8_bpreshuffle", m, n, k, str(dtype))


def _native(name):
    def call(x, w, x_scale, w_scale, out, *numbers, **options):
        options |= dict(zip(("kernelId", "splitK")[-len(numbers) :], numbers, strict=False))
        return native_gemm.NATIVES[name](x=x, w=w, x_scale=x_scale, w_scale=w_scale, out=out, **options)

    return call


gemm_a8w8_blockscale_ck = _native("gemm_a8w8_blockscale_ck")
gemm_a8w8_blockscale_tune = _native("gemm_a8w8_blockscale_tune")
gemm_a8w8_bpreshuffle_ck = _native("gemm_a8w8_bpreshuffle_ck")
gemm_a8w8_bpreshuffle_tune = _native("gemm_a8w8_bpreshuffle_tune")


def gemm_a8w8_blockscale(x, w, x_scale, w_scale):
    row = get_CKGEMM_config(len(x), *w.shape) or {"libtype": "ck", "kernelName": "", "splitK": 0}
    assert row["libtype"] == "ck"
    out, kernelName = torch.empty(len(x), len(w), dtype=torch.bfloat16), row["kernelName"]
    return gemm_a8w8_blockscale_ck(x, w, x_scale, w_scale, out, splitK=row["splitK"], kernelName=kernelName)


def gemm_a8w8_bpreshuffle(x, w, x_scale, w_scale):
    row = get_GEMM_config_with_quant_type(len(x), *w.shape, w.dtype)
    splitK = row["splitK"] if row and row["libtype"] == "ck" else 0
    return gemm_a8w8_bpreshuffle_ck(x, w, x_scale, w_scale, torch.empty(len(x), len(w), dtype=torch.bfloat16), splitK)
