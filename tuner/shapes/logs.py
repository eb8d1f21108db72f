"""The shapes that aiter logs inside vLLM, SGLang or any other program."""

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from io import BufferedIOBase
from pathlib import Path

from tuner.errors import InputError
from tuner.shapes import GemmShape, MoeShape, Shape, shape_from_sizes
from tuner.shapes.moe import FP4
from tuner.shapes.reading import Reading, Request

MAX_SHAPES = 200_000
_CHUNK = 2**23
_LONGEST_LINE = 2**16
_MARKS = (re.compile(rb"shape is M:[^\n\r]{1,2000}"), re.compile(rb"\[fused_moe\] [^\n\r]{1,2000}"))
_GEMM = re.compile(r"shape is M:\s*(\d+), N:\s*(\d+), K:\s*(\d+)(.*?)(not found tuned config|is tuned on)(.*)")
_MOE = re.compile(
    r"\[fused_moe\] (using \dstage(?: xbf16)? default|using \dstage|no tuned FlyDSL config)"
    r".*? for \((?:'gfx\w+', )?\d+, ([^()]*)\)"
)
_TABLE = re.compile(r"([^\s/:]+)\.csv")
_OTHER_GEMM = re.compile(r"a8w8\w*?(?=_(?:un)?tuned|$)|a16w\d+|a8w4|bf16|fp8|fp16|^tuned_gemm$")
_NO_LINES = (
    "no lines of aiter's in it. Either the server did not use aiter (vLLM needs VLLM_ROCM_USE_AITER=1, SGLang "
    "SGLANG_USE_AITER=1), stderr was not captured, or AITER_LOG_LEVEL is above INFO"
)


def miss_line(shape: Shape) -> str:
    """A miss as aiter would log it."""
    if isinstance(shape, GemmShape):
        sizes = f"M:{shape.m}, N:{shape.n}, K:{shape.k}"
        return f"shape is {sizes}, not found tuned config in a4w4_blockscale_tuned_gemm.csv,\n"
    return f"[fused_moe] using 2stage default for {(0, *(getattr(shape, column) for column in shape.COLUMNS))}\n"


class LogReader:
    """Every rank logs every shape, so each distinct line is parsed once and nothing is counted twice."""

    def __init__(self) -> None:
        self.requests: dict[Shape, Request] = {}
        self.others: dict[str, set[Shape]] = {}
        self._seen: set[bytes] = set()

    def read(self, path: Path, start: int = 0, to_the_end: bool = True) -> int:
        """Reads from byte `start`, and returns where the last whole line ends."""
        try:
            with path.open("rb") as raw:
                is_gzip = raw.peek(2)[:2] == b"\x1f\x8b"
                if start:
                    raw.seek(start)
                line = 1
                for block in _blocks(gzip.GzipFile(fileobj=raw) if is_gzip else raw, to_the_end):
                    self._scan(block, path, line)
                    line, start = line + block.count(b"\n"), start + len(block)
                return raw.tell() if is_gzip and raw.seekable() else start
        except (OSError, zlib.error) as error:
            raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None

    def _scan(self, block: bytes, path: Path, first_line: int) -> None:
        for mark in _MARKS:
            line, counted = first_line, 0
            for match in mark.finditer(block):
                if (text := match[0]) not in self._seen:
                    if len(self._seen) >= MAX_SHAPES // 2:
                        self._seen.clear()
                    self._seen.add(text)
                    line, counted = line + block.count(b"\n", counted, match.start()), match.start()
                    with suppress(ValueError):  # ranks write into each other's lines
                        self._parse(text.decode(errors="replace"), f"{path}:{line}")
        if len(self.requests) + sum(map(len, self.others.values())) > MAX_SHAPES:
            raise InputError(f"{path}: more than the limit of {MAX_SHAPES:,} distinct shapes")

    def _parse(self, text: str, origin: str) -> None:
        if gemm := _GEMM.match(text):
            shape, is_hit = shape_from_sizes(gemm.groups()[:3]), gemm[5] == "is tuned on"
            other = _other_gemm_family(gemm[4], gemm[6])
        elif moe := _MOE.match(text):
            cells = [re.sub(r"^<|: \d+>$", "", cell.strip("'\" ")) for cell in moe[2].split(",")]
            shape = MoeShape.from_cells(dict(zip(MoeShape.COLUMNS, cells, strict=True)))
            is_hit = not moe[1].endswith(("default", "config"))
            is_mxfp4 = shape.q_dtype_w == FP4 and shape.q_type == "QuantType.per_1x32"
            other = None if is_mxfp4 else f"{shape.q_dtype_w.removeprefix('torch.')} MoE"
        else:
            return
        if other:
            self.others.setdefault(other, set()).add(shape)
        elif not is_hit and (earlier := self.requests.get(shape)):
            self.requests[shape] = replace(earlier, is_served=False)  # found, and then replaced
        else:
            self.requests.setdefault(shape, Request(shape, origin, is_call=True, is_served=is_hit))


def _other_gemm_family(before: str, after: str) -> str | None:
    """Other GEMMs log the same words, so only the table's name tells them apart."""
    if "CKGEMM or asmGEMM" in after:
        return None
    names = [name.lower() for name in _TABLE.findall(after)]
    if any("a4w4" in name for name in names):
        return None
    if other := next(filter(None, map(_OTHER_GEMM.search, names)), None):
        return f"{other[0]} GEMM"
    if "dtype" in before:
        return "bf16 GEMM"
    return (
        None if "f4gemm" in after or any("fp4" in name for name in names) else "GEMM of a table that is not named a4w4"
    )


def _blocks(file: BufferedIOBase, to_the_end: bool) -> Iterator[bytes]:
    """Whole lines, many at a time."""
    rest = b""
    with suppress(EOFError):  # an archive that is still being written
        while chunk := file.read1(_CHUNK):
            block = rest + chunk
            end = max(block.rfind(b"\n") + 1, len(block) - _LONGEST_LINE)
            yield block[:end]
            rest = block[end:]
    if to_the_end:
        yield rest


def read_log(path: Path, reading: Reading) -> None:
    reader = LogReader()
    reader.read(path)
    if not reader.requests and not reader.others:
        raise InputError(f"{path}: read as a log, and there are {_NO_LINES}. A list of shapes has to end in .csv")
    reading.requests += reader.requests.values()
    reading.others.update({family: len(shapes) for family, shapes in reader.others.items()})
    if hits := sum(request.is_served for request in reader.requests.values()):
        reading.notes.append(f"{path}: {hits} of its shapes found a row and used it")
    if not any(isinstance(shape, GemmShape) for shape in reader.requests):
        reading.notes.append(f"{path}: no a4w4 GEMM lines; AITER_LOG_LEVEL=WARNING hides them, and Triton ops log none")
