"""The shapes that aiter logs inside vLLM, SGLang or any other program."""

import gzip
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from io import BufferedIOBase
from itertools import groupby, pairwise
from pathlib import Path

from tuner.core.machine import Device, architecture_with, gpu_with
from tuner.core.shape import Shape
from tuner.deploy.vllm import PROBED_BATCHES, SWITCHES
from tuner.ops.operation import Lookup, Operation
from tuner.ops.registry import operations
from tuner.support.errors import InputError
from tuner.support.files import READ_ERRORS, not_text, unreadable
from tuner.workload.requests import Request, Workload

MAX_SHAPES = 200_000
_CHUNK = 2**23
_LONGEST_LINE = 2**16
_LONGEST_MESSAGE, _LONGEST_PREFIX = 2000, 600
_AITER = b"[aiter]"
_NO_BREAK_SPACE = "\xa0".encode()  # in a log that was copied from a web page
_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})")  # a container's JSON log writes < and > so
# All that can stand before a message that aiter itself has logged. A server that quotes a prompt puts words there.
_PREFIX = re.compile(
    rb"""(?:
        [\s|] | \x1b\[[\d;]*m | \\u001b\[[\d;]*m             # colours
        | \[[^][\n'"]{0,120}\] :?                           # [aiter], [2026-08-01 10:00:00 TP7], [rank0]:
        | \([\w.:=, -]{1,120}\)                             # (Worker_TP1_EP1 pid=7)
        | [\d:.,TZ+/-] | std(?:out|err)\ [FP]               # times, and Kubernetes' own form
        | \{"log":" | (?:INFO|WARNING)(?::aiter:)?
        | ^[\w.-]{1,80}\ +\|                                # docker compose
        | ^[A-Z][a-z]{2}\ +\d+\ [\d:]{8}\ [\w.-]+\ [\w.@-]+\[\d+\]:  # syslog
        | ^[^'"\n]{0,120}\d+%\|[^'"\n]{0,300}?\d+/\d+\ (?=\[)  # a progress bar
    )*""",
    re.VERBOSE,
)
_FOUND_BATCH = re.compile(r"found padded_M: *(\d{1,9})")
# In a GEMM's hit, or before the five sizes of a MoE's key.
_GPU = re.compile(r"cu_num = (?P<count>\d{1,4})\b|for \((?:'(?P<gfx>gfx\w+)', )?(?P<first>\d{1,4}), (?:\d+, ){5}\D")
# As SGLang, vLLM and ATOM say at start-up how many ranks share the experts. Each begins with fixed text, for speed.
_EXPERT_RANKS = (
    re.compile(rb"ep_size(?<!\wep_size)'? ?[=:] ?(\d{1,4})"),
    re.compile(rb"\[EP Rank \d+/(\d{1,4})\]"),
    re.compile(rb"enable_expert_parallel'?[=:] ?True"),
)
_RANKS = re.compile(rb"\b(tensor|data)_parallel_size'?[=:] ?(\d{1,4})")
_REQUEST = b"Receive"  # with which vLLM and SGLang log a prompt
_HEADER = 2**20  # bytes
_NO_LINES = (
    "there are no lines of aiter's in it. Either the server did not use aiter (vLLM needs VLLM_ROCM_USE_AITER=1, "
    "SGLang SGLANG_USE_AITER=1), stderr was not captured, or AITER_LOG_LEVEL is above INFO. A list of shapes has to "
    "end in .csv"
)
_NO_LOOKUPS = (
    "aiter ran and logged no lookup. Either every shape found a row (AITER_LOG_TUNED_CONFIG=1 logs those too), the "
    "layers run on Triton ops, which log nothing, or the server had no request yet"
)
_TELLING_LAYERS = 4  # as many as any model has, and more than a pasted line or two


class LogReader:
    """Gathers the lookups in logs. Every rank logs every shape, so each distinct message is parsed only once.

    The operation that the user `named` takes the lines that do not say which table they are about. A reader that
    `is_strict` passes over a message that is only quoted in some other line.
    """

    def __init__(self, named: Operation | None = None, is_strict: bool = False) -> None:
        self._is_strict = is_strict
        self.requests: dict[Shape, Request] = {}
        self.others: dict[str, set[Shape]] = {}
        self.warnings: dict[str, str] = {}  # the note, and where it first applies
        self.unread = 0  # distinct messages that begin as an operation's do
        self.first_unread = ""
        self.has_aiter = False
        self.gpus: dict[Device, str] = {}  # with the first line that names each
        self.ep = 1  # by the header of the file that was read last
        self._named, self._seen = named, set[bytes]()
        self._readers: dict[str, list[Operation]] = {}
        for op in operations():
            for mark in op.log.marks:
                self._readers.setdefault(mark, []).append(op)
        # A search for fixed text is many times faster than one for alternatives, so marks that begin alike share one.
        alike = [list(marks) for _, marks in groupby(sorted(self._readers), key=lambda mark: mark[0])]
        self._searches = [(re.compile(_any_of(marks) + rb"[^\n\r]{0,%d}" % _LONGEST_LINE), marks) for marks in alike]
        # Ranks write into each other's lines, and in a JSON log a time follows the message.
        self._message_end = re.compile(b"|".join([*map(_any_of, alike), re.escape(rb'\n"')]))

    def read(self, path: Path, start: int = 0, to_the_end: bool = True) -> int:
        """Reads from byte `start`, and returns where the last whole line ends."""
        try:
            with path.open("rb") as raw:
                is_gzip = raw.peek(2)[:2] == b"\x1f\x8b"
                self.ep = _expert_ranks(raw.read(_HEADER)) if start else 1
                if start:
                    raw.seek(start)
                line, is_text, has_aiter = 1, True, False
                for block in _blocks(
                    gzip.GzipFile(fileobj=raw) if is_gzip else raw, to_the_end, to_the_end and self._is_strict
                ):
                    is_text = is_text and (line > 1 or _is_text(block))
                    has_aiter = (
                        has_aiter or _AITER in block or any(search.search(block) for search, _ in self._searches)
                    )
                    self._scan(block.replace(_NO_BREAK_SPACE, b" "), path, line)
                    line, start = line + block.count(b"\n"), start + len(block)
                if not (is_text or has_aiter):
                    raise not_text(path)
                return raw.tell() if is_gzip and raw.seekable() else start
        except READ_ERRORS as error:
            raise unreadable(path, error) from None

    def _scan(self, block: bytes, path: Path, first_line: int) -> None:
        self.has_aiter = self.has_aiter or _AITER in block
        self.ep = max(self.ep, _expert_ranks(block))
        for search, marks in self._searches:
            line, counted = first_line, 0
            for match in search.finditer(block):
                if (text := match[0]) not in self._seen and not (
                    self._is_strict and self._is_quoted(block, match.start())
                ):
                    line, counted = line + block.count(b"\n", counted, match.start()), match.start()
                    self._read_line(text, marks, f"{path}:{line}")
        if len(self.requests) + sum(map(len, self.others.values())) > MAX_SHAPES:
            raise InputError(f"{path}: more than the limit of {MAX_SHAPES:,} distinct shapes; split the log")

    def _is_quoted(self, block: bytes, start: int) -> bool:
        """Tells whether other words than a logger's come before the first message of this line."""
        earliest = max(start - _LONGEST_LINE, 0)
        begin = max(block.rfind(b"\n", earliest, start), block.rfind(b"\r", earliest, start)) + 1
        if not begin and earliest:
            return True
        first = next(match.start() for match in self._message_end.finditer(block, begin) if match[0] != rb'\n"')
        return first - begin > _LONGEST_PREFIX or not _PREFIX.fullmatch(block[begin:first])

    def _read_line(self, text: bytes, marks: Iterable[str], origin: str) -> None:
        if len(self._seen) >= MAX_SHAPES // 2:
            self._seen.clear()
        ends = (match.start() for match in self._message_end.finditer(text, 1))
        for start, end in pairwise((0, *ends, len(text))):
            if (raw := text[start : min(end, start + _LONGEST_MESSAGE)]) not in self._seen:
                message = _ESCAPE.sub(lambda code: chr(int(code[1], 16)), raw.decode(errors="replace"))
                if mark := next(filter(message.startswith, marks), None):
                    self._seen.add(raw)
                    self._read_message(message, self._readers[mark], origin)
        if len(text) <= _LONGEST_MESSAGE:
            self._seen.add(text)

    def _read_message(self, message: str, ops: list[Operation], origin: str) -> None:
        self.has_aiter = True
        notes = [note for op in ops for words, note in op.log.warnings.items() if words in message]
        for note in filter(None, notes):
            self.warnings.setdefault(note, origin)
        if lookup := self._lookup(message, ops):
            self._add(lookup, message, origin)
        elif not notes:
            self.unread, self.first_unread = self.unread + 1, self.first_unread or origin

    def _lookup(self, message: str, ops: list[Operation]) -> Lookup | None:
        """Returns an operation's own, or else one that says whose it is."""
        found = None
        with suppress(ValueError):  # a garbled message
            for op in ops:
                if lookup := op.log.read(message):
                    if not lookup.other or (lookup.may_be_ours and op is self._named):
                        return replace(lookup, other="") if lookup.other else lookup
                    found = found or lookup
        return found

    def _add(self, lookup: Lookup, message: str, origin: str) -> None:
        shape, is_hit = lookup.shape, lookup.is_hit
        if gpu := _gpu_in(message):
            self.gpus.setdefault(gpu, origin)
        if lookup.other:
            self.others.setdefault(lookup.other, set()).add(shape)
        elif not is_hit and (earlier := self.requests.get(shape)):
            self.requests[shape] = replace(earlier, found_batch=0)  # found, and then replaced
        else:
            padded = _FOUND_BATCH.search(message)
            found = (int(padded[1]) if padded else shape.batch) if is_hit else 0
            self.requests.setdefault(shape, Request(shape, origin, is_call=True, found_batch=found, ep=self.ep))


def _gpu_in(message: str) -> Device | None:
    if not (match := _GPU.search(message)):
        return None
    cu_num = int(match["count"] or match["first"])
    gfx = match["gfx"] or architecture_with(cu_num)
    return gpu_with(gfx, cu_num) if gfx and cu_num else None


def _expert_ranks(block: bytes) -> int:
    """Returns the most that any line says, or 1."""
    most = 1
    for match in (match for search in _EXPERT_RANKS for match in search.finditer(block)):
        before = block[max(match.start() - _LONGEST_LINE, 0) : match.start()].rpartition(b"\n")[2]
        if _REQUEST in before:
            continue
        line = before + block[match.start() : match.start() + _LONGEST_LINE].partition(b"\n")[0]
        most = max(most, int(match[1]) if match.lastindex else math.prod(map(int, dict(_RANKS.findall(line)).values())))
    return most


def _any_of(marks: list[str]) -> bytes:
    start = os.path.commonprefix(marks)  # noqa: RUF071 (these are no paths)
    return f"{re.escape(start)}(?:{'|'.join(re.escape(mark.removeprefix(start)) for mark in marks)})".encode()


def _is_text(block: bytes) -> bool:
    """A log that was cut under its writer begins with zeros, and any log can hold a stray byte."""
    text = block.lstrip(b"\0")[:_LONGEST_LINE].decode(errors="replace")
    return 10 * (text.count("\0") + text.count("\ufffd")) <= len(text)


def _blocks(file: BufferedIOBase, to_the_end: bool, is_whole: bool) -> Iterator[bytes]:
    """Yields whole lines, many at a time."""
    rest = b""
    with nullcontext() if is_whole else suppress(EOFError):  # an archive that is still being written
        while chunk := file.read1(_CHUNK):
            block = rest + chunk
            end = max(block.rfind(b"\n") + 1, len(block) - _LONGEST_LINE)
            yield block[:end]
            rest = block[end:]
    if to_the_end:
        yield rest


def _probed_layers(requests: Mapping[Shape, Request]) -> set[Shape]:
    """vLLM looks a layer up at rising sizes until it finds a row. No server has a batch as large as its last."""
    last = (shape for shape, request in requests.items() if shape.batch == PROBED_BATCHES[-1] and not request.is_served)
    return {
        shape.with_batch(1) for shape in last if any(s.op == shape.OP and s.batches == PROBED_BATCHES for s in SWITCHES)
    }


def without_probes(requests: Mapping[Shape, Request]) -> list[Request]:
    probed = _probed_layers(requests)
    return [request for shape, request in requests.items() if not probed or shape.with_batch(1) not in probed]


def read_log(path: Path, workload: Workload, named: Operation | None = None) -> None:
    reader = LogReader(named)
    reader.read(path)
    notes = [f"{origin}: {note}" for note, origin in reader.warnings.items()]
    if reader.unread:
        notes.append(f"{reader.first_unread}: a line of aiter's is not understood ({reader.unread} distinct in all)")
    if not reader.requests and not reader.others:
        cause = _NO_LOOKUPS if reader.has_aiter else _NO_LINES
        raise InputError("\n".join([f"{path}: read as a log, and {cause}", *notes]))
    if probed := _probed_layers(reader.requests):
        notes.append(f"{path}: vLLM only asked whether {len(probed)} layers have rows, and does not send them to aiter")
    layers = Counter(shape.with_batch(1) for shape in reader.requests)
    if len(layers) >= _TELLING_LAYERS and max(layers.values()) == 1:
        notes.append(
            f"{path}: each layer has one batch size here, as later releases of aiter log only its first miss. "
            "For the others, give the launch command or the model too"
        )
    workload.requests += without_probes(reader.requests)
    workload.others.update({family: len(shapes) for family, shapes in reader.others.items()})
    if hits := sum(request.is_served for request in reader.requests.values()):
        notes.append(f"{path}: {hits} of its shapes found a row, which a faster kernel may still replace")
    if reader.ep > 1 and workload.serving.ep != reader.ep:
        effect = "so MoE calls have an expert mask" if workload.serving.ep == 1 else "but --ep outranks that"
        notes.append(f"{path}: its header says that {reader.ep} ranks share the experts, {effect}")
    workload.logged_gpus |= reader.gpus
    logged = {shape.OP for shapes in (reader.requests, *reader.others.values()) for shape in shapes}
    marks = {mark for op in operations() if op.name in logged for mark in op.log.marks[:1]}
    notes += [
        f"{path}: {op.log.unlogged_note}"
        for op in operations()
        if op.log.unlogged_note and op.log.marks[0] not in marks
    ]
    workload.notes += notes
