"""A candidate in a few words, for the terminal. The files hold the full name."""

import re

from tuner.candidate import Candidate
from tuner.ops.tiles import DIMENSIONS, tiles

_TILE_PARAMETER = re.compile(r"block_(size_)?k\d?", re.IGNORECASE)
_LONGEST = 20


def short_name(candidate: Candidate) -> str:
    """The family, the tile of each stage, and the split count: "aiter_asm 256x256 split 2"."""
    if not candidate.params:
        return f"{candidate.family} default"
    stages = tiles(candidate)
    count = sum(bool(_TILE_PARAMETER.fullmatch(name)) for name, _ in candidate.params)
    texts = [value for _, value in candidate.params if isinstance(value, str)]
    words = [f"{m}x{n}x{k}" for m, n, k, _ in stages[:count]]
    words = words or [match[0] for match in map(DIMENSIONS.search, texts) if match]
    shown = " + ".join(words) or " ".join(dict.fromkeys(str(value) for _, value in candidate.params))[:_LONGEST]
    splits = stages[0][3]
    return f"{candidate.family} {shown} split {splits}" if splits > 1 else f"{candidate.family} {shown}"
