"""The product of activations and shuffled weights on FP4 matrix units, through `tl.dot_scaled`.

The weights are on the right, [BLOCK_M, K] by [K, BLOCK_N], so that a thread holds neighbouring columns of the result.
They are addressed in strips of 32 rows, the unit in which aiter shuffles their scales. Each load reads memory in the
order in which it lies, and only then undoes the shuffle. On gfx950 that costs nothing, since the shuffled order is
the one in which `v_mfma_scale` wants its registers.

WHOLE says that a block of BLOCK_K columns ends within K, so that its loads need no mask.
"""

import triton
import triton.language as tl

from tuner.kernels.tiles import pack_tile, widen


@triton.jit
def _load_rows(
    ptr: tl.tensor, rows: tl.tensor, start: tl.tensor, width: tl.tensor, COUNT: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    """Returns COUNT items from column `start` on, in these rows of a matrix `width` wide, and zeros beyond it."""
    columns = tl.arange(0, COUNT)[None, :]
    ptrs = ptr + start + (rows.to(tl.int64)[:, None] * width + columns)
    return tl.load(ptrs) if WHOLE else tl.load(ptrs, mask=columns < width - start, other=0)


@triton.jit
def _strip_scales(
    ptr: tl.tensor, strips: tl.tensor, k: tl.tensor, K: tl.tensor, BLOCK_K: tl.constexpr, CACHE: tl.constexpr
) -> tl.tensor:
    """Returns uint8 [32 * strips, BLOCK_K/32]: the shuffled scales of whole strips, in a whole block of K."""
    STRIPS: tl.constexpr = strips.shape[0]
    offsets = strips[:, None] * (tl.cdiv(K, 256) * 256) + tl.arange(0, BLOCK_K)[None, :]
    scales = tl.load(ptr + k + offsets, cache_modifier=CACHE)
    scales = scales.reshape(STRIPS, BLOCK_K // 256, 4, 16, 2, 2).permute(0, 5, 3, 1, 4, 2)
    return scales.reshape(32 * STRIPS, BLOCK_K // 32)


@triton.jit
def _row_scales(
    ptr: tl.tensor, rows: tl.tensor, k: tl.tensor, K: tl.tensor, BLOCK_K: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    """Returns uint8 [rows, BLOCK_K/32]: the shuffled scales of any rows, and zeros from column K on.

    They are fetched as words, each of which holds two blocks of two rows, so that no single byte goes through LDS.
    """
    ROWS: tl.constexpr = rows.shape[0]
    quads = tl.arange(0, BLOCK_K // 64)[None, :]
    offsets = ((rows >> 5) * (tl.cdiv(K, 256) * 64) + (rows & 15))[:, None] + quads * 16
    ptrs = ptr.to(tl.pointer_type(tl.uint32)) + (k >> 2) + offsets
    if WHOLE:
        words = tl.load(ptrs)
    else:  # the padding may hold NaN
        columns = k + (quads + (quads & -4)) * 32
        words = tl.load(ptrs, mask=columns < K, other=0)
        words = tl.where(columns + 128 < K, words, words & 0xFFFF)
    shifts = ((rows & 16) >> 1)[:, None, None, None] + 16 * tl.arange(0, 2)[None, None, :, None]
    return (words.reshape(ROWS, BLOCK_K // 256, 1, 4) >> shifts).to(tl.uint8).reshape(ROWS, BLOCK_K // 32)


@triton.jit
def _subdivide(units: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """Returns the numbers of all their parts, where each unit has PARTS."""
    return (PARTS * units[:, None] + tl.arange(0, PARTS)[None, :]).reshape(PARTS * units.shape[0])


@triton.jit
def load_weights(
    ptr: tl.tensor,
    scales_ptr: tl.tensor,
    strips: tl.tensor,
    N: tl.tensor,
    k: tl.tensor,
    K: tl.tensor,
    BLOCK_K: tl.constexpr,
    WHOLE: tl.constexpr,
    CACHE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Bytes [BLOCK_K/2, 32 * strips] and their scales, from column `k` on. Rows from N on repeat earlier ones."""
    STRIPS: tl.constexpr = strips.shape[0]
    tiles = tl.minimum(_subdivide(strips, 2), N // 16 - 1)
    strips = tl.minimum(strips, (N - 1) // 32)
    if WHOLE:
        scales = _strip_scales(scales_ptr, strips, k, K, BLOCK_K, CACHE)
    else:
        scales = _row_scales(scales_ptr, _subdivide(strips, 32), k, K, BLOCK_K, WHOLE)
    # A piece is 16 rows of one block. Loaded in any other shape, they cost more instructions or pass LDS as bytes.
    BLOCKS: tl.constexpr = BLOCK_K // 32
    pieces = (tiles[:, None] * (K >> 5) + tl.arange(0, BLOCKS)[None, :]).reshape(2 * STRIPS * BLOCKS)
    ptrs = ptr + 8 * k + (pieces.to(tl.int64)[:, None] * 256 + tl.arange(0, 256)[None, :])
    if WHOLE:
        w = tl.load(ptrs, cache_modifier=CACHE)
    else:
        inside = k + tl.arange(0, 2 * STRIPS * BLOCKS) % BLOCKS * 32 < K
        w = tl.load(ptrs, mask=inside[:, None], other=0, cache_modifier=CACHE)
    w = w.reshape(2 * STRIPS, BLOCKS, 16, 16).permute(0, 2, 1, 3)
    return w.reshape(32 * STRIPS, BLOCK_K // 2).T, scales


@triton.jit
def load_activations(
    ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rows: tl.tensor,
    strips: tl.tensor | None,
    k: tl.tensor,
    K: tl.tensor,
    BLOCK_K: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Bytes [rows, BLOCK_K/2] and their scales, from column `k` on. The rows must be in bounds.

    Where the rows make up whole strips, naming those as `strips` makes their scales cheaper to load.
    """
    if strips is not None and WHOLE:
        scales = _strip_scales(scales_ptr, strips, k, K, BLOCK_K, "")
    else:
        scales = _row_scales(scales_ptr, rows, k, K, BLOCK_K, WHOLE)
    return _load_rows(ptr, rows, k >> 1, tl.multiple_of(K >> 1, 32), BLOCK_K // 2, WHOLE), scales


@triton.jit
def _step(
    acc: tl.tensor,
    a_ptr: tl.tensor,
    a_scales_ptr: tl.tensor,
    a_rows: tl.tensor,
    a_strips: tl.tensor | None,
    w_ptr: tl.tensor,
    w_scales_ptr: tl.tensor,
    w_strips: tl.tensor,
    N: tl.tensor,
    k: tl.tensor,
    K: tl.tensor,
    BLOCK_K: tl.constexpr,
    WHOLE: tl.constexpr,
    QUANTISE: tl.constexpr,
    CACHE: tl.constexpr,
    BACKEND: tl.constexpr,
) -> tl.tensor:
    """Adds the product of the block of K that starts at `k`."""
    if QUANTISE:
        a = _load_rows(a_ptr, a_rows, k, K, BLOCK_K, WHOLE)
    else:
        a, a_scales = load_activations(a_ptr, a_scales_ptr, a_rows, a_strips, k, K, BLOCK_K, WHOLE)
    w, w_scales = load_weights(w_ptr, w_scales_ptr, w_strips, N, k, K, BLOCK_K, WHOLE, CACHE)
    if QUANTISE:  # after both loads, so that their latencies overlap
        a, a_scales = pack_tile(widen(a, BACKEND), BACKEND)
    return tl.dot_scaled(a, a_scales, "e2m1", w, w_scales, "e2m1", acc)


@triton.jit
def multiply(
    a_ptr: tl.tensor,
    a_scales_ptr: tl.tensor,
    a_rows: tl.tensor,
    a_strips: tl.tensor | None,
    w_ptr: tl.tensor,
    w_scales_ptr: tl.tensor,
    w_strips: tl.tensor,
    N: tl.tensor,
    split: tl.tensor,
    steps: tl.tensor,
    K: tl.tensor,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    QUANTISE: tl.constexpr,
    CACHE: tl.constexpr,
    BACKEND: tl.constexpr,
) -> tl.tensor:
    """Returns float32 [a_rows, 32 * w_strips]: activations times shuffled weights, over one split of `steps` blocks of
    K.

    With QUANTISE the activations are plain bf16; without, `store_activations` wrote them.
    """
    tl.static_assert(BLOCK_K % 256 == 0)
    acc = tl.zeros((a_rows.shape[0], 32 * w_strips.shape[0]), tl.float32)
    first = split * steps
    if EVEN_K:
        whole = steps
        tl.assume(whole > 0)
    else:  # a last block that K cuts short is done on its own, which keeps masks out of the loop
        whole = tl.minimum(steps, K // BLOCK_K - first)
        if whole < steps and K % BLOCK_K != 0:
            acc = _step(
                acc, a_ptr, a_scales_ptr, a_rows, a_strips, w_ptr, w_scales_ptr, w_strips, N, K // BLOCK_K * BLOCK_K, K,
                BLOCK_K, False, QUANTISE, CACHE, BACKEND,
            )  # fmt: skip
    for step in range(whole):
        acc = _step(
            acc, a_ptr, a_scales_ptr, a_rows, a_strips, w_ptr, w_scales_ptr, w_strips, N, (first + step) * BLOCK_K, K,
            BLOCK_K, True, QUANTISE, CACHE, BACKEND,
        )  # fmt: skip
    return acc
