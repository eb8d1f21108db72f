"""Groups routed tokens into blocks of one expert each, without the host learning any count."""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tuner.kernels.launch import Launch


class Blocks(NamedTuple):
    """A slot is `token * topk + choice`. Rows that only fill up a block hold -1."""

    slots: Tensor  # [most blocks possible, block_m]
    experts: Tensor  # one for each block
    used: Tensor  # how many blocks are


@triton.jit
def _id_of(expert: tl.tensor, mask_ptr: tl.tensor, MASK: tl.constexpr, MASK_BLOCK: tl.constexpr) -> tl.tensor:
    """Says how routes name the expert at this place in the weights. MASK is the length of the expert mask, or 0."""
    if MASK > 0:
        ids = tl.arange(0, MASK_BLOCK)
        is_here = (tl.load(mask_ptr + ids, mask=ids < MASK, other=0) != 0).to(tl.int32)
        return tl.sum((tl.cumsum(is_here) <= expert).to(tl.int32))
    else:
        return expert


@triton.jit(do_not_specialize=["total"])
def _count(
    ids_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    total: tl.tensor,
    MASK: tl.constexpr,
    MASK_BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    BACKEND: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    wanted = _id_of(expert, mask_ptr, MASK, MASK_BLOCK)
    hits = tl.zeros((CHUNK,), tl.int32)
    for start in range(0, total, CHUNK):
        slots = start + tl.arange(0, CHUNK)
        hits += (tl.load(ids_ptr + slots, mask=slots < total, other=-1) == wanted).to(tl.int32)
    tl.store(counts_ptr + expert, tl.sum(hits))


@triton.jit(do_not_specialize=["total", "block_m"])
def _place(
    ids_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    used_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    total: tl.tensor,
    block_m: tl.tensor,
    EXPERTS: tl.constexpr,
    MASK: tl.constexpr,
    MASK_BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    BACKEND: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    wanted = _id_of(expert, mask_ptr, MASK, MASK_BLOCK)
    others = tl.arange(0, EXPERTS)
    earlier = tl.load(counts_ptr + others, mask=others < expert, other=0)
    row = tl.sum((earlier + block_m - 1) // block_m) * block_m
    lanes = tl.arange(0, CHUNK)
    for start in range(0, total, CHUNK):
        inside, ptrs = start + lanes < total, ids_ptr + start + lanes
        if BACKEND == "hip":  # with neighbours in one thread, the stores' masks would pass through LDS as bytes
            ptrs = tl.max_contiguous(ptrs, 1)
        hits = tl.load(ptrs, mask=inside, other=-1) == wanted
        rows = row + tl.cumsum(hits.to(tl.int32)) - 1
        tl.store(slots_ptr + rows, start + lanes, mask=hits)
        tl.store(experts_ptr + rows // block_m, expert, mask=hits & (rows % block_m == 0))
        row += tl.sum(hits.to(tl.int32))
    used = (row + block_m - 1) // block_m
    tl.store(slots_ptr + row + lanes, -1, mask=row + lanes < used * block_m)
    tl.store(used_ptr, used, mask=expert == tl.num_programs(0) - 1)


def most_blocks(total: int, experts: int, block_m: int) -> int:
    return min(total, total // block_m + experts)


@lru_cache(maxsize=4096)
def _plan(total: int, experts: int, block_m: int, mask: int) -> tuple[Launch, Launch]:
    shared = {"MASK": mask, "MASK_BLOCK": triton.next_power_of_2(mask), "CHUNK": 1024}
    place = Launch(_place, (experts,), total, block_m, EXPERTS=triton.next_power_of_2(experts), **shared)
    return Launch(_count, (experts,), total, **shared), place


def sort_into_blocks(topk_ids: Tensor, experts: int, block_m: int, expert_mask: Tensor | None = None) -> Blocks:
    """Routes to experts that the mask leaves out are in no block."""
    most = most_blocks(topk_ids.numel(), experts, block_m)
    counts, *blocks = (
        torch.empty(size, dtype=torch.int32, device=topk_ids.device)
        for size in ((experts,), (most, block_m), (most,), (1,))
    )
    mask, length = (topk_ids, 0) if expert_mask is None else (expert_mask, len(expert_mask))
    count, place = _plan(topk_ids.numel(), experts, block_m, length)
    count(topk_ids, counts, mask)
    place(topk_ids, counts, *blocks, mask)
    return Blocks(*blocks)
