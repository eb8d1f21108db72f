"""The lines that aiter's GEMMs log. Several tables are worded alike, so only the file's name tells those apart."""

import re
from functools import lru_cache
from typing import NamedTuple

from tuner.ops.gemm.shape import GemmShape
from tuner.ops.kinds import UNHANDLED, is_newer_name

MARK = "shape is M:"
OTHER_MARKS = ("shape M:", "shape is B:")  # of a hit in the tables that have q_dtype_w, and of the batched tables
_LINE = re.compile(
    r"shape (?:is )?(?P<batch>B:\s*\d+, )?M:\s*(?P<M>\d+), N:\s*(?P<N>\d+), K:\s*(?P<K>\d+)(?P<fields>.*?)"
    r"(?P<result>not found tuned|is tuned|exact miss)(?P<rest>.*)"
)
_FIELD = re.compile(r"\b(dtype|otype|bias|scaleAB|bpreshuffle|q_dtype_w)[=:]\s*'?([\w.]+)")
_FILE = re.compile(r"([^\s/:]+)\.csv")
_STEM = re.compile(r"(?:a4w4_blockscale|bf16|a8w8(?:_blockscale)?(?:_bpreshuffle)?)(?=_tuned_gemm)")
_OURS = re.compile(r"a4w4|a8w8(?:_blockscale)?(?:_bpreshuffle)?(?![a-z\d])")
_FOREIGN = re.compile(r"a16w\d+|a8w4|bf16|fp8|fp16|^tuned_gemm$")
_WITH_Q_DTYPE = ("a8w8", "a8w8_bpreshuffle")
_SIZES_ALONE = ("a4w4", "a8w8_blockscale", "a8w8_blockscale_bpreshuffle")


class GemmLine(NamedTuple):
    """A lookup. `tables` are those that it can be in: several where the file's name does not tell."""

    cells: dict[str, str]
    is_hit: bool
    tables: tuple[str, ...]


@lru_cache(maxsize=1)  # every GEMM asks about the same line in turn
def read_line(text: str) -> GemmLine | None:
    if not (match := _LINE.match(text)):
        return None
    cells = {size: match[size] for size in GemmShape.SIZES}
    cells |= {"outdtype" if name == "otype" else name: value for name, value in _FIELD.findall(match["fields"])}
    tables = ("batched",) if match["batch"] else _tables(cells, match["rest"])
    return GemmLine(cells, match["result"] != "not found tuned", tables)


def _tables(cells: dict[str, str], rest: str) -> tuple[str, ...]:
    if "dtype" in cells:
        return (_newer(rest) or "bf16",)
    if named := _newer(rest) or _named(rest):
        return (named,)
    return _WITH_Q_DTYPE if "q_dtype_w" in cells else _SIZES_ALONE


def _file_names(text: str) -> list[str]:
    return [name.lower() for name in _FILE.findall(text)]


@lru_cache(maxsize=256)
def _newer(rest: str) -> str | None:
    """The table that the line names, if it is none of those that we handle."""
    for name in _file_names(rest):
        if any(kind.stem in name for kind in UNHANDLED) or (is_newer_name(name) and not _STEM.search(name)):
            return name.partition("_tuned")[0]
    return None


@lru_cache(maxsize=256)
def _named(rest: str) -> str | None:
    if "CKGEMM or asmGEMM" in rest:
        return "a4w4"
    names = _file_names(rest)
    for pattern in (_STEM, _OURS, _FOREIGN):
        if found := next(filter(None, map(pattern.search, names)), None):
            return found[0].removesuffix("_blockscale") if "a4w4" in found[0] else found[0]
    return "a4w4" if "f4gemm" in rest or any("fp4" in name for name in names) else None
