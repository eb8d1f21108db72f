from types import SimpleNamespace

import torch

from aiter.jit.core import AITER_CONFIGS, find_row


def get_GEMM_A16W16_config(M, N, K, bias, dtype, otype):
    return find_row(AITER_CONFIGS.AITER_CONFIG_GEMM_BF16_FILE, M, N, K)


def mm(x, weight, bias=None, otype=None):
    get_GEMM_A16W16_config(x.numel() // x.shape[-1], *weight.shape, bias is not None, x.dtype, otype or x.dtype)
    return torch.nn.functional.linear(x, weight, bias)


tgemm = SimpleNamespace(mm=mm)
