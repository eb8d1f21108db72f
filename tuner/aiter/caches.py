import sys


def forget_tables() -> None:
    """Make an aiter that is already imported read its variables and tables again."""
    if core := sys.modules.get("aiter.jit.core"):
        type(core.AITER_CONFIGS).get_config_file.cache_clear()
    if gemm := sys.modules.get("aiter.ops.gemm_op_a4w4"):
        vars(gemm.get_GEMM_config).pop("gemm_dict", None)
        gemm.get_GEMM_config.cache_clear()
    if moe := sys.modules.get("aiter.fused_moe"):
        vars(moe)["cfg_2stages"] = None
        moe.get_2stage_cfgs.cache_clear()
