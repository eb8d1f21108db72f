"""A candidate as numbers: its parameters, the fields of its kernel names, and the tiles that these describe."""

import math
import re
from functools import cache

from tuner.candidate import Candidate

_TOKEN = re.compile(r"([A-Za-z]*)(\d+(?:x\d+)*)([A-Za-z]*)")
_DIMENSIONS = re.compile(r"\d+(?:x\d+)+")
_TILE_PARAMETER = re.compile(r"block_(?:size_)?([mnk])([12]?)", re.IGNORECASE)
_SPLIT_PARAMETERS = ("SPLIT_K", "NUM_KSPLIT", "ksplit")
_SPLIT_IN_NAME = re.compile(r"_kb(\d+)")
_UNKNOWN_TILE = 128

Tile = tuple[int, int, int, int]  # M, N, K and the split count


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


def tiles(candidate: Candidate) -> tuple[Tile, Tile]:
    """One for each stage; a GEMM's second means nothing."""
    stages = [dict.fromkeys("mnk", _UNKNOWN_TILE) | {"splits": 1} for _ in range(2)]
    for name, value in candidate.params:
        own = stages[name.endswith("2")]
        if isinstance(value, str):
            own |= _tile_in_name(value)
        elif match := _TILE_PARAMETER.fullmatch(name):
            for stage in [own] if match[2] else stages:
                stage[match[1].lower()] = max(value, 1)
        elif name in (*_SPLIT_PARAMETERS, "splitK"):
            own["splits"] = max(own["splits"], 2 ** min(value, 16) if name == "splitK" else value)
    first, second = ((stage["m"], stage["n"], stage["k"], stage["splits"]) for stage in stages)
    return first, second


@cache
def _tile_in_name(name: str) -> dict[str, int]:
    """aiter's names hold MxN, MxNxK, or threads x MxNxK."""
    dimensions, splits = _DIMENSIONS.search(name), _SPLIT_IN_NAME.search(name)
    sizes = [max(int(size), 1) for size in dimensions[0].split("x")][-3:] if dimensions else []
    return dict(zip("mnk", sizes, strict=False)) | ({"splits": max(int(splits[1]), 1)} if splits else {})
