"""How the work of a product is divided among programs."""

import triton
import triton.language as tl


def split_k(k: int, block_k: int, wanted: int) -> tuple[int, int]:
    """Returns at most `wanted` splits of whole blocks, none of them empty, and the blocks in each."""
    steps = -(-k // (block_k * wanted))
    return -(-k // (block_k * steps)), steps


@triton.jit
def remap_xcds(program: tl.tensor, programs: tl.tensor, NUM_XCDS: tl.constexpr) -> tl.tensor:
    """Returns a renumbering of `range(programs)` that gives each XCD a run of neighbours.

    AMD GPUs deal programs out to their dies (XCDs) in turn, and each die has an L2 cache of its own.
    """
    xcd = program % NUM_XCDS
    return xcd * (programs // NUM_XCDS) + tl.minimum(xcd, programs % NUM_XCDS) + program // NUM_XCDS


@triton.jit
def program_ids(NUM_XCDS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's place in a grid of three dimensions, after `remap_xcds`."""
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if NUM_XCDS > 1:
        width, height = tl.num_programs(0), tl.num_programs(1)
        program = remap_xcds((z * height + y) * width + x, tl.num_programs(2) * height * width, NUM_XCDS)
        x, y, z = program % width, program // width % height, program // width // height
    return x, y, z
