"""What to tell a user about rows whose kernels the installed modules of aiter's lack."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from tuner.aiter.modules import FoundBy, Module
from tuner.core.table import Row
from tuner.ops.family import Unsupported
from tuner.ops.finding import Finding

BUILD = "tune the shape into this directory, which builds the module"
_UNBUILT = re.compile(r"not present in the compiled registry|not found in .*lookup table")


def unbuilt_finding(first: Row, count: int, module: Module) -> Finding:
    """Returns one warning for all the rows that wait for a module."""
    rows = "this row" if count == 1 else f"this and {count - 1:,} more rows"
    effect = "silently runs another kernel" if module.found_by is FoundBy.SHAPE else "raises an error"
    cause = f"for {rows}, aiter {effect} until its {module.pattern} is rebuilt"
    return Finding(first.origin, cause, BUILD, is_error=False, unbuilt_module=module.pattern)


@contextmanager
def explaining_unbuilt() -> Iterator[None]:
    """Turns aiter's error about a kernel that its module lacks into one that says what to do."""
    try:
        yield
    except RuntimeError as error:
        if not _UNBUILT.search(str(error)):
            raise
        raise Unsupported(f"aiter was built without the row's kernel; {BUILD}") from error
