"""The tiles that a candidate's parameters and kernel names describe, and its short name in the terminal."""

import re
from functools import cache

from tuner.core.candidate import Candidate

DIMENSIONS = re.compile(r"(?<![\dx])(?![01]x)\d+(?:x\d+)+")  # not a block of scales, such as 1x32
_TILE_PARAMETER = re.compile(r"block_(?:size_)?([mnk])([12]?)", re.IGNORECASE)
SPLIT_PARAMETERS = ("SPLIT_K", "NUM_KSPLIT", "ksplit", "splitK")
_SPLIT_IN_NAME = re.compile(r"_kb(\d+)")
# In these families splitK is the number of slices. In CK's and in a4w4's it is that number's log2.
_COUNTS_SLICES = re.compile(r"aiter_\w+_(asm|opus|flydsl)")
_UNKNOWN_TILE = 128
Tile = tuple[int, int, int, int]  # M, N, K and the split count
_K_TILE = re.compile(r"block_(size_)?k\d?", re.IGNORECASE)
_LONGEST = 20


def tiles(candidate: Candidate) -> tuple[Tile, Tile]:
    """Returns a tile for each of two stages. An operation of one stage ignores the second."""
    stages = [dict.fromkeys("mnk", _UNKNOWN_TILE) | {"splits": 1} for _ in range(2)]
    for name, value in candidate.params:
        own = stages[name.endswith("2")]
        if isinstance(value, str):
            own |= _tile_in_name(value)
        elif match := _TILE_PARAMETER.fullmatch(name):
            for stage in [own] if match[2] else stages:
                stage[match[1].lower()] = max(value, 1)
        elif name in SPLIT_PARAMETERS:
            is_log2 = name == "splitK" and not _COUNTS_SLICES.fullmatch(candidate.family)
            own["splits"] = max(own["splits"], 2 ** min(value, 16) if is_log2 else value)
    first, second = ((stage["m"], stage["n"], stage["k"], stage["splits"]) for stage in stages)
    return first, second


@cache
def _tile_in_name(name: str) -> dict[str, int]:
    """aiter's names hold MxN, MxNxK, or threads x MxNxK."""
    dimensions, splits = DIMENSIONS.search(name), _SPLIT_IN_NAME.search(name)
    sizes = [max(int(size), 1) for size in dimensions[0].split("x")][-3:] if dimensions else []
    return dict(zip("mnk", sizes, strict=False)) | ({"splits": max(int(splits[1]), 1)} if splits else {})


def short_name(candidate: Candidate) -> str:
    """Returns the family, the tile of each stage, and the split count: "aiter_asm 256x256 split 2"."""
    if not candidate.params:
        return f"{candidate.family} default"
    stages = tiles(candidate)
    count = sum(bool(_K_TILE.fullmatch(name)) for name, _ in candidate.params)
    texts = [value for _, value in candidate.params if isinstance(value, str)]
    words = [f"{m}x{n}x{k}" for m, n, k, _ in stages[:count]]
    words = words or [match[0] for match in map(DIMENSIONS.search, texts) if match]
    shown = " + ".join(words) or " ".join(dict.fromkeys(str(value) for _, value in candidate.params))[:_LONGEST]
    splits = stages[0][3]
    return f"{candidate.family} {shown} split {splits}" if splits > 1 else f"{candidate.family} {shown}"
