"""What to tell a user about rows whose kernels the installed modules of aiter's lack."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import filterfalse

from tuner.aiter.modules import FoundBy, Module
from tuner.aiter.tree import AiterTree
from tuner.core.table import Row
from tuner.ops.family import TableFamily, Unsupported
from tuner.ops.finding import Finding

BUILD = "tune the shape into this directory, which builds the module"
_UNBUILT = re.compile(r"not present in the compiled registry|not found in .*lookup table")


class Unbuilt:
    """Collects the rows of a table that wait for a module, for one warning about each module."""

    def __init__(self, tree: AiterTree | None) -> None:
        self._is_held = lru_cache(maxsize=4096)(lambda module: not tree or module.is_held(tree))
        self._waiting: dict[str, list[tuple[Row, Module]]] = {}

    def note(self, row: Row, family: TableFamily) -> None:
        for module in filterfalse(self._is_held, family.modules_for(row)):
            self._waiting.setdefault(module.pattern, []).append((row, module))

    def findings(self) -> Iterator[Finding]:
        for (first, module), *rest in self._waiting.values():
            rows = f"this and {len(rest):,} more rows" if rest else "this row"
            effect = "silently runs another kernel" if module.found_by is FoundBy.SHAPE else "raises an error"
            cause = f"for {rows}, aiter {effect} until its {module.pattern} is rebuilt"
            yield Finding(first.origin, cause, BUILD, is_error=False, unbuilt_module=module.pattern)


@contextmanager
def explaining_unbuilt() -> Iterator[None]:
    """Turns aiter's error about a kernel that its module lacks into one that says what to do."""
    try:
        yield
    except RuntimeError as error:
        if not _UNBUILT.search(str(error)):
            raise
        raise Unsupported(f"aiter was built without the row's kernel; {BUILD}") from error
