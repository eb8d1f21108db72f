import torch
from aiter.jit.core import AITER_CONFIGS, find_row


def get_GEMM_config_with_quant_type(M, N, K, q_dtype_w, tuned_file):
    return find_row(tuned_file, M, N, K)


def _gemm(table, x, weight):
    get_GEMM_config_with_quant_type(len(x), *weight.shape, weight.dtype, table)
    return x.new_empty(len(x), len(weight), dtype=torch.bfloat16)


def gemm_a8w8_bpreshuffle(x, weight, *rest, **options):
    return _gemm(AITER_CONFIGS.AITER_CONFIG_GEMM_A8W8_BPRESHUFFLE_FILE, x, weight)


def gemm_a8w8_CK(x, weight, *rest, **options):
    return _gemm(AITER_CONFIGS.AITER_CONFIG_GEMM_A8W8_FILE, x, weight)
