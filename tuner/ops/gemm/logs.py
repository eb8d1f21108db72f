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
_WITH_Q_DTYPE = ("a8w8", "a8w8_bpreshuffle")
_BLOCK_SCALED = ("a8w8_blockscale", "a8w8_blockscale_bpreshuffle")
_SIZES_ALONE = ("a4w4", *_BLOCK_SCALED)
HANDLED = ("bf16", *_WITH_Q_DTYPE, *_SIZES_ALONE)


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
    if match["batch"]:
        tables: tuple[str, ...] = ("batched",)
    elif "dtype" in cells:
        tables = _tables(("bf16",), match["rest"])
    else:
        tables = _tables(_WITH_Q_DTYPE if "q_dtype_w" in cells else _SIZES_ALONE, match["rest"])
    return GemmLine(cells, match["result"] != "not found tuned", tables)


@lru_cache(maxsize=256)
def _tables(worded_so: tuple[str, ...], rest: str) -> tuple[str, ...]:
    """Of the tables whose lines are `worded_so`, those that the end of the line leaves possible; or else another."""
    name = next(iter(_FILE.findall(rest)), "").lower()
    if any(kind.stem in name for kind in UNHANDLED) or (is_newer_name(name) and not _STEM.search(name)):
        return (name.partition("_tuned")[0],)
    if stem := _STEM.search(name):
        table = stem[0].replace("a4w4_blockscale", "a4w4")
        if table in worded_so:
            return (table,)
        if worded_so == _SIZES_ALONE:  # from a release that did not log the rest of the key
            return (f"{table} without its types",)
    if worded_so == _SIZES_ALONE and (re.search("a4w4|fp4", name) or re.search("CKGEMM or asmGEMM|f4gemm", rest)):
        return ("a4w4",)
    if worded_so == _SIZES_ALONE and re.search("a8w8|fp8", name):
        worded_so = _BLOCK_SCALED
    return worded_so[-1:] if "bpreshuffle" in name and "a4w4" not in worded_so else worded_so
