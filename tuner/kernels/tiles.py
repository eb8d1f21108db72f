"""Device functions that round activations to MXFP4 and store them."""

import triton
import triton.language as tl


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
def _larger_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _block_scales(blocks: tl.tensor, BACKEND: tl.constexpr) -> tl.tensor:
    """Turns float32 [R, K/32, 32] into scale bytes as int32 [R, K/32].

    E2M1 has no NaN, so a block with one gets E8M0's.
    """
    if BACKEND == "cpu":  # the interpreter is slow at reductions of our own; as an integer, a NaN is the largest
        largest = tl.max(blocks.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=2).to(tl.float32, bitcast=True)
    else:
        largest = tl.reduce(tl.abs(blocks), 2, _larger_or_nan)
    exponent = (largest.to(tl.int32, bitcast=True) + 0x200000) >> 23
    return tl.where(largest != largest, 255, tl.where(exponent >= 255, 254, tl.maximum(exponent - 2, 0)))


@triton.jit
def _round_blocks(x: tl.tensor, BACKEND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Turns float32 [R, K] into E2M1 values as float32 [R, K/32, 32], and their scale bytes."""
    blocks = x.reshape(x.shape[0], x.shape[1] // 32, 32)
    scale = _block_scales(blocks, BACKEND)
    inverse = tl.maximum((254 - scale) << 23, 1 << 22).to(tl.float32, bitcast=True)
    scaled = tl.minimum(tl.maximum(blocks * inverse[:, :, None], -6.0), 6.0)
    # Adding a float whose last bit is worth one E2M1 step rounds to that step, ties to even.
    binade = tl.maximum(scaled.to(tl.int32, bitcast=True) & 0x7F800000, 0x3F800000)
    magic = (binade + 0x0B400000).to(tl.float32, bitcast=True)
    return (scaled + magic) - magic, scale


@triton.jit
def _to_bytes(x: tl.tensor) -> tl.tensor:
    """Turns int32 [R, C] into uint8, by way of packed words.

    Triton then moves those between threads, and not each byte.
    """
    PER_WORD: tl.constexpr = 4 if x.shape[1] >= 4 else x.shape[1]
    shifts = 8 * tl.arange(0, PER_WORD)[None, None, :]
    words = tl.sum(x.reshape(x.shape[0], x.shape[1] // PER_WORD, PER_WORD) << shifts, axis=2)
    return (words[:, :, None] >> shifts).to(tl.uint8).reshape(x.shape)


@triton.jit
def pack_tile(x: tl.tensor, BACKEND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Turns float32 [R, K] into MXFP4 bytes [R, K/2] and scales [R, K/32]."""
    rounded, scale = _round_blocks(x, BACKEND)
    magnitude = tl.abs(rounded).reshape(x.shape).to(tl.int32, bitcast=True) >> 22
    code = tl.where(magnitude >= 254, magnitude - 252, (magnitude != 0).to(tl.int32))
    code |= (x.to(tl.int32, bitcast=True) >> 28) & 8
    even, odd = code.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return (even | odd << 4).to(tl.uint8), _to_bytes(scale)


@triton.jit
def _in_decoding_order(x: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return x.reshape(ROWS, WIDTH // 32, 4, 2, 4).permute(0, 1, 4, 2, 3).reshape(ROWS, WIDTH)


@triton.jit
def round_tile(x: tl.tensor, BACKEND: tl.constexpr) -> tl.tensor:
    """Turns bf16 [R, K] into the values that MXFP4 gives it, in decoding order."""
    if BACKEND == "hopper":
        # The same rounding, two elements at a time and without scaling: 96 times a binade has a last bit of
        # half that binade.
        blocks = x.reshape(x.shape[0], x.shape[1] // 32, 32)
        scale = _block_scales(blocks.to(tl.float32), BACKEND)
        unit = (scale << 7).to(tl.int16).to(tl.bfloat16, bitcast=True)[:, :, None]
        values = tl.inline_asm_elementwise(
            """{
            .reg .b32 x, binade, six, up, down;
            mov.b32 six, 0x40C040C0; mov.b32 up, 0x42C042C0; mov.b32 down, 0xC2C0C2C0;
            mul.bf16x2 six, six, $2;
            min.xorsign.abs.bf16x2 x, $1, six;
            and.b32 binade, x, 0x7F807F80;
            max.bf16x2 binade, binade, $2;
            fma.rn.bf16x2 x, binade, up, x;
            fma.rn.bf16x2 $0, binade, down, x;
            }""",
            "=r,r,r",
            [blocks, unit],
            dtype=tl.bfloat16,
            is_pure=True,
            pack=2,
        )
    else:
        rounded, scale = _round_blocks(widen(x, BACKEND), BACKEND)
        values = to_bf16(rounded * (scale << 23).to(tl.float32, bitcast=True)[:, :, None], BACKEND)
    return _in_decoding_order(values, x.shape[0], x.shape[1])


@triton.jit
def _scale_offsets(rows: tl.tensor, blocks: tl.tensor, K: tl.tensor) -> tl.tensor:
    """Says where aiter's shuffled layout keeps the scales [rows, blocks] of a matrix K wide."""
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
    ROUND: tl.constexpr,
    BACKEND: tl.constexpr,
) -> None:
    """Quantise bf16 `x` into columns from `k0` of a matrix K wide, in the form that `multiply` reads.

    Without ROUND the values stay as they are, which only the decoded product can read.
    """
    WIDTH: tl.constexpr = x.shape[1]
    if SCALED:
        packed, scales = pack_tile(widen(x, BACKEND), BACKEND)
        columns = k0 // 2 + tl.arange(0, WIDTH // 2)
        mask = valid[:, None] & (columns < K // 2)[None, :]
        tl.store(values_ptr + rows.to(tl.int64)[:, None] * (K // 2) + columns[None, :], packed, mask=mask)
        blocks = k0 // 32 + tl.arange(0, WIDTH // 32)
        if SHUFFLED:  # the padding is written too: aiter's ASM kernels read it
            offsets, width = _scale_offsets(rows, blocks, K), (K + 255) // 256 * 8
        else:
            offsets, width = rows[:, None] * (K // 32) + blocks[None, :], K // 32
        tl.store(scales_ptr + offsets, scales, mask=valid[:, None] & (blocks < width)[None, :])
    else:
        columns = k0 + tl.arange(0, WIDTH)
        mask = valid[:, None] & (columns < K)[None, :]
        ptrs = values_ptr + rows.to(tl.int64)[:, None] * K + columns[None, :]
        if ROUND:
            tl.store(ptrs, round_tile(x, BACKEND), mask=mask)
        else:
            tl.store(ptrs, _in_decoding_order(x, x.shape[0], WIDTH), mask=mask)
