"""Tuned rows for aiter's fused MoE, written by aiter-tuner. Call apply(), before or after aiter's first call.

This needs only aiter, so it can be pasted into a program.
"""

import importlib
import os

# aiter's key, its choice of kernels, and whether aiter would replace that choice with FlyDSL kernels.
CFG_2STAGES_ROWS: list[tuple[tuple[object, ...], dict[str, object], bool]] = []


def apply() -> int:
    """Put this GPU's rows into aiter's table, keep all the others, and return how many went in."""
    torch, aiter, moe = map(importlib.import_module, ("torch", "aiter", "aiter.fused_moe"))
    device = (getattr(moe, "get_gfx_runtime", moe.get_gfx)(), moe.get_cu_num())
    rows = [row for row in CFG_2STAGES_ROWS if row[0][:2] == device]
    if not rows:
        return 0
    if any(would_be_replaced for _, _, would_be_replaced in rows):
        os.environ["AITER_FLYDSL_FORCE"] = "0"
    if moe.cfg_2stages is None:  # aiter reads its own rows at its first lookup, and only into an unset table
        fp4, kind = torch.float4_e2m1fn_x2, (aiter.QuantType.per_1x32, True, aiter.ActivationType.Silu, False)
        moe.get_2stage_cfgs.__wrapped__(1024, 256, 256, 1, 1, torch.bfloat16, fp4, fp4, *kind, 0, 0)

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
    return len(rows)
