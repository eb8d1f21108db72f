"""The stage kernels that an aiter tree holds for SiLU with FP4 activations and weights."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from tuner.aiter.definitions import load_definitions
from tuner.aiter.tree import AiterTree
from tuner.ops.moe.shape import MOE_OP, MoeShape
from tuner.tables.table import Row

# Stands for both kernels of the ksplit path, where aiter ignores the names but fails on blank ones.
CKTILE = "cktile"
FLYDSL_OFF = {"AITER_FLYDSL_FORCE": "0"}
_CK = "csrc/ck_gemm_moe_2stages_codegen/gemm_moe_ck2stages_common.py"
_FLYDSL = "aiter/ops/flydsl/moe_kernels.py"
_MXMOE = "aiter/ops/flydsl/mxfp4_gemm{stage}_kernels.py"
_FP4 = ("fp4", "fp4", "bf16")


@dataclass(frozen=True)
class StageKernel:
    name: str
    stage: int
    kind: str  # ck, flydsl, flydsl_layout or flydsl_mxmoe
    block_m: int  # the only block_m that it may run with
    n_multiple: int = 1  # of inter_dim in stage 1, of model_dim in stage 2
    k_multiple: int = 1  # of model_dim in stage 1, of inter_dim in stage 2
    requantises: bool = False  # a stage 1 whose output is FP4 already
    splits: bool = False
    is_lossy: bool = False  # it rounds each expert's output to FP4, which is another op than the one we tune

    def fits(self, model_dim: int, inter_dim: int) -> bool:
        n, k = (inter_dim, model_dim) if self.stage == 1 else (model_dim, inter_dim)
        return n % self.n_multiple == 0 and k % self.k_multiple == 0


def can_follow(first: StageKernel, second: StageKernel) -> bool:
    """Whether the second stage reads the layout that the first writes."""
    if first.block_m != second.block_m or second.is_lossy:
        return False
    if second.kind == "flydsl_layout":
        return first.requantises and not first.splits
    return (first.kind == "flydsl_mxmoe") == (second.kind == "flydsl_mxmoe")


def forces_flydsl(tree: AiterTree | None) -> bool:
    """Whether this aiter, or else a current one, swaps a CK or CKTile row for FlyDSL unless AITER_FLYDSL_FORCE=0."""
    return tree is None or tree.mentions(MOE_OP, "AITER_FLYDSL_FORCE")


def needs_flydsl_off(row: Row) -> bool:
    """Whether an aiter that forces FlyDSL would log this row and then run something else."""
    shape, cells = row.key.shape, row.cells
    return (
        isinstance(shape, MoeShape)
        and not shape.unsupported()
        and row.key.gfx == "gfx950"
        and not row.key.fallback
        and cells.get("run_1stage", "0") == "0"
        and not any(cells[name].startswith("flydsl_") for name in ("kernelName1", "kernelName2"))
    )


@cache
def stage_kernels(tree: AiterTree) -> dict[str, StageKernel]:
    return {kernel.name: kernel for kernel in (*_ck(tree), *_flydsl(tree), *_mxmoe(tree))}


def _ck(tree: AiterTree) -> Iterator[StageKernel]:
    if not tree.path(_CK).is_file():
        return
    lists = load_definitions(
        tree.path(_CK), ["get_gemm1_kernels_list", "get_gemm2_kernels_list"], {"get_gfx": lambda: "gfx950"}
    )
    per_1x32 = ("FP4X2", "FP4X2", "B16", False, 3)
    _, first = lists["get_gemm1_kernels_list"](*per_1x32, "silu", False, True)
    _, second = lists["get_gemm2_kernels_list"](*per_1x32, True, True)
    for stage, kernels in ((1, first), (2, second)):
        yield from (StageKernel(kernel.name, stage, "ck", kernel.MPerBlock) for kernel in kernels.values())


def _flydsl(tree: AiterTree) -> Iterator[StageKernel]:
    if not tree.path(_FLYDSL).is_file():
        return
    names = ("get_flydsl_stage1_kernels", "get_flydsl_stage2_kernels", "get_flydsl_stage2_v2_kernels")
    found = load_definitions(tree.path(_FLYDSL), [*names, "_SUFFIX_RE"])
    stage1, stage2, layout = (found.get(name) for name in names)
    suffixes = found["_SUFFIX_RE"].groupindex if "_SUFFIX_RE" in found else {}

    if stage1 and tree.mentions(MOE_OP, "_flydsl_stage1_wrapper"):
        fused = next((f"_{suffix}" for suffix in ("fp4", "fq") if suffix in suffixes), None)
        for name, p in stage1(*_FP4).items():
            splits = p.get("k_batch", 1) > 1
            tiles = (p["tile_m"], p["tile_n"], p["tile_k"] * p.get("k_batch", 1) * p.get("k_wave", 1))
            if not splits:  # a split kernel finishes only through its requantising epilogue
                yield StageKernel(name, 1, "flydsl", *tiles)
            if fused:
                yield StageKernel(name + fused, 1, "flydsl", *tiles, requantises=True, splits=splits)
    for name, p in stage2(*_FP4).items() if stage2 else ():
        yield _second(name, "flydsl", p["tile_m"], p)
        if "sbm" in suffixes:
            yield _second(f"{name}_sbm{2 * p['tile_m']}", "flydsl", 2 * p["tile_m"], p)
    for block_m in (16, 32, 64, 128):
        for name, p in layout(*_FP4, block_m).items() if layout else ():
            yield _second(name, "flydsl_layout", block_m, p)


def _second(name: str, kind: str, block_m: int, params: Mapping[str, Any]) -> StageKernel:
    return StageKernel(name, 2, kind, block_m, params["tile_n"], params["tile_k"])


def _mxmoe(tree: AiterTree) -> Iterator[StageKernel]:
    if not tree.mentions(MOE_OP, "_is_mxfp4_kname"):
        return
    first, second = (
        sorted(load_definitions(tree.path(_MXMOE.format(stage=stage)), ["_SUPPORTED"])["_SUPPORTED"])
        for stage in (1, 2)
    )
    for block_m, non_temporal, inline_quant in first:
        flags = ("_f16in" if inline_quant else "") + ("_nt" if non_temporal else "")
        name = f"flydsl_mxmoe_g1_a4w4_{block_m}x256x256{flags}"
        yield StageKernel(name, 1, "flydsl_mxmoe", block_m, 128, 256, requantises=True)
    for block_m, non_temporal, epilogue in second:
        endings = {
            "atomic": "_atomic_nt" if non_temporal else "_atomic",
            "nonatomic": "",
            "nonatomic_cshuffle": "_cshuffle",
        }
        name = f"flydsl_mxmoe_g2_a4w4_{block_m}x256x256{endings.get(epilogue, '_f4out')}"
        yield StageKernel(name, 2, "flydsl_mxmoe", block_m, 256, 256, is_lossy=epilogue not in endings)
