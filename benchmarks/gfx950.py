"""What our kernels compile to on AMD GPUs, beside aiter's Triton GEMM. It needs no GPU, and times nothing.

    python benchmarks/gfx950.py [AITER]

AITER is a source tree of aiter; without it, the installed one is used. Where there is neither, its column is empty.
"""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

os.environ.update(TRITON_INTERPRET="0", AITER_TRITON_ONLY="1")  # Triton and aiter read these when they are imported

import triton

from tuner.aiter.tree import AiterTree
from tuner.core.candidate import Candidate
from tuner.core.machine import Device, Machine
from tuner.core.shape import Shape
from tuner.kernels.assembly import Figures, figures
from tuner.ops.gemm.a4w4.table import A4w4Shape
from tuner.ops.moe.shape import MoeShape
from tuner.ops.registry import families_on
from tuner.report.text import columns
from tuner.runners.compiler import blank_args, compile_only

DEVICES = (Device("gfx950", 256, warp_size=64), Device("gfx942", 304, warp_size=64))
# BLOCK_M, BLOCK_N, BLOCK_K, warps, stages, waves: for each BLOCK_M, a configuration that aiter ships most often.
TILES = (
    (16, 128, 256, 4, 2, 2),
    (32, 128, 512, 4, 2, 2),
    (64, 128, 256, 4, 2, 4),
    (128, 128, 256, 4, 2, 2),
    (256, 128, 256, 4, 3, 1),
    (256, 256, 256, 8, 2, 2),  # and the largest tile
)
# Between them, these reach every tile of the defaults, with K in whole blocks and not.
GEMM_SHAPES = [A4w4Shape(m, 4096, k) for m in (4, 32, 64, 2048) for k in (512, 2880, 7168)]
MOE_SHAPES = [
    MoeShape(tokens, model_dim, inter_dim, 257, 9)
    for tokens in (16, 512, 2048)
    for model_dim, inter_dim in ((7168, 192), (7168, 256), (7168, 384), (7168, 512), (7168, 2048), (2880, 2880))
]


class Compiling:
    """Compiles candidates for a device that need not be here. A process can have one."""

    def __init__(self, device: Device) -> None:
        self.families = families_on(Machine(device, aiter=AiterTree.installed()))
        self._compiled = compile_only(device)

    def kernels(self, shape: Shape, candidate: Candidate) -> dict[str, Figures]:
        self._compiled.clear()
        self.families[candidate.family].bind(shape, candidate)(*blank_args(shape))
        return {kernel.name: figures(kernel) for kernel in self._compiled}

    def product(self, shape: Shape, candidate: Candidate) -> Figures:
        (found,) = (found for found in self.kernels(shape, candidate).values() if found.loop)
        return found


def rivals(block_m: int, block_n: int, block_k: int, warps: int, stages: int, waves: int) -> list[Candidate]:
    """Our GEMM and aiter's, configured alike. aiter's always remaps to eight XCDs."""
    shared = {"num_warps": warps, "num_stages": stages, "waves_per_eu": waves}
    shared |= {"matrix_instr_nonkdim": 16, "cache_modifier": "none"}
    ours = {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k, "SPLIT_K": 1, "NUM_XCDS": 8}
    theirs = {"BLOCK_SIZE_M": block_m, "BLOCK_SIZE_N": block_n, "BLOCK_SIZE_K": block_k, "NUM_KSPLIT": 1}
    return [
        Candidate.of("triton_gemm", {**shared, **ours, "FUSE_QUANT": 0, "DOT_SCALED": 1}),
        Candidate.of("aiter_triton_afp4wfp4_preshuffle", {**shared, **theirs, "GROUP_SIZE_M": 1}),
    ]


def main_loops() -> list[tuple[tuple[int, ...], Figures, Figures | None]]:
    """For each of TILES, the figures of our GEMM and of aiter's."""
    compiling, has_aiter = Compiling(DEVICES[0]), AiterTree.installed() is not None
    found = []
    for tile in TILES:
        shape = A4w4Shape(16 if tile[0] == 16 else 1024, 4096, 7168)
        ours, theirs = rivals(*tile)
        found.append((tile, compiling.product(shape, ours), compiling.product(shape, theirs) if has_aiter else None))
    return found


def worst_of_defaults(device: Device, shapes: list[Shape]) -> dict[str, Figures]:
    """For each kernel, the largest of each figure in the defaults of these shapes."""
    compiling, worst = Compiling(device), {}
    for shape in shapes:
        family = compiling.families["triton_moe" if isinstance(shape, MoeShape) else "triton_gemm"]
        for name, found in compiling.kernels(shape, family.default(shape)).items():
            worst[name] = Figures(*map(max, found, worst.get(name, found)))
    return worst


def main(aiter: str | None = None) -> None:
    if aiter:
        sys.path.insert(0, aiter)
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        loops = process.submit(main_loops).result()
    print(f"Triton {triton.__version__}, gfx950. Where a cell has two figures, the second is aiter's.")
    rows = []
    for tile, ours, theirs in loops:
        cells = [f"{a} / {b}" for a, b in zip(ours, theirs or "-" * len(ours), strict=True)]
        ratio = f"{ours.loop / theirs.loop:.2f}" if theirs else "-"
        rows.append(("x".join(map(str, tile[:3])), *tile[3:], ratio, *cells))
    print(columns(("tile", "warps", "stages", "waves", "ratio", *Figures._fields), rows))
    for device in DEVICES:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            worst = process.submit(worst_of_defaults, device, GEMM_SHAPES + MOE_SHAPES).result()
        print(f"\nThe worst of the defaults of {len(GEMM_SHAPES + MOE_SHAPES)} shapes on {device.gfx}.")
        print(columns(("kernel", *Figures._fields), [(name, *found) for name, found in worst.items()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
