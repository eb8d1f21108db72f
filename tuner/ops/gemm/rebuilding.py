"""What to tell a user whose aiter has to compile a module again."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from tuner.aiter.modules import jit_directory
from tuner.aiter.tree import AiterTree
from tuner.core.table import Row
from tuner.ops.family import Unsupported
from tuner.ops.finding import Finding

TUNE_AGAIN = "run tune again"  # for a row of ours, which is deployed only once it has launched
START_ONCE = "start once with env.sh"  # for a row that is deployed as it stands
_UNBUILT = re.compile(r"not present in the compiled registry|not found in .*lookup table")


def rebuild_advice(tree: AiterTree, module: str, then: str = TUNE_AGAIN) -> str:
    """aiter builds a module whose file is missing, from the table that is active then."""
    return f"delete {jit_directory(tree) / module}.so, then {then}"


def unbuilt_finding(first: Row, count: int, effect: str, advice: str) -> Finding:
    """Returns one warning for all the rows that wait for a module."""
    rows = "this row" if count == 1 else f"this and {count - 1:,} more rows"
    return Finding(
        first.origin, f"for {rows}, aiter {effect} until it is rebuilt", advice, is_error=False, is_about_a_build=True
    )


@contextmanager
def explaining_unbuilt(advice: str) -> Iterator[None]:
    """Turns aiter's error about a kernel that its module lacks into one that says what to do."""
    try:
        yield
    except RuntimeError as error:
        if not _UNBUILT.search(str(error)):
            raise
        raise Unsupported(f"aiter was built without the row's kernel; {advice}") from error
