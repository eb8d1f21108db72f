"""Catches kernels that read memory which nobody wrote, or write memory that is not theirs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tuner.support.patching import replaced

NAN_BYTE = 0xFF  # NaN in every float type, E8M0 too
DIRTY_BYTE = 0x47  # about 50,000 in bf16 and float32, for kernels that a NaN would not trouble
_GUARD_BYTE = 0xA5
_GUARD = 2**16


class MemoryViolation(Exception):
    """The kernel wrote where it must not, so nothing in this process can be trusted any more."""


def run_guarded(op: Callable[..., Any], args: Sequence[Tensor], fill: int) -> Any:
    """Call `op` with its outputs and workspaces filled with `fill` and fenced on both sides.

    aiter's ops allocate for themselves, inside custom ops that a torch function mode does not see into. So
    the allocating functions are replaced for the length of the call.
    """
    empty, empty_like, device = torch.empty, torch.empty_like, args[0].device
    arenas = []

    def fenced(model: Tensor) -> Tensor:
        if model.device != device or not model.numel() or not model.is_contiguous():
            return model
        arena = empty(model.nbytes + 2 * _GUARD, dtype=torch.uint8, device=device).fill_(_GUARD_BYTE)
        arenas.append(arena)
        return arena[_GUARD:-_GUARD].fill_(fill).view(model.dtype).view(model.shape)

    before = _checksums(args)
    with (
        replaced(torch, "empty", lambda *a, **k: fenced(empty(*a, **k))),
        replaced(torch, "empty_like", lambda *a, **k: fenced(empty_like(*a, **k))),
    ):
        out = op(*args)
    fences = [fence for arena in arenas for fence in (arena[:_GUARD], arena[-_GUARD:])]
    if fences and (torch.cat(fences) != _GUARD_BYTE).any():
        raise MemoryViolation("wrote outside its buffers")
    if not torch.equal(_checksums(args), before):
        raise MemoryViolation("wrote to its inputs")
    return out


def _checksums(tensors: Sequence[Tensor]) -> Tensor:
    words = {8: torch.int64, 4: torch.int32}
    return torch.stack([t.flatten().view(words.get(math.gcd(t.nbytes, 8), torch.uint8)).sum() for t in tensors])
