"""What to tell a user whose aiter has to compile a module again."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.ops.family import Unsupported
from tuner.ops.finding import Finding
from tuner.tables.table import Row

_UNBUILT = re.compile(r"not present in the compiled registry|not found in .*lookup table")


def jit_directory(tree: AiterTree) -> Path:
    """Where aiter keeps its compiled modules."""
    return Path(os.environ.get("AITER_JIT_DIR") or tree.path("aiter/jit"))


def rebuild_advice(tree: AiterTree, module: str) -> str:
    """aiter builds a module whose file is missing, from the table that is active then."""
    return f"delete {jit_directory(tree) / module}.so, then start once with env.sh"


def unbuilt_finding(first: Row, count: int, effect: str, advice: str) -> Finding:
    """One warning for all the rows that wait for a module."""
    rows = "this row" if count == 1 else f"this and {count - 1:,} more rows"
    return Finding(first.origin, f"for {rows}, aiter {effect} until it is rebuilt", advice, is_error=False)


@contextmanager
def explaining_unbuilt(advice: str) -> Iterator[None]:
    """Turns aiter's error about a kernel that its module lacks into one that says what to do."""
    try:
        yield
    except RuntimeError as error:
        if not _UNBUILT.search(str(error)):
            raise
        raise Unsupported(f"aiter was built without the row's kernel; {advice}") from error
