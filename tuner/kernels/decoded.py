"""The product of shuffled weights and activations on bf16 matrix units, for GPUs that have none for FP4.

The weights are decoded in registers and the activations are held as bf16, which is exact for MXFP4 values. Decoding
takes whole 32-bit words, which reorders each block of 32, so the activations are kept in that order too.

The weights are on the left, [BLOCK_N, K] by [K, BLOCK_M], because few tokens are the common case and matrix units
want their large side there.
"""

import triton
import triton.language as tl

from tuner.kernels.tiles import round_tile, widen

# Decoded weights are 2**_SHIFT times too small, so that one multiplication in bf16 can scale them. That is
# exact for scales from 2**-77 to 2**49. Smaller ones round towards zero, and larger ones give infinities.
_SHIFT = tl.constexpr(48)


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
def _shifts(rows: tl.tensor) -> tl.tensor:
    return ((rows & 16) >> 1)[None, :]


@triton.jit
def scale_shifts(ptr: tl.tensor, rows: tl.tensor, K: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """Says where in a word of scales each row's bytes lie. It holds for these rows plus any multiple of 32."""
    # This reads nothing. Triton decodes the weights straight into the matrix unit's registers only when
    # all that feeds them is a load or a constant; otherwise they take a detour through shared memory.
    return tl.load(_scale_words(ptr, rows, K, BLOCK_K)[0], mask=K < 0, other=_shifts(rows))


@triton.jit
def _scale_words(ptr: tl.tensor, rows: tl.tensor, K: tl.tensor, BLOCK_K: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Pointers [BLOCK_K/64, rows], and the block whose scale each word holds besides that of four blocks on."""
    quads = tl.arange(0, BLOCK_K // 64)
    offsets = quads[:, None] * 16 + ((rows >> 5) * ((K + 255) >> 8) * 64 + (rows & 15))[None, :]
    return ptr.to(tl.pointer_type(tl.uint32)) + offsets, (quads + (quads & -4))[:, None]


@triton.jit
def _load_scales(
    ptr: tl.tensor,
    rows: tl.tensor,
    shifts: tl.tensor,
    k: tl.tensor,
    K: tl.tensor,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> tl.tensor:
    """Returns uint32 [rows, BLOCK_K/32]. They are fetched as whole words because byte loads are not pipelined."""
    ptrs, blocks = _scale_words(ptr, rows, K, BLOCK_K)
    ptrs += k >> 2
    if EVEN_K:
        low = tl.load(ptrs) >> shifts
        high = low
    else:  # the padding may hold NaN
        low = tl.load(ptrs, mask=k + blocks * 32 < K, other=0) >> shifts
        high = tl.load(ptrs, mask=k + blocks * 32 + 128 < K, other=0) >> shifts
    scales = tl.join(low & 0xFF, (high >> 16) & 0xFF).reshape(BLOCK_K // 256, 4, rows.shape[0], 2)
    return scales.permute(2, 0, 3, 1).reshape(rows.shape[0], BLOCK_K // 32)


@triton.jit
def load_weights(
    ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rows: tl.tensor,
    shifts: tl.tensor,
    k: tl.tensor,
    K: tl.tensor,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    CACHE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Words [rows, BLOCK_K/32, 4] and scales, from column `k` on. The rows must be in bounds."""
    ptr = ptr.to(tl.pointer_type(tl.uint32))
    # Blocks first and then rows, as in memory. The other way round, all rows share a bank of shared memory.
    blocks = tl.arange(0, BLOCK_K // 32)[:, None, None]
    tiles = blocks * 16 + ((rows >> 4).to(tl.int64) * (K >> 1) + (rows & 15))[None, :, None]
    ptrs = ptr + tiles * 4 + tl.arange(0, 4)[None, None, :] + (k >> 1) * 4
    scales = _load_scales(scales_ptr, rows, shifts, k, K, BLOCK_K, EVEN_K)
    if EVEN_K:
        w = tl.load(ptrs, cache_modifier=CACHE)
    else:
        w = tl.load(ptrs, mask=k + blocks * 32 < K, other=0, cache_modifier=CACHE)
    return w.permute(1, 0, 2), scales


@triton.jit
def load_activations(
    ptr: tl.tensor, rows: tl.tensor, k: tl.tensor, K: tl.tensor, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr
) -> tl.tensor:
    """Returns bf16 [rows, BLOCK_K], from column `k` on.

    A row of -1 is not read. With few tokens most are such, and reading them costs as much as the weights.
    """
    columns = tl.arange(0, BLOCK_K)[None, :]
    mask = (rows >= 0)[:, None]
    if not EVEN_K:
        mask &= columns < K - k
    return tl.load(ptr + rows.to(tl.int64)[:, None] * K + columns + k, mask=mask, other=0)


@triton.jit
def accumulate(acc: tl.tensor, w: tl.tensor, w_scales: tl.tensor, a: tl.tensor, BACKEND: tl.constexpr) -> tl.tensor:
    """Adds the product of what the two loaders gave. The sum has to go through `unshift`."""
    if BACKEND == "cpu":
        return tl.dot(_decode(w, w_scales, BACKEND), widen(a, BACKEND).T, acc)
    else:
        return tl.dot(_decode(w, w_scales, BACKEND).to(tl.bfloat16), a.T, acc)


@triton.jit
def unshift(acc: tl.tensor) -> tl.tensor:
    return acc * 2.0**_SHIFT


@triton.jit
def multiply(
    a_ptr: tl.tensor,
    a_rows: tl.tensor,
    w_ptr: tl.tensor,
    w_scales_ptr: tl.tensor,
    w_rows: tl.tensor,
    split: tl.tensor,
    steps: tl.tensor,
    K: tl.tensor,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    QUANTISE: tl.constexpr,
    CACHE: tl.constexpr,
    BACKEND: tl.constexpr,
) -> tl.tensor:
    """Returns float32 [w_rows, a_rows]: shuffled weights times activations, over one split of `steps` blocks of K.

    With QUANTISE the activations are plain bf16; without, `store_activations` wrote them.
    """
    tl.static_assert(BLOCK_K % 256 == 0)
    shifts = scale_shifts(w_scales_ptr, w_rows, K, BLOCK_K)
    acc = tl.zeros((w_rows.shape[0], a_rows.shape[0]), tl.float32)
    if BACKEND == "hopper":
        tl.assume(steps > 0)  # else ptxas has every matrix instruction wait for the one before
    for step in range(steps):
        k = (split * steps + step) * BLOCK_K
        # Both loads come before any work, so that their latencies overlap.
        a = load_activations(a_ptr, a_rows, k, K, BLOCK_K, EVEN_K)
        w, w_scales = load_weights(w_ptr, w_scales_ptr, w_rows, shifts, k, K, BLOCK_K, EVEN_K, CACHE)
        if QUANTISE:
            a = round_tile(a, BACKEND)
        acc = accumulate(acc, w, w_scales, a, BACKEND)
    return unshift(acc)
