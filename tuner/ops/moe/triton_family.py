from functools import partial

from tuner.candidate import Candidate
from tuner.ops import triton_limits as limits
from tuner.ops.family import Family, Launcher, Space, grid
from tuner.ops.moe.shape import MoeShape
from tuner.ops.moe.table import MOE_TABLE
from tuner.padding import next_power_of_two

_ALLOWED: Space = {
    "block_m": limits.TILES_M,
    "ksplit": limits.SPLITS,
    "BLOCK_N1": limits.TILES_N[2:],  # half of it has to be a whole block of 32
    "BLOCK_K1": limits.TILES_K,
    "num_warps1": limits.WARPS,
    "num_stages1": limits.STAGES,
    "BLOCK_N2": limits.TILES_N,
    "BLOCK_K2": limits.TILES_K,
    "num_warps2": limits.WARPS,
    "num_stages2": limits.STAGES,
    "TILES2": range(1, 65),
    "DOT_SCALED": (0, 1),
}


class TritonMoe(Family[MoeShape]):
    """Our own two-stage MoE."""

    name = "triton_moe"
    table = MOE_TABLE
    parameters = tuple(_ALLOWED)
    allowed = _ALLOWED
    compiles = True

    def candidates(self, shape: MoeShape, space: Space) -> list[Candidate]:
        sizes = {
            "block_m": shape.token,
            "BLOCK_N1": 2 * shape.inter_dim,
            "BLOCK_K1": shape.model_dim,
            "BLOCK_N2": shape.model_dim,
            "BLOCK_K2": shape.inter_dim,
        }
        space = {**space, **{key: limits.useful_tiles(space[key], size) for key, size in sizes.items()}}
        fits = partial(limits.fits_registers, self.machine.device)
        return [
            Candidate.of(self.name, p)
            for p in grid(space)
            if limits.splits_exactly(shape.model_dim, p["BLOCK_K1"], p["ksplit"])
            and (p["TILES2"] == 1 or shape.inter_dim <= p["BLOCK_K2"])
            and (p["TILES2"] - 1) * p["BLOCK_N2"] < shape.model_dim
            and (p["ksplit"] - 1) * shape.token * shape.topk * shape.inter_dim <= 2**23
            and fits(p["block_m"], p["BLOCK_N1"], p["BLOCK_K1"], p["num_warps1"], p["DOT_SCALED"])
            and fits(p["block_m"], p["BLOCK_N2"], p["BLOCK_K2"], p["num_warps2"], p["DOT_SCALED"])
        ]

    def default(self, shape: MoeShape) -> Candidate:
        per_expert = -(-shape.token * shape.topk // shape.expert)
        block_m = min(max(next_power_of_two(per_expert), 16), 64)
        stages = limits.default_stages(self.machine.device)
        block_k2 = 512 if 256 < shape.inter_dim <= 512 else 256
        first = {"BLOCK_N1": 128, "BLOCK_K1": 256, "num_warps1": 8, "num_stages1": stages}
        second = {"BLOCK_N2": 64, "BLOCK_K2": block_k2, "num_warps2": 4, "num_stages2": 2}
        return Candidate.of(
            self.name,
            {
                "block_m": block_m,
                "ksplit": 1,
                "TILES2": 8 if shape.inter_dim <= block_k2 else 1,
                "DOT_SCALED": int(limits.has_fp4_units(self.machine.device)),
                **first,
                **second,
            },
        )

    def bind(self, shape: MoeShape, candidate: Candidate) -> Launcher:
        from tuner.kernels.moe import MoeConfig, fused_moe

        return Launcher(partial(fused_moe, config=MoeConfig(**candidate.integers())), (("triton", "triton"),))
