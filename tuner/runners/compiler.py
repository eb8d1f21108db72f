"""What runs in a compiling process: it fills Triton's or FlyDSL's cache on disk for a GPU that it never opens."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from tuner.core.candidate import Candidate
from tuner.core.machine import Device, Machine
from tuner.core.outcomes import Failed, Fault
from tuner.core.shape import Shape
from tuner.kernels.assembly import figures
from tuner.measure.interface import Uncompiled
from tuner.measure.private_aiter import keep_private
from tuner.ops.family import Family
from tuner.ops.registry import families_on, op_of
from tuner.ops.triton_limits import LDS_BYTES


def compile_only(device: Device) -> list[Any]:
    """Makes every later launch compile its kernel for `device`, present or not, and add it to the list."""
    is_amd = device.gfx.startswith("gfx")
    target = GPUTarget("hip" if is_amd else "cuda", device.gfx if is_amd else int(device.gfx[2:]), device.warp_size)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    compiled: list[Any] = []
    run = triton.JITFunction.run
    triton.JITFunction.run = lambda *args, **options: compiled.append(run(*args, **{**options, "warmup": True}))
    return compiled


def blank_args(shape: Shape) -> tuple[Tensor, ...]:
    """Returns a launcher's arguments. Nothing touches their memory, so it costs nothing."""
    return tuple(
        torch.empty(operand.size, dtype=getattr(torch, operand.dtype)) for operand in op_of(shape).operands(shape)
    )


def _misfit(kernels: Sequence[Any], device: Device, may_spill: bool) -> str | None:
    """Says why kernels that were compiled for an AMD GPU are not worth a trial."""
    if device.gfx not in LDS_BYTES:
        return None
    for kernel in kernels:
        found = figures(kernel)
        if found.lds > LDS_BYTES[device.gfx]:
            return f"{kernel.name} needs {found.lds} bytes of LDS, and {device.gfx} has {LDS_BYTES[device.gfx]}"
        if found.spilled and not may_spill:
            return f"{kernel.name} spills {found.spilled} bytes of registers in each thread"
    return None


def _build_launchers(kernels: Sequence[Any], device: Device) -> None:
    """Some releases of Triton build a C launcher for each signature, which would keep the GPU's worker waiting."""
    backend, launcher = ("amd", "HIPLauncher") if device.is_amd else ("nvidia", "CudaLauncher")
    for kernel in kernels:
        with suppress(Exception):
            getattr(import_module(f"triton.backends.{backend}.driver"), launcher)(kernel.src, kernel.metadata)


class Compiler:
    def __init__(self, family_types: Sequence[type[Family]]) -> None:
        os.nice(10)  # the GPU's worker and the sampler must not wait for a core
        self._family_types = family_types
        self._families: dict[str, Family] = {}
        with suppress(AttributeError):  # Triton 3.4, with which FlyDSL kernels are still compiled, keeps it elsewhere
            triton.runtime.cache.triton_key()  # a second of hashing, best spent while the GPU is being opened

    def compile(
        self, machine: Machine, shape: Shape, candidate: Candidate, launches: Sequence[Uncompiled] = ()
    ) -> float | Failed:
        """Returns seconds taken, or why the kernels do not fit. An error is left for the trial to meet and report."""
        if not self._families:
            if machine.aiter:
                keep_private(machine.aiter, machine.device)
            self._families, self._compiled = (families_on(machine, self._family_types), compile_only(machine.device))
        family, started = self._families[candidate.family], time.perf_counter()
        with suppress(Exception):
            family.compile_ahead(shape, candidate, blank_args(shape))
            for module, name, specialisation in launches:
                self._compiled.append(getattr(import_module(module), name).preload(specialisation))
        _build_launchers(self._compiled, machine.device)
        # The default is what the others are compared with, so it is timed even if it spills.
        misfit = _misfit(self._compiled, machine.device, family.may_spill or candidate == family.default(shape))
        self._compiled.clear()
        seconds = time.perf_counter() - started
        return Failed(Fault.OUT_OF_RESOURCES, misfit, compile_s=round(seconds, 3)) if misfit else seconds
