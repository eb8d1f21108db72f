"""The kernels that are known to fail in a server. known_faults.toml lists them, and explains its fields."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import tomli
from packaging.version import Version

_Cells = Mapping[str, str]
Conditions = Mapping[str, Any]  # by column


@dataclass(frozen=True, eq=False)
class KnownFault:
    harm: str
    source: str
    tables: Sequence[str]
    gfx: Sequence[str]
    rows: Sequence[Conditions]
    since: str = ""
    before: str = ""
    cure: Sequence[str] = ()
    sign: Sequence[str] = ()
    is_tuned: bool = False

    def is_in_aiter(self, release: Version | None, texts: Callable[[str], Mapping[str, str]]) -> bool:
        """An aiter that records no release is taken for a recent one."""
        if self.cure and any(self.cure[1] in text for text in texts(self.cure[0]).values()):
            return False
        if self.sign and (files := texts(self.sign[0])) and not any(self.sign[1] in text for text in files.values()):
            return False
        if release is None:
            return not self.before
        return release >= Version(self.since or "0") and not (self.before and release >= Version(self.before))

    def __str__(self) -> str:
        releases = [f"{word} v{bound}" for word, bound in (("from", self.since), ("before", self.before)) if bound]
        return f"{self.harm} (in aiter {' and '.join(releases)})" if releases else self.harm


@cache
def known_faults() -> tuple[KnownFault, ...]:
    entries = tomli.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))["fault"]
    return tuple(KnownFault(**entry) for entry in entries)


def holds(conditions: Conditions, cells: _Cells) -> bool:
    for column, condition in conditions.items():
        cell = cells.get(column, "")
        if not (_matches(condition, cell) if isinstance(condition, str) else _is_within(condition, cell, cells)):
            return False
    return True


@lru_cache(maxsize=16384)
def _matches(pattern: str, cell: str) -> bool:
    return re.fullmatch(pattern, cell) is not None


def _is_within(bounds: Mapping[str, Any], cell: str, cells: _Cells) -> bool:
    try:
        number = int(cell) // int(cells[bounds["per"]]) if "per" in bounds else int(cell)
    except (KeyError, ValueError, ZeroDivisionError):
        return False
    if "no_multiple_of" in bounds and number % bounds["no_multiple_of"] == 0:
        return False
    return bool(bounds.get("at_least", number) <= number <= bounds.get("at_most", number))
