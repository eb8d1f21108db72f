"""The state of an aiter that this process has imported."""

import sys
from importlib import import_module
from importlib.util import find_spec


def forget_table_paths() -> None:
    """Makes aiter read its AITER_CONFIG_* variables again."""
    if core := sys.modules.get("aiter.jit.core"):
        type(core.AITER_CONFIGS).get_config_file.cache_clear()


def has_flydsl() -> bool:
    """Tells whether aiter can use the installed FlyDSL. This imports aiter."""
    module = import_module("aiter.fused_moe")
    if hasattr(module, "is_flydsl_available"):
        return bool(module.is_flydsl_available())
    return find_spec("flydsl") is not None  # where it is a required dependency, aiter no longer asks
