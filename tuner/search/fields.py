"""A candidate as numbers: its parameters, and the fields of its kernel names."""

import math
import re
from functools import cache

from tuner.candidate import Candidate

_TOKEN = re.compile(r"([A-Za-z]*)(\d+(?:x\d+)*)([A-Za-z]*)")


def fields(candidate: Candidate) -> dict[str, float]:
    """A field that a candidate lacks counts as zero."""
    found = {f"family={candidate.family}": 1.0}
    for name, value in candidate.params:
        found |= {name: _scaled(value)} if isinstance(value, int) else _name_fields(name, value)
    return found


@cache
def _name_fields(parameter: str, name: str) -> dict[str, float]:
    """In "moe1_t32x128_w3_go" these are moe, t (twice), w and go."""
    found: dict[str, float] = {}
    for token in name.split("_"):
        match = _TOKEN.fullmatch(token)
        numbers = [int(number) for number in match[2].split("x")] if match else [0]
        label = f"{parameter}:{match[1]}#{len(numbers)}{match[3]}" if match else f"{parameter}:{token}"
        while f"{label}0" in found:
            label += "'"
        found |= {f"{label}{index}": _scaled(number) for index, number in enumerate(numbers)}
    return found


def _scaled(value: int) -> float:
    return 1 + math.log2(1 + max(value, 0))


def stage_kernels(candidate: Candidate) -> tuple[Candidate, Candidate]:
    """The parts that are compiled apart. A parameter whose name ends in 1 or 2 belongs to that stage alone."""
    first, second = (tuple(pair for pair in candidate.params if not pair[0].endswith(other)) for other in "21")
    return Candidate(candidate.family, first), Candidate(candidate.family, second)
