"""The device code of our two-stage MoE. `moe.py` launches it."""

import triton
import triton.language as tl

from tuner.kernels import decoded, scaled
from tuner.kernels.grid import remap_xcds
from tuner.kernels.tiles import store_activations, to_bf16, widen


@triton.jit
def _activate(
    gate: tl.tensor, up: tl.tensor, keep: tl.tensor, SWIGLU: tl.constexpr, LIMIT: tl.constexpr, BACKEND: tl.constexpr
) -> tl.tensor:
    """Returns siLU(gate) * up, or gpt-oss's Swiglu, rounded to bf16 as aiter's first stage leaves it.

    A LIMIT of 0 is none.
    """
    if LIMIT > 0:  # tl.minimum would turn a NaN into the limit
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    if SWIGLU:
        product = gate / (1 + tl.exp(tl.minimum(-1.702 * gate, 80.0))) * (up + 1)
    else:
        product = gate / (1 + tl.exp(tl.minimum(-gate, 80.0))) * up
    return to_bf16(tl.where(keep[None, :], product, 0.0), BACKEND)


@triton.jit
def _program(used_ptr: tl.tensor, per_block: tl.tensor, NUM_XCDS: tl.constexpr) -> tl.tensor:
    """Returns this program's number.

    Only those of used blocks are remapped, or whole XCDs would get none but idle ones.
    """
    program = tl.program_id(0)
    if NUM_XCDS > 1:
        busy = tl.load(used_ptr) * per_block
        program = tl.where(program < busy, remap_xcds(program, busy, NUM_XCDS), program)
    return program


@triton.jit
def _expert_weights(
    w_ptr: tl.tensor, w_scales_ptr: tl.tensor, expert: tl.tensor, N: tl.tensor, K: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Says where one expert's matrix [N, K] and its scales begin."""
    strips = expert.to(tl.int64) * (N // 32)
    return w_ptr + strips * (16 * K), w_scales_ptr + strips * (tl.cdiv(K, 256) * 256)


@triton.jit(do_not_specialize=["total", "topk", "steps"])
def gate_up(
    a_ptr: tl.tensor,
    a_scales_ptr: tl.tensor,
    w_ptr: tl.tensor,
    w_scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_scales_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    used_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    total: tl.tensor,
    topk: tl.tensor,
    model_dim: tl.tensor,
    inter_dim: tl.tensor,
    inter_used: tl.tensor,
    steps: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    SCALED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BIAS: tl.constexpr,
    SWIGLU: tl.constexpr,
    LIMIT: tl.constexpr,
    ROUND: tl.constexpr,
    CACHE: tl.constexpr,
    NUM_XCDS: tl.constexpr,
    BACKEND: tl.constexpr,
) -> None:
    """Writes the requantised activation or, into a float32 `out_ptr`, one split's sums of gate and up.

    INTERLEAVED weights alternate 16 rows of gate with 16 of up. The bias has all of gate first in either layout.
    """
    HALF: tl.constexpr = BLOCK_N // 2
    tiles = tl.cdiv(inter_dim, HALF)
    program = _program(used_ptr, tiles, NUM_XCDS)
    block, first = program // tiles, program % tiles * HALF
    used, expert = tl.load(used_ptr), tl.load(experts_ptr + block)
    slots = tl.load(slots_ptr + block * BLOCK_M + tl.arange(0, BLOCK_M))
    if block >= used:
        return
    if SCALED:
        lanes = tl.arange(0, BLOCK_N // 32)
        if INTERLEAVED:
            w_strips = first // 16 + lanes
        else:  # the strips of gate, and then those of up
            w_strips = first // 32 + lanes % (HALF // 32) + lanes // (HALF // 32) * (inter_dim // 32)
        w_ptr, w_scales_ptr = _expert_weights(w_ptr, w_scales_ptr, expert, 2 * inter_dim, model_dim)
        acc = scaled.multiply(
            a_ptr, a_scales_ptr, tl.maximum(slots, 0) // topk, None, w_ptr, w_scales_ptr, w_strips, 2 * inter_dim,
            tl.program_id(1), steps, model_dim, BLOCK_K, EVEN_K, False, CACHE, BACKEND,
        )  # fmt: skip
        if INTERLEAVED:
            gate, up = acc.reshape(BLOCK_M, HALF // 16, 2, 16).permute(0, 1, 3, 2).reshape(BLOCK_M, HALF, 2).split()
        else:
            gate, up = acc.reshape(BLOCK_M, 2, HALF).permute(0, 2, 1).split()
    else:
        # Eight gate rows, then their eight up rows: matrix units give both to the same thread.
        lanes = tl.arange(0, BLOCK_N)
        w_rows = tl.minimum(first + lanes // 16 * 8 + lanes % 8, inter_dim - 1)
        if INTERLEAVED:
            w_rows += (w_rows & -16) + lanes % 16 // 8 * 16 + 2 * expert * inter_dim
        else:
            w_rows += (2 * expert + lanes % 16 // 8) * inter_dim
        acc = decoded.multiply(
            a_ptr, tl.where(slots < 0, -1, slots // topk), w_ptr, w_scales_ptr, w_rows,
            tl.program_id(1), steps, model_dim, BLOCK_K, EVEN_K, False, CACHE, BACKEND,
        )  # fmt: skip
        gate, up = acc.reshape(BLOCK_N // 16, 2, 8, BLOCK_M).permute(3, 0, 2, 1).reshape(BLOCK_M, HALF, 2).split()

    columns = first + tl.arange(0, HALF)
    if BIAS:  # only the first split adds it
        biases = bias_ptr + 2 * expert * inter_dim + columns
        adds = columns < tl.where(tl.program_id(1) == 0, inter_dim, 0)
        gate += tl.load(biases, mask=adds, other=0)[None, :]
        up += tl.load(biases + inter_dim, mask=adds, other=0)[None, :]
    if out_ptr.dtype.element_ty == tl.float32:
        ptrs = out_ptr + (tl.program_id(1) * total + slots).to(tl.int64)[:, None] * (2 * inter_dim) + columns
        mask = (slots >= 0)[:, None] & (columns < inter_dim)[None, :]
        tl.store(ptrs, gate, mask=mask)
        tl.store(ptrs + inter_dim, up, mask=mask)
    else:
        x = _activate(gate, up, columns < inter_used, SWIGLU, LIMIT, BACKEND)
        store_activations(x, out_ptr, out_scales_ptr, slots, slots >= 0, first, inter_dim, SCALED, True, ROUND, BACKEND)


@triton.jit(do_not_specialize=["total", "splits"])
def finish_gate_up(
    partials_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_scales_ptr: tl.tensor,
    total: tl.tensor,
    inter_dim: tl.tensor,
    inter_used: tl.tensor,
    splits: tl.tensor,
    ROWS: tl.constexpr,
    SCALED: tl.constexpr,
    SWIGLU: tl.constexpr,
    LIMIT: tl.constexpr,
    ROUND: tl.constexpr,
    BACKEND: tl.constexpr,
) -> None:
    slots = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first = tl.program_id(1) * 128
    columns = first + tl.arange(0, 128)
    mask = (slots < total)[:, None] & (columns < inter_dim)[None, :]
    gate, up = tl.zeros((ROWS, 128), tl.float32), tl.zeros((ROWS, 128), tl.float32)
    for split in range(splits):
        ptrs = partials_ptr + (slots + split * total).to(tl.int64)[:, None] * (2 * inter_dim) + columns
        gate += tl.load(ptrs, mask=mask, other=0)
        up += tl.load(ptrs + inter_dim, mask=mask, other=0)
    x = _activate(gate, up, columns < inter_used, SWIGLU, LIMIT, BACKEND)
    store_activations(x, out_ptr, out_scales_ptr, slots, slots < total, first, inter_dim, SCALED, True, ROUND, BACKEND)


@triton.jit
def _store_outputs(
    ptr: tl.tensor,
    acc: tl.tensor,
    slots: tl.tensor,
    columns: tl.tensor,
    model_dim: tl.tensor,
    biases: tl.tensor,
    BIAS: tl.constexpr,
    BACKEND: tl.constexpr,
) -> None:
    if BIAS:
        acc += tl.load(biases + columns, mask=columns < model_dim, other=0)
    ptrs = ptr + slots.to(tl.int64) * model_dim + columns
    tl.store(ptrs, to_bf16(acc, BACKEND), mask=(slots >= 0) & (columns < model_dim))


@triton.jit(do_not_specialize=["steps", "tiles"])
def down(
    a_ptr: tl.tensor,
    a_scales_ptr: tl.tensor,
    w_ptr: tl.tensor,
    w_scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    used_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    model_dim: tl.tensor,
    inter_dim: tl.tensor,
    steps: tl.tensor,
    tiles: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ONE_STEP: tl.constexpr,
    EVEN_K: tl.constexpr,
    SCALED: tl.constexpr,
    BIAS: tl.constexpr,
    CACHE: tl.constexpr,
    NUM_XCDS: tl.constexpr,
    BACKEND: tl.constexpr,
) -> None:
    """A program does `tiles` tiles of one block. Where K is one step, that is the loop which gets pipelined."""
    programs = tl.cdiv(model_dim, tiles * BLOCK_N)
    program = _program(used_ptr, programs, NUM_XCDS)
    block, first = program // programs, program % programs * tiles * BLOCK_N
    used, expert = tl.load(used_ptr), tl.load(experts_ptr + block)
    slots = tl.load(slots_ptr + block * BLOCK_M + tl.arange(0, BLOCK_M))
    if block >= used:
        return
    lanes, biases = tl.arange(0, BLOCK_N), bias_ptr + expert * model_dim
    if SCALED:
        w_ptr, w_scales_ptr = _expert_weights(w_ptr, w_scales_ptr, expert, model_dim, inter_dim)
        a_rows = tl.maximum(slots, 0)
        if ONE_STEP:
            a, a_scales = scaled.load_activations(a_ptr, a_scales_ptr, a_rows, None, 0, inter_dim, BLOCK_K, EVEN_K)
        for tile in range(tiles):
            w_strips = (first + tile * BLOCK_N) // 32 + tl.arange(0, BLOCK_N // 32)
            if ONE_STEP:
                w, w_scales = scaled.load_weights(
                    w_ptr, w_scales_ptr, w_strips, model_dim, 0, inter_dim, BLOCK_K, EVEN_K, CACHE
                )
                acc = tl.dot_scaled(a, a_scales, "e2m1", w, w_scales, "e2m1")
            else:
                acc = scaled.multiply(
                    a_ptr, a_scales_ptr, a_rows, None, w_ptr, w_scales_ptr, w_strips, model_dim,
                    0, steps, inter_dim, BLOCK_K, EVEN_K, False, CACHE, BACKEND,
                )  # fmt: skip
            columns = first + tile * BLOCK_N + lanes
            _store_outputs(out_ptr, acc, slots[:, None], columns[None, :], model_dim, biases, BIAS, BACKEND)
    else:
        if ONE_STEP:
            a = decoded.load_activations(a_ptr, slots, 0, inter_dim, BLOCK_K, EVEN_K)
            shifts = decoded.scale_shifts(w_scales_ptr, lanes, inter_dim, BLOCK_K)
        for tile in range(tiles):
            columns = first + tile * BLOCK_N + lanes
            w_rows = expert * model_dim + tl.minimum(columns, model_dim - 1)
            if ONE_STEP:
                w, w_scales = decoded.load_weights(
                    w_ptr, w_scales_ptr, w_rows, shifts, 0, inter_dim, BLOCK_K, EVEN_K, CACHE
                )
                acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
                acc = decoded.unshift(decoded.accumulate(acc, w, w_scales, a, BACKEND))
            else:
                acc = decoded.multiply(
                    a_ptr, slots, w_ptr, w_scales_ptr, w_rows,
                    0, steps, inter_dim, BLOCK_K, EVEN_K, False, CACHE, BACKEND,
                )  # fmt: skip
            _store_outputs(out_ptr, acc, slots[None, :], columns[:, None], model_dim, biases, BIAS, BACKEND)


@triton.jit(do_not_specialize=["tokens", "experts"])
def weighted_sum(
    outputs_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    out_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    model_dim: tl.tensor,
    model_used: tl.tensor,
    TOPK: tl.constexpr,
    MASKED: tl.constexpr,
    ROWS: tl.constexpr,
    BACKEND: tl.constexpr,
) -> None:
    """Where the call is MASKED, `experts` is the length of the mask."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * 1024 + tl.arange(0, 1024))[None, :]
    acc = tl.zeros((ROWS, 1024), tl.float32)
    for choice in tl.static_range(TOPK):
        slots = rows * TOPK + choice
        ids = tl.load(ids_ptr + slots, mask=rows < tokens, other=-1)
        routed = (ids >= 0) & (ids < experts)  # servers mark unused slots with an id out of range
        if MASKED:
            routed = tl.load(mask_ptr + ids, mask=routed, other=0) != 0
        output = tl.load(outputs_ptr + slots * model_dim + columns, mask=routed & (columns < model_used), other=0)
        acc += widen(output, BACKEND) * widen(tl.load(weights_ptr + slots, mask=routed, other=0), BACKEND)
    mask = (rows < tokens) & (columns < model_dim)
    tl.store(out_ptr + rows * model_dim + columns, to_bf16(acc, BACKEND), mask=mask)
