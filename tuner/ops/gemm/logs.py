"""The lines that aiter's GEMMs log. They are worded alike, so only the table's name tells them apart."""

import re
from typing import NamedTuple

from tuner.ops.gemm.shape import GemmShape
from tuner.ops.kinds import is_newer_name

MARK = "shape is M:"
_LINE = re.compile(r"shape is M:\s*(\d+), N:\s*(\d+), K:\s*(\d+)(.*?)(not found tuned config|is tuned on)(.*)")
_TABLE = re.compile(r"([^\s/:]+)\.csv")
_OTHER = re.compile(r"a8w8\w*?(?=_(?:un)?tuned|$)|a16w\d+|a8w4|bf16|fp8|fp16|^tuned_gemm$")


class GemmLine(NamedTuple):
    cells: dict[str, str]
    is_hit: bool
    op: str | None  # None where the table's name does not tell


def read_line(text: str) -> GemmLine | None:
    if not (match := _LINE.match(text)):
        return None
    cells = dict(zip(GemmShape.SIZES, match.groups(), strict=False))
    return GemmLine(cells, match[5] == "is tuned on", _op(match[4], match[6]))


def _op(before: str, after: str) -> str | None:
    if "CKGEMM or asmGEMM" in after:
        return "a4w4"
    names: list[str] = [name.lower() for name in _TABLE.findall(after)]
    if any("a4w4" in name and not is_newer_name(name) for name in names):
        return "a4w4"
    if other := next(filter(None, map(_OTHER.search, names)), None):
        return other[0]
    if newer := next(filter(is_newer_name, names), None):
        return newer.partition("_tuned")[0]
    if "dtype" in before:
        return "bf16"
    return "a4w4" if "f4gemm" in after or any("fp4" in name for name in names) else None
