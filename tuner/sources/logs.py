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
from tuner.ops.registry import operations
from tuner.shape import Shape
from tuner.sources.reading import Reading, Request

MAX_SHAPES = 200_000
_CHUNK = 2**23
_LONGEST_LINE = 2**16
_NO_LINES = (
    "no lines of aiter's in it. Either the server did not use aiter (vLLM needs VLLM_ROCM_USE_AITER=1, SGLang "
    "SGLANG_USE_AITER=1), stderr was not captured, or AITER_LOG_LEVEL is above INFO"
)


class LogReader:
    """Gathers the lookups in logs. Every rank logs every shape, so each distinct line is parsed only once."""

    def __init__(self) -> None:
        self.requests: dict[Shape, Request] = {}
        self.others: dict[str, set[Shape]] = {}
        self._seen: set[bytes] = set()
        marks = dict.fromkeys(op.log_mark for op in operations())
        self._marks = [re.compile(re.escape(mark).encode() + rb"[^\n\r]{1,2000}") for mark in marks]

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
        for mark in self._marks:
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
        lookups = filter(None, (op.from_log(text) for op in operations() if text.startswith(op.log_mark)))
        if not (lookup := min(lookups, key=lambda lookup: bool(lookup.other), default=None)):
            return
        shape, is_hit = lookup.shape, lookup.is_hit
        if lookup.other:
            self.others.setdefault(lookup.other, set()).add(shape)
        elif not is_hit and (earlier := self.requests.get(shape)):
            self.requests[shape] = replace(earlier, is_served=False)  # found, and then replaced
        else:
            self.requests.setdefault(shape, Request(shape, origin, is_call=True, is_served=is_hit))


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
    logged = {shape.OP for shape in reader.requests}
    reading.notes += [
        f"{path}: {op.unlogged_note}" for op in operations() if op.unlogged_note and op.name not in logged
    ]
