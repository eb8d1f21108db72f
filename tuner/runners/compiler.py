"""What runs in a compiling process: it fills Triton's cache on disk for a GPU that it never opens."""

import time
from collections.abc import Sequence
from contextlib import suppress
from types import SimpleNamespace

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from tuner.candidate import Candidate
from tuner.families.base import Family
from tuner.kernels.mxfp4 import shuffled_scale_shape
from tuner.machine import Device, Machine
from tuner.shapes import GemmShape, Shape


def aim_at(device: Device) -> None:
    """Make Triton compile for `device`, present or not."""
    is_amd = device.gfx.startswith("gfx")
    target = GPUTarget(
        "hip" if is_amd else "cuda", device.gfx if is_amd else int(device.gfx[2:]), device.warp_size
    )
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
        )
    )


def meta_args(shape: Shape) -> tuple[Tensor, ...]:
    """A launcher's arguments, without data."""

    def meta(size: tuple[int, ...], dtype: torch.dtype = torch.uint8) -> Tensor:
        return torch.empty(size, dtype=dtype, device="meta")

    if isinstance(shape, GemmShape):
        m, n, k = shape.m, shape.n, shape.k
        return meta((m, k), torch.bfloat16), meta((n, k // 2)), meta(shuffled_scale_shape(n, k))
    experts, model_dim, inter_dim = shape.expert, shape.model_dim, shape.inter_dim
    return (
        meta((shape.token, model_dim), torch.bfloat16),
        meta((experts, 2 * inter_dim, model_dim // 2)),
        meta((experts, model_dim, inter_dim // 2)),
        meta(shuffled_scale_shape(experts * 2 * inter_dim, model_dim)),
        meta(shuffled_scale_shape(experts * model_dim, inter_dim)),
        meta((shape.token, shape.topk), torch.float32),
        meta((shape.token, shape.topk), torch.int32),
    )


class Compiler:
    def __init__(self, family_types: Sequence[type[Family]], machine: Machine) -> None:
        aim_at(machine.device)
        self._families = {family.name: family(machine) for family in family_types}

    def compile(self, shape: Shape, candidate: Candidate) -> float:
        """Seconds taken. An error is left for the trial to meet and report."""
        started = time.perf_counter()
        with suppress(Exception):
            self._families[candidate.family].bind(shape, candidate)(*meta_args(shape))
        return time.perf_counter() - started
