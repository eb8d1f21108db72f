"""Calls into aiter's bf16 and 8-bit GEMMs.

A candidate goes through the public op, with aiter's lookup answering as the candidate's row would. So it is measured
as it will be served, on any release. Only CK kernels need another way in, since a serving build lacks most of them.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from typing import Any

import aiter
import torch
from aiter.ops.shuffle import shuffle_weight
from torch import Tensor

from tuner.aiter.tree import AiterTree
from tuner.kernels.tensor_cache import TensorCache
from tuner.ops.family import Launcher
from tuner.ops.gemm.a8w8 import case as eight_bit_calls
from tuner.ops.gemm.a8w8.tables import EightBitShape, RowScaledShape
from tuner.ops.gemm.bf16 import case as bf16_calls
from tuner.ops.gemm.bf16.table import Bf16Shape
from tuner.ops.gemm.matrices import unshuffled
from tuner.ops.gemm.product import with_atomic_adds
from tuner.ops.gemm.shape import BF16_LOADER, EIGHT_BIT_LOADER, GemmShape
from tuner.support.patching import replaced

_in_groups_of_32 = TensorCache(lambda w: shuffle_weight(unshuffled(w), layout=(32, 16)), copies=True)


def public(shape: GemmShape, slices: int) -> Launcher:
    """Launches whatever aiter's active table chooses, judged as a sum of this many rounded parts."""
    if isinstance(shape, Bf16Shape):
        tgemm = import_module(BF16_LOADER).tgemm
        # Some kernels round the product before they add the bias.
        return _summing(bf16_calls.launcher(shape, lambda call: tgemm.mm(*call)), slices + int(shape.bias))
    assert isinstance(shape, EightBitShape)
    if shape.IS_SHUFFLED and shape.is_int8:
        return _summing(_shuffled_int8(shape), slices)
    return _summing(_eight_bit(shape, getattr(aiter, f"gemm_{shape.OP}")), slices)


def as_if_tuned(shape: GemmShape, row: Mapping[str, object] | None, slices: int) -> Launcher:
    """Returns the public op, as it runs when its lookup finds this row, or finds none."""
    launcher = public(shape, slices)
    if isinstance(shape, Bf16Shape):
        loader, lookup = import_module(BF16_LOADER), "get_GEMM_A16W16_config"
    else:
        loader = import_module(EIGHT_BIT_LOADER)
        lookup = "get_GEMM_config_with_quant_type" if isinstance(shape, RowScaledShape) else "get_CKGEMM_config"

    def run(*operands: Tensor) -> Any:
        with replaced(loader, lookup, lambda *_, **__: row):
            return launcher(*operands)

    return Launcher(run, launcher.arithmetics)


def through_tuning_module(shape: EightBitShape, entry: str, kernel_id: int, split: int, slices: int) -> Launcher:
    launch = getattr(aiter, entry)

    def run(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
        out = torch.empty((len(x), len(w)), dtype=torch.bfloat16, device=x.device)
        launch(x, w, x_scale, w_scale, out, kernel_id, split)
        return out

    return _summing(_eight_bit(shape, run), slices)


def _eight_bit(shape: EightBitShape, run: Callable[[Tensor, Tensor, Tensor, Tensor], Any]) -> Launcher:
    return eight_bit_calls.launcher(
        shape.q_dtype_w if isinstance(shape, RowScaledShape) else str(aiter.dtypes.fp8), run
    )


def _shuffled_int8(shape: EightBitShape) -> Launcher:
    """These kernels insist on a bias, and in older releases on another shuffle."""

    def run(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor) -> Any:
        return aiter.gemm_a8w8_ASM(x, w, x_scale, w_scale, _zero_bias(len(w), x.device))

    launcher, tree = _eight_bit(shape, run), AiterTree.installed()
    if tree and tree.capabilities.shuffles_int8_by_32:
        return replace(launcher, run=partial(_reshuffled, launcher))
    return launcher


def _reshuffled(launcher: Launcher, x: Tensor, w: Tensor, *scales: Tensor) -> Any:
    return launcher(x, _in_groups_of_32(w), *scales)


@cache
def _zero_bias(n: int, device: torch.device) -> Tensor:
    return torch.zeros((1, n), dtype=torch.float32, device=device)


def _summing(launcher: Launcher, slices: int) -> Launcher:
    return replace(launcher, arithmetics=tuple(with_atomic_adds(plain, slices) for plain in launcher.arithmetics))
