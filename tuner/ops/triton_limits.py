"""What the Triton families share about tiles and launch hints."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import product

from tuner.core.candidate import Value
from tuner.core.machine import Device
from tuner.ops.family import Space

TILES_M = (16, 32, 64, 128, 256)
TILES_N = (16, 32, 64, 128, 256, 512)
TILES_K = (256, 512, 1024)
WARPS = (1, 2, 4, 8, 16)
STAGES = range(1, 9)
SPLITS = range(1, 65)
# The fields of `tuner.kernels.launch.Hints`.
HINTS: Space = {
    "matrix_instr_nonkdim": (0, 16, 32),
    "waves_per_eu": range(9),
    "cache_modifier": ("none", ".cg"),
    "NUM_XCDS": range(1, 9),
}
LDS_BYTES = {"gfx90a": 64 * 1024, "gfx942": 64 * 1024, "gfx950": 160 * 1024}
_SHARED_BYTES = {**LDS_BYTES, "sm90": 227 * 1024}
_MOST_ACCUMULATORS = 128  # in a thread's registers


def has_fp4_units(device: Device) -> bool:
    return device.gfx == "gfx950"


def default_stages(device: Device) -> int:
    """Three need more shared memory than other GPUs have."""
    return 3 if device.gfx == "sm90" else 2


def default_hints(device: Device) -> dict[str, Value]:
    """Returns, on gfx950, the instruction size and waves that most of aiter's shipped configurations have."""
    if not has_fp4_units(device):
        return {}
    return {"matrix_instr_nonkdim": 16, "waves_per_eu": 2, "cache_modifier": "none", "NUM_XCDS": 8}


def widest_default(device: Device) -> int:
    """Returns the most weight rows in a default's tile. Decoded, 128 of them fill an LDS of 64 KiB by themselves."""
    return 64 if LDS_BYTES.get(device.gfx) == 64 * 1024 else 128


def split_hints(space: Space) -> tuple[Space, list[dict[str, Value]]]:
    """Returns the space without its hints, and every combination of those.

    Where it lists none, that is one empty one.
    """
    names = [name for name in space if name in HINTS]
    hints = [dict(zip(names, values, strict=True)) for values in product(*(space[name] for name in names))]
    return {name: values for name, values in space.items() if name not in HINTS}, hints


def useful_tiles(choices: Sequence[Value], size: int) -> list[int]:
    """Leaves out the tiles larger than the first that covers `size` in one go."""
    tiles = sorted(map(int, choices))
    return tiles[: bisect_left(tiles, size) + 1]


def splits_exactly(k: int, block_k: int, splits: int) -> bool:
    """Tells whether every split gets work. If not, the kernel runs as it would with fewer."""
    steps = -(-k // (block_k * splits))
    return (splits - 1) * steps * block_k < k


def partials_are_affordable(outputs: int, splits: int) -> bool:
    """Tells whether the partial sums of that many outputs cost less than a split can gain."""
    return (splits - 1) * outputs <= 2**24


def fits_plainly(device: Device, sums: int, tile_bytes: float, warps: int, stages: int) -> bool:
    """Tells whether a plain product's sums fit in registers, and the tiles of all its stages in shared memory."""
    buffers = max(stages - 1, 1) if device.is_amd else stages
    fits_memory = buffers * tile_bytes <= _SHARED_BYTES.get(device.gfx, 99 * 1024)
    return fits_memory and sums <= _MOST_ACCUMULATORS * warps * device.warp_size


def fits_registers(device: Device, block_m: int, block_n: int, block_k: int, warps: int, scaled: int) -> bool:
    """Tiles that spill take minutes to compile and never win."""
    if device.kind == "cpu":
        return True
    threads = warps * device.warp_size
    weights_per_register = 8 if scaled and has_fp4_units(device) else 2
    return (block_m * block_n + block_n * block_k // weights_per_register) / threads <= 200


def is_worth_compiling(
    device: Device, tile: tuple[int, int, int], warps: int, scaled: int, hints: Mapping[str, Value], fused: int = 0
) -> bool:
    """Tells whether our product runs with this tile as it is given, and may fit in registers.

    Compiling it tells for sure.
    """
    block_m, block_n, block_k = tile
    if scaled and block_n < 32:  # it would run as 32
        return False
    if min(block_m, block_n) < int(hints.get("matrix_instr_nonkdim", 0)):
        return False
    if not (scaled and has_fp4_units(device)):
        return fits_registers(device, *tile, warps, scaled)
    # The factors follow what Triton allocates. Each of a CU's four SIMDs has 512 registers for its waves to share.
    sums, weights = block_m * block_n, 3 * block_n * block_k // 8
    activations = 4 * block_m * block_k if fused else block_m * block_k // 4
    waves = max(int(hints.get("waves_per_eu", 0)), warps // 4, 1)
    return (sums + weights + activations) / (warps * device.warp_size) <= 512 / waves
