"""The shapes in traces of torch's profiler, each with the time that its kernels took.

A kernel names its launch, and the launch lies inside an op. A graph's replay has no ops, so its kernels are matched by
order with the launches in a trace of its capture. Events are streamed, and only their numbers are kept.
"""

import gzip
import re
import zlib
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from tuner.core.shape import Shape
from tuner.ops.operation import TracedOp
from tuner.ops.registry import operations
from tuner.support.errors import InputError
from tuner.support.files import first_bytes, open_bytes
from tuner.workload.requests import Request, Workload

Target = Shape | str  # an op's shape, or its name and sizes where it reads none of our tables
_UNTUNED = re.compile(
    r"aten::(add|b|_scaled_)?mm|(aiter|vllm|sglang)::\w*(gemm|moe_forward|moe_stage|fused_moe|experts)\w*"
)
_BATCH = re.compile(r"step\[\w+ bs=(\d+)|execute_(\d+)_")
_DTYPES = {"half": "float16", "float": "float32", "signed char": "int8", "unsigned char": "uint8"}
_MOST_NAMED = 10


def is_trace(path: Path) -> bool:
    return b'"traceEvents"' in first_bytes(path, 2**20)


def _events(path: Path) -> Iterator[Any]:
    import ijson

    try:
        with open_bytes(path) as file:
            if file.read(3) != b"\xef\xbb\xbf":
                file.seek(0)
            yield from ijson.items(file, "traceEvents.item", use_float=True)
    except (ijson.JSONError, UnicodeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"{path}: this profiler trace is cut off or damaged: {cause}. Copy or record it again"
        ) from None


class _Numbers(dict[Any, int]):
    """Gives each new key the next number."""

    def __missing__(self, key: Any) -> int:
        return self.setdefault(key, len(self))


@dataclass(frozen=True)
class _Graph:
    """This is what one capture launched."""

    names: tuple[int, ...]  # of its kernels
    targets: tuple[int, ...]  # of the op that each is in, or -1
    calls: tuple[int, ...]  # the target of each op


class _Trace:
    """These are one file's events, as rows of numbers."""

    def __init__(self, path: Path, targets: _Numbers, names: _Numbers) -> None:
        self.shapeless = 0  # ops that were recorded without their sizes
        self._targets, self._names, self._threads = targets, names, _Numbers()
        self._known: dict[str, int] = {}
        self._rows = {kind: array("d") for kind in ("op", "launch", "kernel", "edge", "replay", "step")}
        for event in _events(path):
            with suppress(KeyError, TypeError, AttributeError):  # an event of another kind
                for kind, row in self._read(event):
                    self._rows[kind].extend(array("d", row))
        self.ops = self._outermost(self._table("op", 4))  # thread, start, end, target
        self.launches = self._table("launch", 4)  # thread, start, correlation, kernel's name
        self.kernels = self._table("kernel", 4)  # correlation, start, duration, name
        self.edges = self._table("edge", 3)  # thread, start, whether a capture begins
        self.replays = self._table("replay", 2)  # correlation, start
        self.steps = self._table("step", 3)  # start, end, batch size
        self.op_of_launch = self._inside(self.launches)

    def _read(self, event: dict[str, Any]) -> Iterator[tuple[str, tuple[float, ...]]]:
        category, name, start = event["cat"].lower(), event["name"], event["ts"]
        if category == "kernel":
            yield "kernel", (event["args"]["correlation"], start, event["dur"], self._names[name])
        elif category in ("cuda_runtime", "cuda_driver"):
            thread, args = self._threads[event["pid"], event["tid"]], event["args"]
            if "GraphLaunch" in name:
                yield "replay", (args["correlation"], start)
            elif "Launch" in name:
                yield "launch", (thread, start, args["correlation"], self._names[args.get("kernel", "")])
            elif "BeginCapture" in name or "EndCapture" in name:
                yield "edge", (thread, start, "Begin" in name)
        elif category == "cpu_op" and (_UNTUNED.fullmatch(name) or name.startswith("aiter::fused_moe")):
            if (target := self._target(name, event["args"])) >= 0:
                yield "op", (self._threads[event["pid"], event["tid"]], start, start + event["dur"], target)
        elif category == "user_annotation" and (match := _BATCH.match(name)):
            yield "step", (start, start + event["dur"], int(match[1] or match[2]))

    def _target(self, name: str, args: dict[str, Any]) -> int:
        if "Input Dims" not in args:
            self.shapeless += 1
            return -1
        op = TracedOp(name, args["Input Dims"], args["Input type"], args.get("Concrete Inputs", ()))
        if (text := str(op)) not in self._known:
            shape = _shape_of(op._replace(dtypes=list(map(_dtype, op.dtypes))))
            other = " ".join([name, *("x".join(map(str, sizes)) for sizes in op.sizes[:2])])
            self._known[text] = self._targets[(shape, str(shape.call_cells())) if shape else (other, "")]
        return self._known[text]

    def _table(self, kind: str, width: int) -> Any:
        return np.frombuffer(self._rows.pop(kind)).reshape(-1, width)

    def _outermost(self, ops: Any) -> Any:
        """Leaves out an op inside one of ours, and one that only wraps one of ours."""
        targets = list(self._targets)
        kept = array("d")
        for thread, start, end, target in ops[np.lexsort((-ops[:, 2], ops[:, 1], ops[:, 0]))]:
            if kept and kept[-4] == thread and start < kept[-2]:
                if isinstance(targets[int(kept[-1])][0], Shape) or not isinstance(targets[int(target)][0], Shape):
                    continue
                del kept[-4:]
            kept.extend((thread, start, end, target))
        return np.frombuffer(kept).reshape(-1, 4)

    def _inside(self, launches: Any) -> Any:
        """Returns the index of the op that each launch lies in, or -1."""
        found = np.full(len(launches), -1)
        for thread in np.unique(self.ops[:, 0]):
            ops, own = np.flatnonzero(self.ops[:, 0] == thread), np.flatnonzero(launches[:, 0] == thread)
            last = ops[np.searchsorted(self.ops[ops, 1], launches[own, 1], "right") - 1]
            is_inside = (self.ops[last, 1] <= launches[own, 1]) & (launches[own, 1] <= self.ops[last, 2])
            found[own] = np.where(is_inside, last, -1)
        return found

    def eager_us(self) -> Any:
        """Returns the time of each op's kernels."""
        own = np.flatnonzero(self.op_of_launch >= 0)
        own = own[np.argsort(self.launches[own, 2])]
        if not len(own):
            return np.zeros(len(self.ops))
        launch = own[np.searchsorted(self.launches[own, 2], self.kernels[:, 0]).clip(max=len(own) - 1)]
        is_its = self.launches[launch, 2] == self.kernels[:, 0]
        return np.bincount(self.op_of_launch[launch[is_its]], self.kernels[is_its, 2], len(self.ops))

    def graphs(self) -> Iterator[_Graph]:
        edges = self.edges[np.lexsort((self.edges[:, 1], self.edges[:, 0]))]
        for (thread, start, begins), (other, end, begins_too) in pairwise(edges):
            if begins and not begins_too and thread == other:
                times = self.launches[:, 1]
                inside = np.flatnonzero((self.launches[:, 0] == thread) & (start <= times) & (times <= end))
                inside = inside[np.argsort(times[inside], kind="stable")]
                ops = self.op_of_launch[inside]
                yield _Graph(
                    tuple(map(int, self.launches[inside, 3])),
                    tuple(int(self.ops[op, 3]) if op >= 0 else -1 for op in ops),
                    tuple(map(int, self.ops[np.unique(ops[ops >= 0]), 3])),
                )

    def replayed(self) -> Iterator[tuple[Any, int]]:
        """Yields the kernels of each replay in order, and the batch size of its step or 0."""
        order = np.lexsort((self.kernels[:, 1], self.kernels[:, 0]))
        correlations = self.kernels[order, 0]
        for correlation, start in self.replays:
            first, last = np.searchsorted(correlations, [correlation, correlation + 0.5])
            batches = self.steps[(self.steps[:, 0] <= start) & (start <= self.steps[:, 1]), 2]
            yield self.kernels[order[first:last]], int(batches.max(initial=0))


def _dtype(name: str) -> str:
    name = name.lower().removeprefix("c10::")
    return f"torch.{_DTYPES.get(name, name)}"


def _shape_of(op: TracedOp) -> Shape | None:
    with suppress(ValueError, IndexError, ZeroDivisionError):
        return next(filter(None, (each.sources.from_trace(op) for each in operations())), None)
    return None


def _matching(graphs: Sequence[_Graph], batch: int, targets: Sequence[Target]) -> _Graph | None:
    """Captures for several batch sizes can launch the same kernels. Then it is the smallest that holds the batch."""
    if len(graphs) > 1 and batch:
        shapes = {graph: [t for call in graph.calls if isinstance(t := targets[call], Shape)] for graph in graphs}
        sizes = {graph: max((shape.batch for shape in own), default=0) for graph, own in shapes.items()}
        padded = min((size for size in sizes.values() if size >= batch), default=0)
        graphs = [graph for graph in graphs if sizes[graph] == padded]
    return graphs[0] if len(graphs) == 1 else None


def read_traces(paths: Sequence[Path], workload: Workload) -> None:
    """Reads all of a run's traces together, since one can hold the capture of another's graphs."""
    numbers, names = _Numbers(), _Numbers()
    traces = [_Trace(path, numbers, names) for path in paths]
    targets: list[Target] = [target for target, _ in numbers]
    calls, us = Counter[int](), np.zeros(len(targets) + 1)  # the last is for kernels of no op
    graphs: dict[tuple[int, ...], list[_Graph]] = {}
    for graph in dict.fromkeys(graph for trace in traces for graph in trace.graphs()):
        graphs.setdefault(graph.names, []).append(graph)
    hidden_us = 0.0
    for trace in traces:
        eager, of_op = trace.eager_us(), trace.ops[:, 3].astype(int)
        if not len(trace.edges) or len(traces) == 1:  # beside its replay, a capture's warm-up is no part of serving
            calls.update(of_op[eager > 0].tolist())
            np.add.at(us, of_op, eager)
        for kernels, batch in trace.replayed():
            if match := _matching(graphs.get(tuple(map(int, kernels[:, 3])), ()), batch, targets):
                calls.update(match.calls)
                np.add.at(us, np.array(match.targets, int), kernels[:, 2])
            else:
                hidden_us += kernels[:, 2].sum()

    origin, total_us = str(paths[0]), sum(trace.kernels[:, 2].sum() for trace in traces if not len(trace.edges))
    by_time = sorted({int(t) for trace in traces for t in trace.ops[:, 3]}, key=lambda number: (-us[number], number))
    notes, untuned = [], []
    if hidden_us:
        notes.append(
            f"graphs hide the shapes of {hidden_us / max(total_us, hidden_us):.0%} of the kernels' time; name a trace "
            "of their capture too, or profile with graphs off"
        )
    if any(trace.shapeless for trace in traces):
        notes.append("some of its ops have no sizes; profile with record_shapes")
    if others := [number for number in by_time if isinstance(targets[number], str) and us[number]]:
        named, rest, whole = others[:_MOST_NAMED], others[_MOST_NAMED:], max(total_us, us.sum())
        shares = [f"{targets[number]} takes {us[number] / whole:.1%}" for number in named]
        shares += [f"{len(rest)} further products take {us[rest].sum() / whole:.1%}"] if rest else []
        untuned = [f"{share} of the kernels' time in {paths[0].name}" for share in shares]
        notes.append(f"{us[others].sum():,.0f} µs go to products that read no table of ours or hide their key")
    requests = [
        Request(
            shape, origin, is_call=True, per_step=max(calls[number], 1), is_decode=True, traced_us=float(us[number])
        )
        for number in by_time
        if isinstance(shape := targets[number], Shape)
    ]
    if not requests:
        raise InputError(
            "\n".join([f"{origin}: this is a profiler trace, with no op that reads aiter's tables", *notes, *untuned])
        )
    workload.requests += requests
    workload.untuned += untuned
    workload.notes += [f"{origin}: {note}" for note in notes]
