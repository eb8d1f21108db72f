"""Tuned rows for aiter's fused MoE, written by aiter-tuner. Call apply(), before or after aiter's first call.

This needs only aiter, so it can be pasted into a program.
"""

import functools
import importlib
import os
from typing import Any

# aiter's key, its choice of kernels, and whether that is a CK pair which aiter would replace with FlyDSL kernels.
CFG_2STAGES_ROWS: list[tuple[tuple[object, ...], dict[str, object], bool]] = [
    (('sm90', 132, 16, 7168, 256, 257, 9, 'ActivationType.Silu', 'torch.bfloat16', 'torch.float4_e2m1fn_x2', 'torch.float4_e2m1fn_x2', 'QuantType.per_1x32', 1, 0), {'block_m': 16, 'kernelName1': 'triton_moe/BLOCK_K1=256/BLOCK_K2=256/BLOCK_N1=64/BLOCK_N2=64/DOT_SCALED=0/TILES2=16/block_m=16/ksplit=1/num_stages1=3/num_stages2=3/num_warps1=4/num_warps2=4', 'kernelName2': 'triton_moe', 'ksplit': 1, 'run_1stage': 0}, False),
    (('sm90', 132, 128, 7168, 256, 257, 9, 'ActivationType.Silu', 'torch.bfloat16', 'torch.float4_e2m1fn_x2', 'torch.float4_e2m1fn_x2', 'QuantType.per_1x32', 1, 0), {'block_m': 16, 'kernelName1': 'triton_moe/BLOCK_K1=256/BLOCK_K2=256/BLOCK_N1=64/BLOCK_N2=64/DOT_SCALED=0/TILES2=16/block_m=16/ksplit=1/num_stages1=3/num_stages2=3/num_warps1=4/num_warps2=4', 'kernelName2': 'triton_moe', 'ksplit': 1, 'run_1stage': 0}, False),
    (('sm90', 132, 512, 7168, 256, 257, 9, 'ActivationType.Silu', 'torch.bfloat16', 'torch.float4_e2m1fn_x2', 'torch.float4_e2m1fn_x2', 'QuantType.per_1x32', 1, 0), {'block_m': 32, 'kernelName1': 'triton_moe/BLOCK_K1=256/BLOCK_K2=256/BLOCK_N1=64/BLOCK_N2=64/DOT_SCALED=0/TILES2=16/block_m=32/ksplit=1/num_stages1=3/num_stages2=3/num_warps1=4/num_warps2=4', 'kernelName2': 'triton_moe', 'ksplit': 1, 'run_1stage': 0}, False),
    (('sm90', 132, 16, 7168, 512, 33, 9, 'ActivationType.Silu', 'torch.bfloat16', 'torch.float4_e2m1fn_x2', 'torch.float4_e2m1fn_x2', 'QuantType.per_1x32', 1, 0), {'block_m': 16, 'kernelName1': 'triton_moe/BLOCK_K1=256/BLOCK_K2=512/BLOCK_N1=128/BLOCK_N2=64/DOT_SCALED=0/TILES2=16/block_m=16/ksplit=1/num_stages1=3/num_stages2=3/num_warps1=4/num_warps2=4', 'kernelName2': 'triton_moe', 'ksplit': 1, 'run_1stage': 0}, False),
    (('sm90', 132, 128, 7168, 512, 33, 9, 'ActivationType.Silu', 'torch.bfloat16', 'torch.float4_e2m1fn_x2', 'torch.float4_e2m1fn_x2', 'QuantType.per_1x32', 1, 0), {'block_m': 64, 'kernelName1': 'triton_moe/BLOCK_K1=256/BLOCK_K2=512/BLOCK_N1=128/BLOCK_N2=64/DOT_SCALED=0/TILES2=16/block_m=64/ksplit=2/num_stages1=3/num_stages2=3/num_warps1=8/num_warps2=4', 'kernelName2': 'triton_moe', 'ksplit': 2, 'run_1stage': 0}, False),
    (('sm90', 132, 512, 7168, 512, 33, 9, 'ActivationType.Silu', 'torch.bfloat16', 'torch.float4_e2m1fn_x2', 'torch.float4_e2m1fn_x2', 'QuantType.per_1x32', 1, 0), {'block_m': 64, 'kernelName1': 'triton_moe/BLOCK_K1=256/BLOCK_K2=512/BLOCK_N1=128/BLOCK_N2=64/DOT_SCALED=0/TILES2=16/block_m=64/ksplit=1/num_stages1=2/num_stages2=3/num_warps1=4/num_warps2=4', 'kernelName2': 'triton_moe', 'ksplit': 1, 'run_1stage': 0}, False),
    (('sm90', 132, 512, 7168, 2048, 33, 9, 'ActivationType.Silu', 'torch.bfloat16', 'torch.float4_e2m1fn_x2', 'torch.float4_e2m1fn_x2', 'QuantType.per_1x32', 1, 0), {'block_m': 64, 'kernelName1': 'triton_moe/BLOCK_K1=256/BLOCK_K2=256/BLOCK_N1=128/BLOCK_N2=128/DOT_SCALED=0/TILES2=1/block_m=64/ksplit=1/num_stages1=2/num_stages2=2/num_warps1=4/num_warps2=4', 'kernelName2': 'triton_moe', 'ksplit': 1, 'run_1stage': 0}, False),
]


def apply() -> int:
    """Put this GPU's rows into aiter's table, keep all the others, and return how many went in."""
    torch, aiter, moe = map(importlib.import_module, ("torch", "aiter", "aiter.fused_moe"))
    device = (getattr(moe, "get_gfx_runtime", moe.get_gfx)(), moe.get_cu_num())
    rows = [row for row in CFG_2STAGES_ROWS if row[0][:2] == device]
    if not rows:
        return 0
    if moe.cfg_2stages is None:  # aiter reads its own rows at its first lookup, and only into an unset table
        kind = (aiter.QuantType.No, True, aiter.ActivationType.Silu, False)
        moe.get_2stage_cfgs.__wrapped__(
            1024, 256, 256, 1, 1, torch.bfloat16, torch.bfloat16, torch.bfloat16, *kind, 0, 0
        )

    # The table is one dict or two, its keys begin with gfx or do not, and the activation in them is a
    # string, an enum or a placeholder. Spellings that a release does not look up do no harm.
    tables = moe.cfg_2stages if isinstance(moe.cfg_2stages, tuple) else (moe.cfg_2stages, {})
    for key, choice, _ in reversed(rows):
        name = str(key[7])
        enum = getattr(aiter.ActivationType, name.rpartition(".")[2], name)
        for table, activation in ((tables[0], name), (tables[0], enum), (tables[1], "__ignore__")):
            for start in (0, 1):
                table[(*key[start:7], activation, *key[8:])] = dict(choice)
    moe.get_2stage_cfgs.cache_clear()
    if pairs := {(*key[3:6], choice["kernelName1"], choice["kernelName2"]) for key, choice, is_ck in rows if is_ck}:
        _keep_ck_pairs(moe, pairs)
    return len(rows)


def _keep_ck_pairs(moe: Any, pairs: set[tuple[object, ...]]) -> None:
    """Switches FlyDSL off for the lookups that end in one of these pairs, and for no other.

    With AITER_FLYDSL_FORCE=0, a small batch without a row would go to a kernel that misreads its weights.
    """
    look_up, layers = moe.get_2stage_cfgs.__wrapped__, {pair[:3] for pair in pairs}

    def look_up_without_flydsl(*args: Any, **options: Any) -> Any:
        before = os.environ.get("AITER_FLYDSL_FORCE")
        os.environ["AITER_FLYDSL_FORCE"] = "0"
        try:
            return look_up(*args, **options)
        finally:
            del os.environ["AITER_FLYDSL_FORCE"]
            os.environ.update({} if before is None else {"AITER_FLYDSL_FORCE": before})

    @functools.lru_cache(maxsize=2048)
    def get_2stage_cfgs(*args: Any, **options: Any) -> Any:
        if (layer := args[1:4]) in layers:
            chosen = look_up_without_flydsl(*args, **options)
            names = (getattr(stage, "keywords", {}).get("kernelName") for stage in (chosen.stage1, chosen.stage2))
            if (*layer, *names) in pairs:
                return chosen
        return look_up(*args, **options)

    moe.get_2stage_cfgs = get_2stage_cfgs
