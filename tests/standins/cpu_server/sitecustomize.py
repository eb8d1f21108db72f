"""Lets a real SGLang serve on a CPU without its compiled packages, with its linear layers going through aiter."""

import sys
from unittest.mock import MagicMock

import torch

from standins import after_import

_register = torch.library.Library._register_fake


def _unless_absent(library, *args, **options):
    """PyPI's torchvision does not load its ops beside a torch for the CPU."""
    return None if library.ns == "torchvision" else _register(library, *args, **options)


def _through_aiter(unquant):
    from aiter.tuned_gemm import tgemm

    unquant.UnquantizedLinearMethod.apply = lambda method, layer, x, bias=None: tgemm.mm(x, layer.weight, bias)


sys.modules["vllm._custom_ops"] = MagicMock()
torch.library.Library._register_fake = _unless_absent
after_import("sglang.srt.layers.quantization.unquant", _through_aiter)
