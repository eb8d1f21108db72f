"""Describes the device that this process uses."""

import traceback
from importlib import import_module

import psutil
import torch

from tuner.aiter import imported
from tuner.aiter.tree import AiterTree
from tuner.core.machine import Device, Machine, cpu_device
from tuner.core.versions import installed_versions

# torch reports only the L2 of these GPUs, and the Infinity Cache sits behind it.
_LAST_LEVEL_CACHE = {"gfx942": 256 * 2**20, "gfx950": 256 * 2**20}


def detect_device() -> Device:
    if not torch.cuda.is_available():
        return cpu_device(psutil.virtual_memory().total)
    gpu = torch.cuda.get_device_properties()
    gfx = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm{gpu.major}{gpu.minor}"
    cache = _LAST_LEVEL_CACHE.get(gfx, gpu.L2_cache_size)
    return Device(gfx, gpu.multi_processor_count, gpu.name, "cuda", gpu.total_memory, cache, gpu.warp_size)


def describe_machine() -> Machine:
    import_module("tuner.kernels")  # has to come before anything else imports Triton
    device, tree = detect_device(), AiterTree.installed()
    fault, has_flydsl = "", False
    if tree and device.is_amd:
        try:
            import_module("aiter")
            has_flydsl = imported.has_flydsl()
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            fault = f"aiter is installed in {tree.root}, and does not import: {type(error).__name__}: {error}"
            fault += "; python -c 'import aiter' shows where"
    return Machine(device, installed_versions(tree), tree, fault, has_flydsl)
