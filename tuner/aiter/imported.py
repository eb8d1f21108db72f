"""The state of an aiter that this process has imported."""

import re
import sys
from importlib import import_module
from importlib.util import find_spec

_LOOKUP = re.compile("config|cfg", re.IGNORECASE)


def module_name(file: str) -> str:
    return file.removesuffix(".py").replace("/", ".")


def forget_table_paths() -> None:
    """Makes aiter read its AITER_CONFIG_* variables again."""
    if core := sys.modules.get("aiter.jit.core"):
        type(core.AITER_CONFIGS).get_config_file.cache_clear()


def forget_rows(loader: str) -> None:
    """Makes one of aiter's files read its table again.

    Its other caches stay, since they hold buffers that captured graphs use.
    """
    namespace = vars(sys.modules[module_name(loader)]) if module_name(loader) in sys.modules else {}
    for name, value in list(namespace.items()):
        if _LOOKUP.search(name) and callable(value) and not isinstance(value, type):
            getattr(value, "cache_clear", lambda: None)()
            attributes = getattr(value, "__dict__", {})
            for attribute in [key for key, held in attributes.items() if isinstance(held, dict) and key[0] != "_"]:
                del attributes[attribute]
        elif isinstance(value, dict) and value and all(str(key).endswith(".csv") for key in value):
            value.clear()
    if "cfg_2stages" in namespace:
        namespace["cfg_2stages"] = None
        if parts := sys.modules.get("aiter.moev2.dispatch.tuned"):
            parts.clear_cache()


def has_flydsl() -> bool:
    """Tells whether aiter can use the installed FlyDSL. This imports aiter."""
    module = import_module("aiter.fused_moe")
    if hasattr(module, "is_flydsl_available"):
        return bool(module.is_flydsl_available())
    return find_spec("flydsl") is not None  # where it is a required dependency, aiter no longer asks
