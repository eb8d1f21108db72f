"""Imports aiter's Triton GEMMs, on NVIDIA too."""

import os
from importlib import import_module
from typing import Any

from tuner.aiter.capabilities import TRITON_GEMMS
from tuner.machine import Device
from tuner.ops.gemm.aiter_triton.catalogue import BORROWED_GFX, TritonOp


def import_function(op: TritonOp, device: Device) -> Any:
    if not device.is_amd:
        os.environ.setdefault("AITER_TRITON_ONLY", "1")
        vars(import_module("aiter.ops.triton.utils._triton.arch_info"))["_CACHED_ARCH"] = BORROWED_GFX
    return getattr(import_module(f"{TRITON_GEMMS.replace('/', '.')}.{op.module}"), op.function)
