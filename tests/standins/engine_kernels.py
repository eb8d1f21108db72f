"""The helpers of engine_natives.py for a GPU. They never wait for it, so that a graph can capture them."""

import torch
import triton
import triton.language as tl

_BLOCK = 1024


@triton.jit
def _count(ids, counts, routes, BLOCK: tl.constexpr):
    found = tl.zeros([BLOCK], tl.int32)
    for start in range(0, routes, BLOCK):
        at = start + tl.arange(0, BLOCK)
        found += (tl.load(ids + at, at < routes, -1) == tl.program_id(0)).to(tl.int32)
    tl.store(counts + tl.program_id(0), tl.sum(found))


@triton.jit
def _place(ids, counts, sorted_ids, block_experts, padded, routes, block, BLOCK: tl.constexpr):
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    sizes = (tl.load(counts + lanes, lanes <= expert, 0) + block - 1) // block * block
    first, end = tl.sum(tl.where(lanes < expert, sizes, 0)), tl.sum(sizes)
    filled = first
    for start in range(0, routes, BLOCK):
        at = start + lanes
        is_own = tl.load(ids + at, at < routes, -1) == expert
        tl.store(sorted_ids + filled + tl.cumsum(is_own.to(tl.int32)) - 1, at, is_own)
        filled += tl.sum(is_own.to(tl.int32))
    tl.store(sorted_ids + filled + lanes, lanes * 0 + routes, filled + lanes < end)
    for start in range(first // block, end // block, BLOCK):
        tl.store(block_experts + start + lanes, lanes * 0 + expert, start + lanes < end // block)
    if expert == tl.num_programs(0) - 1:
        tl.store(padded, end)


@triton.jit
def _silu_and_mul(out, x, size, width, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gates = x + at // width * width + at
    gate, up = tl.load(gates, at < size).to(tl.float32), tl.load(gates + width, at < size).to(tl.float32)
    tl.store(out + at, gate * tl.sigmoid(gate) * up, at < size)


@triton.jit
def _sum(parts, out, width, TOP: tl.constexpr, BLOCK: tl.constexpr):
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(TOP):
        total += tl.load(parts + (token * TOP + choice) * width + at, at < width).to(tl.float32)
    tl.store(out + token * width + at, total, at < width)


@triton.jit
def _quantise(x, out, scales, groups, group, STATIC: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    at, inside = rows[:, None] * group + columns[None, :], (rows[:, None] < groups) & (columns[None, :] < group)
    values = tl.load(x + at, inside, 0).to(tl.float32)
    if STATIC:
        scale = tl.load(scales + rows * 0)
    else:
        scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / 448
        tl.store(scales + rows, scale, rows < groups)
    tl.store(out + at, tl.clamp(values / scale[:, None], -448, 448).to(out.dtype.element_ty), inside)


def align(ids, experts, block, sorted_ids, block_experts, padded):
    assert experts <= _BLOCK
    counts = torch.empty(experts, dtype=torch.int32, device=ids.device)
    _count[(experts,)](ids, counts, ids.numel(), _BLOCK)
    _place[(experts,)](ids, counts, sorted_ids, block_experts, padded, ids.numel(), block, _BLOCK)


def silu_and_mul(out, x):
    _silu_and_mul[(triton.cdiv(out.numel(), _BLOCK),)](out, x, out.numel(), out.shape[-1], _BLOCK)


def moe_sum(parts, out):
    _sum[(len(out), triton.cdiv(out.shape[1], _BLOCK))](parts, out, out.shape[1], parts.shape[1], _BLOCK)


def quantise(x, out, scales, group, is_static=False):
    width, groups = triton.next_power_of_2(group), x.numel() // group
    rows = max(2 * _BLOCK // width, 1)
    _quantise[(triton.cdiv(groups, rows),)](x, out, scales, groups, group, is_static, rows, width)
