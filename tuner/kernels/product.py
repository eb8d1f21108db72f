"""The product of shuffled weights and activations, which our GEMM and both MoE stages share.

The weights stay on the left, [BLOCK_N, K] by [K, BLOCK_M], because few tokens are the common case and matrix
units want their large side there. The product has two forms:

- SCALED gives both operands to `tl.dot_scaled` as FP4, which is one instruction on gfx950.
- Otherwise the weights are decoded in registers and the activations are held as bf16, which is exact for
  MXFP4 values. That is much faster on GPUs without FP4 units. Decoding takes whole 32-bit words, which
  reorders each block of 32, so the activations are kept in that order too.
"""

import triton
import triton.language as tl

from tuner.kernels.tiles import pack_tile, round_tile, scale_offsets, widen

# Decoded weights are 2**_SHIFT times too small, so that one multiplication in bf16 can scale them. That is
# exact for scales from 2**-77 to 2**49. Smaller ones round towards zero, and larger ones give infinities.
_SHIFT = tl.constexpr(48)


def split_k(k: int, block_k: int, wanted: int) -> tuple[int, int]:
    """At most `wanted` splits of whole blocks, none of them empty, and the blocks in each."""
    steps = -(-k // (block_k * wanted))
    return -(-k // (block_k * steps)), steps


@triton.jit
def _decode_pair(words: tl.tensor, factor: tl.tensor, NIBBLE: tl.constexpr, BACKEND: tl.constexpr) -> tl.tensor:
    """Nibbles NIBBLE and NIBBLE + 4 of each word, times a bf16 that `factor` holds twice, along a new dimension."""
    # Placed so, an E2M1 code is a bf16 that is 2**126 times too small. The multiplication copies each
    # nibble to both the magnitude's place and the sign's.
    pair = (words >> (NIBBLE // 2 * 8)) & (0x000F000F << (NIBBLE % 2 * 4))
    pair = (pair * (0x1040 >> (NIBBLE % 2 * 4))) & 0x81C081C0
    if BACKEND == "hopper":
        low, high = tl.inline_asm_elementwise(
            "{ .reg .b32 x; mul.bf16x2 x, $2, $3; mov.b32 {$0, $1}, x; }",
            "=h,=h,r,r",
            [pair, factor],
            dtype=(tl.int16, tl.int16),
            is_pure=True,
            pack=1,
        )
        return tl.join(low, high).to(tl.bfloat16, bitcast=True)
    else:
        both = tl.join(pair << 16, pair & 0xFFFF0000).to(tl.float32, bitcast=True)
        return both * (factor << 16).to(tl.float32, bitcast=True)[:, :, :, None]


@triton.jit
def _decode(words: tl.tensor, scales: tl.tensor, BACKEND: tl.constexpr) -> tl.tensor:
    """Words [N, K/32, 4] and scales [N, K/32] to floats [N, K]."""
    factor = (tl.minimum(scales, 129 + _SHIFT) * 0x00800080 + (126 - _SHIFT) * 0x00800080)[:, :, None]
    even = tl.join(_decode_pair(words, factor, 0, BACKEND), _decode_pair(words, factor, 2, BACKEND))
    odd = tl.join(_decode_pair(words, factor, 1, BACKEND), _decode_pair(words, factor, 3, BACKEND))
    return tl.join(even, odd).permute(0, 1, 4, 5, 2, 3).reshape(words.shape[0], words.shape[1] * 32)


@triton.jit
def scale_shifts(ptr: tl.tensor, rows: tl.tensor, K: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """Where in a word of scales each row's bytes lie. It holds for these rows plus any multiple of 32."""
    # This reads nothing. Triton decodes the weights straight into the matrix unit's registers only when
    # all that feeds them is a load or a constant; otherwise they take a detour through shared memory.
    return tl.load(_scale_words(ptr, rows, K, BLOCK_K)[0], mask=K < 0, other=(rows % 32 // 16 * 8)[None, :])


@triton.jit
def _scale_words(ptr: tl.tensor, rows: tl.tensor, K: tl.tensor, BLOCK_K: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Pointers [BLOCK_K/64, rows], and the block whose scale each word holds besides that of four blocks on."""
    quads = tl.arange(0, BLOCK_K // 64)
    blocks = quads // 4 * 8 + quads % 4
    return ptr.to(tl.pointer_type(tl.uint32)) + scale_offsets(rows, blocks, K).T // 4, blocks[:, None]


@triton.jit
def _load_scales(
    ptr: tl.tensor, rows: tl.tensor, shifts: tl.tensor, k: tl.tensor, K: tl.tensor, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr
) -> tl.tensor:
    """uint32 [rows, BLOCK_K/32]. They are fetched as whole words because byte loads are not pipelined."""
    ptrs, blocks = _scale_words(ptr, rows, K, BLOCK_K)
    ptrs += k // 256 * 64
    if EVEN_K:
        low = tl.load(ptrs) >> shifts
        high = low
    else:  # the padding may hold NaN
        low = tl.load(ptrs, mask=k + blocks * 32 < K, other=0) >> shifts
        high = tl.load(ptrs, mask=k + blocks * 32 + 128 < K, other=0) >> shifts
    scales = tl.join(low & 0xFF, (high >> 16) & 0xFF).reshape(BLOCK_K // 256, 4, rows.shape[0], 2)
    return scales.permute(2, 0, 3, 1).reshape(rows.shape[0], BLOCK_K // 32)


@triton.jit
def load_activations(
    ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    K: tl.tensor,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    QUANTISE: tl.constexpr,
    SCALED: tl.constexpr,
    BACKEND: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Values and scales from column `k` on: with QUANTISE from plain floats, else as `store_activations` left them."""
    PER_ITEM: tl.constexpr = 2 if SCALED and not QUANTISE else 1
    columns = tl.arange(0, BLOCK_K // PER_ITEM)[None, :]
    ptrs = ptr + rows.to(tl.int64)[:, None] * (K // PER_ITEM) + columns + k // PER_ITEM
    a = tl.load(ptrs) if EVEN_K else tl.load(ptrs, mask=columns < (K - k) // PER_ITEM, other=0)
    if SCALED and QUANTISE:
        a, scales = pack_tile(widen(a, BACKEND))
    elif SCALED:
        scales = _load_scales(scales_ptr, rows, (rows % 32 // 16 * 8)[None, :], k, K, BLOCK_K, EVEN_K).to(tl.uint8)
    else:
        if QUANTISE:
            a = round_tile(widen(a, BACKEND), BACKEND)
        scales = a
    return a, scales


@triton.jit
def accumulate(
    acc: tl.tensor,
    a: tl.tensor,
    a_scales: tl.tensor,
    w_ptr: tl.tensor,
    w_scales_ptr: tl.tensor,
    w_rows: tl.tensor,
    shifts: tl.tensor,
    k: tl.tensor,
    K: tl.tensor,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    SCALED: tl.constexpr,
    BACKEND: tl.constexpr,
    SYNC: tl.constexpr = False,
) -> tl.tensor:
    """Adds the product with these rows of the weights, from column `k` on. `total` makes the result of it."""
    BLOCK_N: tl.constexpr = w_rows.shape[0]
    PER_BLOCK: tl.constexpr = 16 if SCALED else 4
    if not SCALED:
        w_ptr = w_ptr.to(tl.pointer_type(tl.uint32))
    # Blocks first and then rows, as in memory. The other way round, all rows share a bank of shared memory.
    blocks = tl.arange(0, BLOCK_K // 32)[:, None, None]
    rows = ((w_rows // 16).to(tl.int64) * (K // 2) + w_rows % 16)[None, :, None]
    ptrs = w_ptr + (blocks * 16 + rows) * PER_BLOCK + tl.arange(0, PER_BLOCK)[None, None, :] + k // 32 * (16 * PER_BLOCK)
    w = tl.load(ptrs) if EVEN_K else tl.load(ptrs, mask=k + blocks * 32 < K, other=0)
    w, w_scales = w.permute(1, 0, 2), _load_scales(w_scales_ptr, w_rows, shifts, k, K, BLOCK_K, EVEN_K)
    if SCALED:
        w = w.reshape(BLOCK_N, BLOCK_K // 2)
        acc = tl.dot_scaled(w, w_scales.to(tl.uint8), "e2m1", a.T, a_scales, "e2m1", acc)
    else:
        w = _decode(w, w_scales, BACKEND)
        if BACKEND == "cpu":
            a = widen(a, BACKEND)
        else:
            w = w.to(tl.bfloat16)
        if SYNC:
            acc += tl.dot(w, a.T) * 2.0**_SHIFT
        elif len(acc.shape) == 2:
            acc = tl.dot(w, a.T, acc)
        else:
            SLICES: tl.constexpr = acc.shape[0]
            w = w.reshape(BLOCK_N, SLICES, BLOCK_K // SLICES).permute(1, 0, 2)
            acc = tl.dot(w, a.reshape(a.shape[0], SLICES, BLOCK_K // SLICES).permute(1, 2, 0), acc)
    return acc


@triton.jit
def total(acc: tl.tensor, SCALED: tl.constexpr) -> tl.tensor:
    if len(acc.shape) == 3:
        acc = tl.sum(acc, axis=0)
    return acc if SCALED else acc * 2.0**_SHIFT


@triton.jit
def multiply(
    a_ptr: tl.tensor,
    a_scales_ptr: tl.tensor,
    a_rows: tl.tensor,
    w_ptr: tl.tensor,
    w_scales_ptr: tl.tensor,
    w_rows: tl.tensor,
    split: tl.tensor,
    steps: tl.tensor,
    K: tl.tensor,
    BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr,
    EVEN_K: tl.constexpr,
    QUANTISE: tl.constexpr,
    SCALED: tl.constexpr,
    BACKEND: tl.constexpr,
) -> tl.tensor:
    """float32 [w_rows, a_rows]: shuffled weights times activations, over one split of `steps` blocks of K.

    Every row index must be in bounds. SLICES above 1 shares each block of K between the warps.
    """
    tl.static_assert(BLOCK_K % 256 == 0 and (SLICES == 1 or not SCALED))
    shifts = scale_shifts(w_scales_ptr, w_rows, K, BLOCK_K)
    if SLICES <= 1:
        acc = tl.zeros((w_rows.shape[0], a_rows.shape[0]), tl.float32)
    else:
        acc = tl.zeros((SLICES, w_rows.shape[0], a_rows.shape[0]), tl.float32)
    if BACKEND == "hopper":
        tl.assume(steps > 0)  # else ptxas has every matrix instruction wait for the one before
    for step in range(steps):
        k = (split * steps + step) * BLOCK_K
        a, a_scales = load_activations(a_ptr, a_scales_ptr, a_rows, k, K, BLOCK_K, EVEN_K, QUANTISE, SCALED, BACKEND)
        acc = accumulate(acc, a, a_scales, w_ptr, w_scales_ptr, w_rows, shifts, k, K, BLOCK_K, EVEN_K, SCALED, BACKEND, SLICES == 0)
    return total(acc, SCALED or SLICES == 0)
