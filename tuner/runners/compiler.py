"""What runs in a compiling process: it fills Triton's cache on disk for a GPU that it never opens."""

import time
from collections.abc import Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from tuner.candidate import Candidate
from tuner.families import families_on
from tuner.families.base import Family
from tuner.machine import Device, Machine
from tuner.quant.mxfp4 import shuffled_scale_shape
from tuner.shapes import GemmShape, Shape


def compile_only(device: Device) -> list[Any]:
    """From now on, a launch compiles its kernel for `device`, present or not, and adds it to this list."""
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
    """A launcher's arguments. Nothing touches their memory, so it costs nothing."""

    def blank(size: tuple[int, ...], dtype: torch.dtype = torch.uint8) -> Tensor:
        return torch.empty(size, dtype=dtype)

    if isinstance(shape, GemmShape):
        m, n, k = shape.m, shape.n, shape.k
        return blank((m, k), torch.bfloat16), blank((n, k // 2)), blank(shuffled_scale_shape(n, k))
    experts, model_dim, inter_dim = shape.expert, shape.model_dim, shape.inter_dim
    return (
        blank((shape.token, model_dim), torch.bfloat16),
        blank((experts, 2 * inter_dim, model_dim // 2)),
        blank((experts, model_dim, inter_dim // 2)),
        blank(shuffled_scale_shape(experts * 2 * inter_dim, model_dim)),
        blank(shuffled_scale_shape(experts * model_dim, inter_dim)),
        blank((shape.token, shape.topk), torch.float32),
        blank((shape.token, shape.topk), torch.int32),
    )


class Compiler:
    def __init__(self, family_types: Sequence[type[Family]]) -> None:
        self._family_types = family_types
        self._families: dict[str, Family] = {}
        triton.runtime.cache.triton_key()  # a second of hashing, best spent while the GPU is being opened

    def compile(self, machine: Machine, shape: Shape, candidate: Candidate) -> float:
        """Seconds taken. An error is left for the trial to meet and report."""
        if not self._families:
            self._families, self._compiled = (families_on(machine, self._family_types), compile_only(machine.device))
        started = time.perf_counter()
        with suppress(Exception):
            self._families[candidate.family].bind(shape, candidate)(*blank_args(shape))
        self._compiled.clear()
        return time.perf_counter() - started
