from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import ClassVar

from tuner.aiter.tree import AiterTree
from tuner.candidate import Value
from tuner.ops.family import Family, ShapeType


class AiterFamily(Family[ShapeType]):
    """Kernels that come with aiter."""

    in_aiter = True
    devices: ClassVar[tuple[str, ...]] = ("gfx950",)  # for which aiter has these kernels

    def unavailable(self) -> str | None:
        if self.machine.device.gfx not in self.devices:
            return f"needs a {' or '.join(self.devices)} GPU, and this is {self.machine.device.gfx}"
        return self._aiter_fault()

    def _aiter_fault(self) -> str | None:
        if self.machine.aiter is None:
            return "needs AMD's aiter, which is not installed (PyPI's aiter is an unrelated package)"
        return self.machine.aiter_fault or super().unavailable()

    @property
    def tree(self) -> AiterTree:
        assert self.machine.aiter
        return self.machine.aiter


def matches(name: str, patterns: Iterable[Value]) -> bool:
    return any(fnmatchcase(name, str(pattern)) for pattern in patterns)
