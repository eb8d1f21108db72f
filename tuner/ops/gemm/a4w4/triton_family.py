from functools import partial

from tuner.core.candidate import Candidate
from tuner.core.shape import next_power_of_two
from tuner.ops import triton_limits as limits
from tuner.ops.family import Family, Launcher, Space, grid
from tuner.ops.gemm.a4w4.table import A4W4_TABLE, A4w4Shape

_ALLOWED: Space = {
    "BLOCK_M": limits.TILES_M,
    "BLOCK_N": limits.TILES_N,
    "BLOCK_K": limits.TILES_K,
    "SPLIT_K": limits.SPLITS,
    "FUSE_QUANT": (0, 1),
    "DOT_SCALED": (0, 1),
    "num_warps": limits.WARPS,
    "num_stages": limits.STAGES,
    **limits.HINTS,
}


class TritonGemm(Family[A4w4Shape]):
    """This is our own GEMM."""

    name = "triton_gemm"
    table = A4W4_TABLE
    parameters = tuple(_ALLOWED)
    allowed = _ALLOWED
    optional = tuple(limits.HINTS)
    compiles = True
    may_spill = False

    def candidates(self, shape: A4w4Shape, space: Space) -> list[Candidate]:
        sizes = {"BLOCK_M": shape.m, "BLOCK_N": shape.n, "BLOCK_K": shape.k}
        space = {**space, **{key: limits.useful_tiles(space[key], size) for key, size in sizes.items()}}
        tiles, hints = limits.split_hints(space)
        is_worth = partial(limits.is_worth_compiling, self.machine.device)
        return [
            Candidate.of(self.name, {**p, **hint})
            for p in grid(tiles)
            if limits.splits_exactly(shape.k, p["BLOCK_K"], p["SPLIT_K"])
            and limits.partials_are_affordable(shape.m * shape.n, p["SPLIT_K"])
            for hint in hints
            if is_worth(
                (p["BLOCK_M"], p["BLOCK_N"], p["BLOCK_K"]), p["num_warps"], p["DOT_SCALED"], hint, p["FUSE_QUANT"]
            )
        ]

    def default(self, shape: A4w4Shape) -> Candidate:
        device = self.machine.device
        block_m = min(max(next_power_of_two(shape.m), 16), 64)
        block_n = 64 if shape.m <= 64 else limits.widest_default(device)
        warps = block_n // 16
        if limits.has_fp4_units(device):
            warps = 2 if block_m == 32 else 4  # among four, the scales of 32 rows would pass through LDS as bytes
        tiles = -(-shape.m // block_m) * -(-shape.n // block_n)
        wanted = max(min(2 * device.cu_num // tiles, shape.k // 1024, 16) * (2 * tiles <= device.cu_num), 1)
        return Candidate.of(
            self.name,
            {
                "BLOCK_M": block_m,
                "BLOCK_N": block_n,
                "BLOCK_K": 256,
                "SPLIT_K": max(s for s in range(1, wanted + 1) if limits.splits_exactly(shape.k, 256, s)),
                "FUSE_QUANT": int(shape.m <= 16),
                "DOT_SCALED": int(limits.has_fp4_units(device)),
                "num_warps": warps,
                "num_stages": limits.default_stages(device),
                **limits.default_hints(device),
            },
        )

    def bind(self, shape: A4w4Shape, candidate: Candidate) -> Launcher:
        from tuner.kernels.gemm import GemmConfig, gemm
        from tuner.kernels.launch import group_hints
        from tuner.kernels.quantise import quantise_activations

        config = GemmConfig(**group_hints(candidate.values()))
        quantise = None if config.FUSE_QUANT else partial(quantise_activations, scaled=bool(config.DOT_SCALED))
        return Launcher(partial(gemm, config=config), (("triton",),), quantise)
