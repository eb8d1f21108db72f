import torch


def gemm_a16w16(x, weight, bias=None, dtype=None):
    return torch.nn.functional.linear(x, weight, bias)
