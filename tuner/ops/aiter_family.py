from collections.abc import Iterable
from fnmatch import fnmatchcase

from tuner.aiter.tree import AiterTree
from tuner.candidate import Value
from tuner.ops.family import Family, ShapeType


class AiterFamily(Family[ShapeType]):
    """Kernels that come with aiter."""

    in_aiter = True

    def unavailable(self) -> str | None:
        if self.machine.device.gfx != "gfx950":
            return f"needs a gfx950 GPU, and this is {self.machine.device.gfx}"
        return self._aiter_fault()

    def _aiter_fault(self) -> str | None:
        if self.machine.aiter is None:
            return "needs AMD's aiter, which is not installed (PyPI's aiter is an unrelated package)"
        return self.machine.aiter_fault or None

    @property
    def tree(self) -> AiterTree:
        assert self.machine.aiter
        return self.machine.aiter


def matches(name: str, patterns: Iterable[Value]) -> bool:
    return any(fnmatchcase(name, str(pattern)) for pattern in patterns)
