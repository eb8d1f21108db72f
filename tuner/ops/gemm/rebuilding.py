"""What to tell a user whose aiter has to compile a module again."""

import os
from pathlib import Path

from tuner.aiter.tree import AiterTree


def jit_directory(tree: AiterTree) -> Path:
    """Where aiter keeps its compiled modules."""
    return Path(os.environ.get("AITER_JIT_DIR") or tree.path("aiter/jit"))


def rebuild_advice(tree: AiterTree, module: str) -> str:
    """aiter builds a module whose file is missing, from the table that is active then."""
    return f"delete {jit_directory(tree) / module}.so, then start once with env.sh"
