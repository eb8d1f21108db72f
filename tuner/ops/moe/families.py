"""Our own MoE families: the Triton kernels, and plain torch for the types that those lack."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tuner.core.candidate import Candidate
from tuner.core.shape import Shape, next_power_of_two
from tuner.ops import triton_limits as limits
from tuner.ops.family import Family, Launcher, Space, grid
from tuner.ops.moe.formats import A4W4, A16W4, INTERLEAVE
from tuner.ops.moe.operands import ArgumentNamer
from tuner.ops.moe.shape import MoeShape
from tuner.ops.moe.table import MOE_TABLE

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
    **limits.HINTS,
}


def has_triton_kernels(shape: MoeShape) -> bool:
    """Tells whether it is SiLU or Swiglu on MXFP4 weights, with MXFP4 or bf16 activations. Any call will do."""
    is_ours = not shape.unsupported() and shape.format in (A4W4, A16W4)
    return is_ours and shape.activation in ("Silu", "Swiglu") and not shape.doweight_stage1


class TritonMoe(Family[MoeShape]):
    """This is our own two-stage MoE."""

    name = "triton_moe"
    table = MOE_TABLE
    parameters = tuple(_ALLOWED)
    allowed = _ALLOWED
    optional = tuple(limits.HINTS)
    compiles = True
    may_spill = False

    def does(self, shape: Shape) -> bool:
        return isinstance(shape, MoeShape) and has_triton_kernels(shape)

    def candidates(self, shape: MoeShape, space: Space) -> list[Candidate]:
        sizes = {
            "block_m": shape.token,
            "BLOCK_N1": 2 * shape.inter_dim,
            "BLOCK_K1": shape.model_dim,
            "BLOCK_N2": shape.model_dim,
            "BLOCK_K2": shape.inter_dim,
        }
        space = {**space, **{key: limits.useful_tiles(space[key], size) for key, size in sizes.items()}}
        if shape.format is A16W4:  # FP4 matrix units cannot take bf16 activations
            space["DOT_SCALED"] = [0]
        tiles, hints = limits.split_hints(space)
        is_worth = partial(limits.is_worth_compiling, self.machine.device)
        return [
            Candidate.of(self.name, {**p, **hint})
            for p in grid(tiles)
            if limits.splits_exactly(shape.model_dim, p["BLOCK_K1"], p["ksplit"])
            and (p["TILES2"] == 1 or shape.inter_dim <= p["BLOCK_K2"])
            and (p["TILES2"] - 1) * p["BLOCK_N2"] < shape.model_dim
            and (p["ksplit"] - 1) * shape.token * shape.choices * shape.inter_dim <= 2**23
            for hint in hints
            if is_worth((p["block_m"], p["BLOCK_N1"], p["BLOCK_K1"]), p["num_warps1"], p["DOT_SCALED"], hint)
            and is_worth((p["block_m"], p["BLOCK_N2"], p["BLOCK_K2"]), p["num_warps2"], p["DOT_SCALED"], hint)
        ]

    def default(self, shape: MoeShape) -> Candidate:
        per_expert = math.ceil(shape.token * shape.local_choices / shape.expert)
        block_m = min(max(next_power_of_two(per_expert), 16), 64)
        device = self.machine.device
        block_n1, stages = limits.widest_default(device), limits.default_stages(device)
        is_scaled = limits.has_fp4_units(device) and shape.format is A4W4
        warps1 = 4 if is_scaled else block_n1 // 16
        block_k2 = 512 if 256 < shape.inter_dim <= 512 else 256
        first = {"BLOCK_N1": block_n1, "BLOCK_K1": 256, "num_warps1": warps1, "num_stages1": stages}
        second = {"BLOCK_N2": 64, "BLOCK_K2": block_k2, "num_warps2": 4, "num_stages2": 2}
        return Candidate.of(
            self.name,
            {
                "block_m": block_m,
                "ksplit": 1,
                "TILES2": 8 if shape.inter_dim <= block_k2 else 1,
                "DOT_SCALED": int(is_scaled),
                **first,
                **second,
                **limits.default_hints(device),
            },
        )

    def bind(self, shape: MoeShape, candidate: Candidate) -> Launcher:
        from tuner.kernels.launch import group_hints
        from tuner.kernels.moe import MoeConfig, MoeVariant, fused_moe

        config = MoeConfig(**group_hints(candidate.values()))
        variant = MoeVariant(
            hidden_pad=shape.call.hidden_pad,
            intermediate_pad=shape.call.intermediate_pad,
            swiglu=shape.activation == "Swiglu",
            limit=shape.clamp,
            interleaved=shape.gate_mode == INTERLEAVE,
            rounds=shape.format is A4W4,
        )
        named, rule = ArgumentNamer(shape), shape.format.rules[0]
        run: Callable[..., Any] = partial(fused_moe, variant=variant, config=config)
        return Launcher(lambda *args: run(*named(*args)), ((rule, rule),))


class TorchMoe(Family[MoeShape]):
    """This is plain PyTorch, for the types that our Triton MoE lacks."""

    name = "torch_moe"
    table = MOE_TABLE
    parameters = ("experts_at_once",)
    allowed: Space = {"experts_at_once": range(1, 65)}

    def does(self, shape: Shape) -> bool:
        return isinstance(shape, MoeShape) and not shape.unsupported() and not has_triton_kernels(shape)

    @property
    def is_opt_in(self) -> bool:
        return self.machine.device.is_amd  # no row can name it there, and it beats none of aiter's kernels

    def candidates(self, shape: MoeShape, space: Space) -> list[Candidate]:
        counts = sorted({min(int(count), shape.expert) for count in space["experts_at_once"]})
        return [Candidate.of(self.name, {"experts_at_once": count}) for count in counts]

    def default(self, shape: MoeShape) -> Candidate:
        return Candidate.of(self.name, {"experts_at_once": min(4, shape.expert)})

    def bind(self, shape: MoeShape, candidate: Candidate) -> Launcher:
        from tuner.ops.moe.reference import moe_in_torch

        named, at_once, rule = ArgumentNamer(shape), candidate.integers()["experts_at_once"], shape.format.rules[0]
        return Launcher(lambda *args: moe_in_torch(shape, named(*args), at_once), ((rule, rule),))
