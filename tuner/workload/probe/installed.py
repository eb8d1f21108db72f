"""Finds an engine and aiter in this Python, without importing them."""

from importlib import metadata
from importlib.util import find_spec
from pathlib import Path


def described(engine: str) -> dict[str, str]:
    version = next((found.version for found in metadata.distributions(name=engine)), "source")
    return {"engine": engine, "version": version, "engine_root": _root(engine), "aiter_root": _root("aiter")}


def _root(package: str) -> str:
    spec = find_spec(package)
    return str(Path(spec.origin).parents[1]) if spec and spec.origin else ""
