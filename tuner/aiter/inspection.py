import importlib
from importlib.metadata import version

from tuner.aiter.tree import AiterTree


def inspect_aiter(tree: AiterTree) -> tuple[dict[str, str], str]:
    """Import aiter. Returns its version and that of a FlyDSL which it can use, and why it failed if it did."""
    versions = {"aiter": tree.version()}
    try:
        moe = importlib.import_module("aiter.fused_moe")
        if hasattr(moe, "is_flydsl_available") and moe.is_flydsl_available():
            versions["flydsl"] = getattr(importlib.import_module("flydsl"), "__version__", "") or version("flydsl")
    except Exception as error:
        return versions, f"aiter does not import: {type(error).__name__}: {error}"
    return versions, ""
