"""Describes the device that this process uses."""

from importlib import import_module

import psutil
import torch

from tuner import __version__
from tuner.aiter.inspection import inspect_aiter
from tuner.aiter.tree import AiterTree
from tuner.machine import Device, Machine

# torch reports only the L2 of these GPUs, and the Infinity Cache sits behind it.
_LAST_LEVEL_CACHE = {"gfx942": 256 * 2**20, "gfx950": 256 * 2**20}


def detect_device(index: int | None = None) -> Device:
    if not torch.cuda.is_available():
        return Device("cpu", 1, "Triton's CPU interpreter", "cpu", psutil.virtual_memory().total)
    gpu = torch.cuda.get_device_properties(index)
    gfx = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm{gpu.major}{gpu.minor}"
    cache = _LAST_LEVEL_CACHE.get(gfx, gpu.L2_cache_size)
    return Device(gfx, gpu.multi_processor_count, gpu.name, "cuda", gpu.total_memory, cache, gpu.warp_size)


def describe_machine() -> Machine:
    import_module("tuner.kernels")  # has to come before anything else imports Triton
    device = detect_device()
    versions = {
        "aiter-tuner": __version__,
        "torch": str(torch.__version__),
        "triton": import_module("triton").__version__,
        "rocm": torch.version.hip,
        "cuda": torch.version.cuda,
    }
    tree, fault = AiterTree.installed(), ""
    if tree and device.gfx == "gfx950":
        found, fault = inspect_aiter(tree)
        versions |= found
    return Machine(device, {name: version for name, version in versions.items() if version}, tree, fault)
