"""What the Triton families share about tiles."""

from bisect import bisect_left
from collections.abc import Sequence

from tuner.candidate import Value
from tuner.machine import Device

TILES_M = (16, 32, 64, 128, 256)
TILES_N = (16, 32, 64, 128, 256, 512)
TILES_K = (256, 512, 1024)
WARPS = (1, 2, 4, 8, 16)
STAGES = range(1, 9)
SPLITS = range(1, 65)


def has_fp4_units(device: Device) -> bool:
    return device.gfx == "gfx950"


def default_stages(device: Device) -> int:
    """Three need more shared memory than other GPUs have."""
    return 3 if device.gfx == "sm90" else 2


def useful_tiles(choices: Sequence[Value], size: int) -> list[int]:
    """Leaves out the tiles larger than the first that covers `size` in one go."""
    tiles = sorted(map(int, choices))
    return tiles[: bisect_left(tiles, size) + 1]


def splits_exactly(k: int, block_k: int, splits: int) -> bool:
    """Whether every split gets work. If not, the kernel runs as it would with fewer."""
    steps = -(-k // (block_k * splits))
    return (splits - 1) * steps * block_k < k


def partials_are_affordable(outputs: int, splits: int) -> bool:
    """Whether the partial sums of that many outputs cost less than a split can gain."""
    return (splits - 1) * outputs <= 2**24


def fits_registers(device: Device, block_m: int, block_n: int, block_k: int, warps: int, scaled: int) -> bool:
    """Tiles that spill take minutes to compile and never win."""
    if device.kind == "cpu":
        return True
    threads = warps * device.warp_size
    weights_per_register = 8 if scaled and has_fp4_units(device) else 2
    return (block_m * block_n + block_n * block_k // weights_per_register) / threads <= 200
