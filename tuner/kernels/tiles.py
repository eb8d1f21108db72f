"""Device functions that our kernels share: rounding to MXFP4, and products of tiles.

A product keeps the weights on the left, [BLOCK_N, K] by [K, BLOCK_M], because few tokens are the common
case and matrix units want their large side there. It has two forms:

- SCALED gives both operands to `tl.dot_scaled` as FP4, which is one instruction on gfx950.
- Otherwise the weights are decoded in registers and the activations are held as bf16, which is exact for
  MXFP4 values. That is much faster on GPUs without FP4 units. Decoding takes whole 32-bit words, which
  reorders each block of 32, so the activations are kept in that order too.
"""

import triton
import triton.language as tl


def split_k(k: int, block_k: int, wanted: int) -> tuple[int, int]:
    """At most `wanted` splits of whole blocks, none of them empty, and the blocks in each."""
    steps = -(-k // (block_k * wanted))
    return -(-k // (block_k * steps)), steps


@triton.jit
def widen(x: tl.tensor, BACKEND: tl.constexpr) -> tl.tensor:
    if BACKEND == "cpu" and x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def to_bf16(x: tl.tensor, BACKEND: tl.constexpr) -> tl.tensor:
    if BACKEND == "cpu":  # the interpreter's own cast truncates, and is slow
        bits = x.to(tl.uint32, bitcast=True)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(tl.bfloat16)


@triton.jit
def _round_blocks(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """float32 [R, K] to E2M1 values as float32 [R, K/32, 32], and scale bytes as int32 [R, K/32]."""
    blocks = x.reshape(x.shape[0], x.shape[1] // 32, 32)
    exponent = (tl.max(tl.abs(blocks), axis=2).to(tl.int32, bitcast=True) + 0x200000) >> 23
    scale = tl.where(exponent >= 255, 254, tl.maximum(exponent - 2, 0))
    inverse = tl.maximum((254 - scale) << 23, 1 << 22).to(tl.float32, bitcast=True)
    scaled = tl.minimum(tl.maximum(blocks * inverse[:, :, None], -6.0), 6.0)
    # Adding a float whose last bit is worth one E2M1 step rounds to that step, ties to even.
    binade = tl.maximum(scaled.to(tl.int32, bitcast=True) & 0x7F800000, 0x3F800000)
    magic = (binade + 0x0B400000).to(tl.float32, bitcast=True)
    return (scaled + magic) - magic, scale


@triton.jit
def pack_tile(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """float32 [R, K] to MXFP4 bytes [R, K/2] and scales [R, K/32]."""
    rounded, scale = _round_blocks(x)
    magnitude = tl.abs(rounded).reshape(x.shape).to(tl.int32, bitcast=True) >> 22
    code = tl.where(magnitude >= 254, magnitude - 252, (magnitude != 0).to(tl.int32))
    code |= (x.to(tl.int32, bitcast=True) >> 28) & 8
    even, odd = code.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return (even | odd << 4).to(tl.uint8), scale.to(tl.uint8)


@triton.jit
def round_tile(x: tl.tensor, BACKEND: tl.constexpr) -> tl.tensor:
    """float32 [R, K] to the bf16 values that MXFP4 gives it, in decoding order."""
    rounded, scale = _round_blocks(x)
    values = to_bf16(rounded * (scale << 23).to(tl.float32, bitcast=True)[:, :, None], BACKEND)
    return values.reshape(x.shape[0], x.shape[1] // 32, 4, 2, 4).permute(0, 1, 4, 2, 3).reshape(x.shape)


@triton.jit
def scale_offsets(rows: tl.tensor, blocks: tl.tensor, K: tl.tensor) -> tl.tensor:
    """Where aiter's shuffled layout keeps the scales [rows, blocks] of a matrix K wide."""
    row_part = rows // 32 * ((K + 255) // 256 * 256) + rows % 16 * 4 + rows % 32 // 16
    block_part = blocks // 8 * 256 + blocks % 4 * 64 + blocks % 8 // 4 * 2
    return row_part[:, None] + block_part[None, :]


@triton.jit
def store_activations(
    x: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    k0: tl.tensor,
    K: tl.tensor,
    SCALED: tl.constexpr,
    SHUFFLED: tl.constexpr,
    BACKEND: tl.constexpr,
) -> None:
    """Quantise float32 `x` into columns from `k0` of a matrix K wide, in the form that `multiply` reads."""
    WIDTH: tl.constexpr = x.shape[1]
    if SCALED:
        packed, scales = pack_tile(x)
        columns = k0 // 2 + tl.arange(0, WIDTH // 2)
        mask = valid[:, None] & (columns < K // 2)[None, :]
        tl.store(values_ptr + rows.to(tl.int64)[:, None] * (K // 2) + columns[None, :], packed, mask=mask)
        blocks = k0 // 32 + tl.arange(0, WIDTH // 32)
        if SHUFFLED:  # the padding is written too: aiter's ASM kernels read it
            offsets, width = scale_offsets(rows, blocks, K), (K + 255) // 256 * 8
        else:
            offsets, width = rows[:, None] * (K // 32) + blocks[None, :], K // 32
        tl.store(scales_ptr + offsets, scales, mask=valid[:, None] & (blocks < width)[None, :])
    else:
        columns = k0 + tl.arange(0, WIDTH)
        mask = valid[:, None] & (columns < K)[None, :]
        tl.store(
            values_ptr + rows.to(tl.int64)[:, None] * K + columns[None, :], round_tile(x, BACKEND), mask=mask
        )


@triton.jit
def _decode_pair(
    words: tl.tensor, scale: tl.tensor, NIBBLE: tl.constexpr, BACKEND: tl.constexpr
) -> tl.tensor:
    """Nibbles NIBBLE and NIBBLE + 4 of each word, scaled, along a new last dimension."""
    # Placed so, an E2M1 code is a bf16 that is 2**126 times too small. The multiplication copies each
    # nibble to both the magnitude's place and the sign's.
    pair = (words >> (NIBBLE // 2 * 8)) & (0x000F000F << (NIBBLE % 2 * 4))
    pair = (pair * (0x1040 >> (NIBBLE % 2 * 4))) & 0x81C081C0
    if BACKEND == "cuda":
        low, high = tl.inline_asm_elementwise(
            """{
            .reg .b32 x, big;
            mov.b32 big, 0x7E807E80;
            mul.bf16x2 x, $2, big;
            mul.bf16x2 x, x, $3;
            mov.b32 {$0, $1}, x;
            }""",
            "=h,=h,r,r",
            [pair, scale * 0x00800080],
            dtype=(tl.int16, tl.int16),
            is_pure=True,
            pack=1,
        )
        return tl.join(low, high).to(tl.bfloat16, bitcast=True)
    else:
        both = tl.join(pair << 16, pair & 0xFFFF0000).to(tl.float32, bitcast=True) * 2.0**126
        return both * (scale << 23).to(tl.float32, bitcast=True)[:, :, :, None]


@triton.jit
def _load_scales(
    ptr: tl.tensor, rows: tl.tensor, k: tl.tensor, K: tl.tensor, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr
) -> tl.tensor:
    """uint32 [rows, BLOCK_K/32]. They are fetched as whole words because byte loads are not pipelined."""
    blocks = tl.arange(0, BLOCK_K // 32)
    ptrs = ptr.to(tl.pointer_type(tl.uint32)) + scale_offsets(rows, blocks, K) // 4
    shift = (rows % 32 // 16 * 8)[:, None] + (blocks % 8 // 4 * 16)[None, :]
    # This reads nothing. Triton decodes the weights straight into the matrix unit's registers only when
    # all that feeds them is a load or a constant; otherwise they take a detour through shared memory.
    shift = tl.load(ptrs, mask=K < 0, other=shift)
    ptrs += k // 256 * 64
    words = tl.load(ptrs) if EVEN_K else tl.load(ptrs, mask=(k + blocks * 32 < K)[None, :], other=0)
    return (words >> shift) & 0xFF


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
    EVEN_K: tl.constexpr,
    QUANTISE: tl.constexpr,
    SCALED: tl.constexpr,
    BACKEND: tl.constexpr,
) -> tl.tensor:
    """float32 [w_rows, a_rows]: shuffled weights times activations, over one split of `steps` blocks of K.

    Every row index must be in bounds. With QUANTISE the activations are plain floats; without,
    `store_activations` wrote them.
    """
    tl.static_assert(BLOCK_K % 256 == 0)
    BLOCK_N: tl.constexpr = w_rows.shape[0]
    PER_ITEM: tl.constexpr = 2 if SCALED and not QUANTISE else 1
    ITEM_BYTES: tl.constexpr = 1 if SCALED else 4
    k = split * steps * BLOCK_K
    blocks = tl.arange(0, BLOCK_K // 32)
    a_columns = tl.arange(0, BLOCK_K // PER_ITEM)
    a_ptrs = a_ptr + a_rows.to(tl.int64)[:, None] * (K // PER_ITEM) + a_columns[None, :] + k // PER_ITEM
    if not SCALED:
        w_ptr = w_ptr.to(tl.pointer_type(tl.uint32))
    tiles = ((w_rows // 16).to(tl.int64) * (K // 2) + w_rows % 16)[:, None] + (k // 32 + blocks)[None, :] * 16
    w_ptrs = w_ptr + tiles[:, :, None] * (16 // ITEM_BYTES) + tl.arange(0, 16 // ITEM_BYTES)[None, None, :]

    acc = tl.zeros((BLOCK_N, a_rows.shape[0]), tl.float32)
    for _ in range(steps):
        if EVEN_K:
            a, w = tl.load(a_ptrs), tl.load(w_ptrs)
        else:
            a = tl.load(a_ptrs, mask=(a_columns < (K - k) // PER_ITEM)[None, :], other=0)
            w = tl.load(w_ptrs, mask=(k + blocks * 32 < K)[None, :, None], other=0)
        w_scales = _load_scales(w_scales_ptr, w_rows, k, K, BLOCK_K, EVEN_K)

        if SCALED:
            if QUANTISE:
                a, a_scales = pack_tile(widen(a, BACKEND))
            else:
                a_scales = _load_scales(a_scales_ptr, a_rows, k, K, BLOCK_K, EVEN_K).to(tl.uint8)
            w = w.reshape(BLOCK_N, BLOCK_K // 2)
            acc = tl.dot_scaled(w, w_scales.to(tl.uint8), "e2m1", a.T, a_scales, "e2m1", acc)
        else:
            if QUANTISE:
                a = round_tile(widen(a, BACKEND), BACKEND)
            scale = w_scales[:, :, None]
            even = tl.join(_decode_pair(w, scale, 0, BACKEND), _decode_pair(w, scale, 2, BACKEND))
            odd = tl.join(_decode_pair(w, scale, 1, BACKEND), _decode_pair(w, scale, 3, BACKEND))
            decoded = tl.join(even, odd).permute(0, 1, 4, 5, 2, 3).reshape(BLOCK_N, BLOCK_K)
            if BACKEND == "cpu":
                acc = tl.dot(decoded, widen(a, BACKEND).T, acc)
            else:
                acc = tl.dot(decoded.to(tl.bfloat16), a.T, acc)
        k += BLOCK_K
        a_ptrs += BLOCK_K // PER_ITEM
        w_ptrs += 8 * BLOCK_K // ITEM_BYTES
    return acc
