"""A workload: the calls and shapes that the sources ask for, and the rows that serve them."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from tuner.aiter import jit
from tuner.aiter.tree import AiterTree
from tuner.core.layers import CallOptions
from tuner.core.machine import Device, gpu_with
from tuner.core.merge import shipped_table
from tuner.core.shape import Shape, fewest_rows
from tuner.core.table import Key
from tuner.deploy.server import Server
from tuner.ops.registry import op_of
from tuner.workload.answers import Answer
from tuner.workload.asking import Question
from tuner.workload.models.config import Serving
from tuner.workload.models.model import Model
from tuner.workload.observation import Observation

_USUAL = (1, 2, 4, 8)  # nearly every layer that aiter has tuned has rows for these
TRITON_RANGES = (1, 4, 8)  # where the ranges of M in a Triton GEMM's JSON file end, below our smallest padded row


@dataclass(frozen=True, slots=True)
class Request:
    shape: Shape
    origin: str  # file:line
    is_call: bool = False  # seen in serving, so a padded row will do; else the row itself was asked for
    found_batch: int = 0  # of the row that a log shows aiter to have found for it, and used
    ep: int = 1  # the expert-parallel ranks that its log's header gives
    is_model: bool = False  # worked out from a model, so its key may depend on the aiter
    is_observed: bool = False  # an engine was seen to make it, so its key and its call are exact
    # The rest is not known from a log or a list. A row has it from the calls that it serves.
    per_step: int = 0  # how often it runs in a forward step
    is_decode: bool = False  # whether it is one of the engine's graph sizes
    via_triton: bool = False  # every engine in question sends it to aiter's Triton GEMM, and reads no table
    traced_us: float | None = None  # all the time that its kernels took in a profiler trace

    @property
    def is_logged(self) -> bool:
        return self.is_call and not self.is_model

    @property
    def is_served(self) -> bool:
        return bool(self.found_batch)

    def as_wanted(self) -> "Request":
        """A call that found a row gains only from a row of that very size, since aiter would find the old one first."""
        return replace(self, shape=self.shape.with_batch(self.found_batch), is_call=False) if self.is_served else self


@dataclass(frozen=True)
class Refusal:
    """This is a shape that was asked for and cannot be tuned."""

    origin: str
    cause: str

    def __str__(self) -> str:
        return f"{self.origin}: {self.cause}"


@dataclass
class Workload:
    requests: list[Request] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    others: Counter[str] = field(default_factory=Counter)  # distinct shapes of other kernel families
    notes: list[str] = field(default_factory=list)
    untuned: list[str] = field(default_factory=list)  # the GEMM and MoE calls that were seen and cannot be tuned
    serving: Serving = field(default_factory=Serving)
    models: list[Model] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)
    asked: tuple[Question, Answer] | None = None  # where a launch command gave the last of them
    server: Server | None = None  # for which the models' calls were worked out
    logged_gpus: dict[Device, str] = field(default_factory=dict)  # that logs name, each with the place
    is_for_amd: bool = True  # else no row of aiter's own is ever found before ours

    @property
    def engine_roots(self) -> dict[str, Path]:
        """Says where the engine that was asked is installed, which need not be in our Python."""
        return {self.asked[1].observation.engine: self.asked[1].engine_root} if self.asked else {}

    def likely_gpu(self) -> Device | None:
        """Returns the GPU that the sources are from, or else this machine's, if it is one of AMD's."""
        observed = (gpu_with(seen.gfx, seen.cu_num) for seen in self.observations)
        if named := next(chain(observed, self.logged_gpus), None):
            return named
        return gpu_with(*present) if (present := jit.gpu()) else None

    def as_looked_up(self, tree: AiterTree | None) -> list[Request]:
        """Returns the requests as this aiter looks them up, each with its call."""
        return [
            request if shape is request.shape else replace(request, shape=shape)
            for request in self.requests
            for shape in self._keys(request, tree)
        ]

    def options_for(self, request: Request) -> CallOptions:
        """--ep outranks a log's header."""
        options = self.serving.options
        return options._replace(ep=request.ep) if request.ep > options.ep == 1 else options

    def _keys(self, request: Request, tree: AiterTree | None) -> Sequence[Shape]:
        if request.is_observed:
            return [request.shape]
        is_no_key = request.is_model or request.traced_us is not None
        return op_of(request.shape).sources.settle(request.shape, self.options_for(request), is_no_key, tree)

    def settled(self, tree: AiterTree | None) -> list[Request]:
        """Returns the same, less a model's layers that a log contradicts.

        A model's first call holds for its whole layer.
        """
        requests = self.as_looked_up(tree)
        if not (modelled := [request for request in requests if request.is_model]):
            return requests
        logged = {request.shape.with_batch(1) for request in requests if request.is_logged}
        dropped = contradicted(((request.shape, request.via_triton) for request in modelled), logged)
        calls = {r.shape.with_batch(1): r.shape.call_cells() for r in reversed(modelled) if r.shape.call_cells()}
        return [
            replace(r, shape=r.shape.with_call(calls.get(r.shape.with_batch(1), r.shape.call_cells())))
            for r in requests
            if not (r.is_model and r.shape.with_batch(1) in dropped)
        ]

    def rows(self, tree: AiterTree | None) -> list[Request]:
        """Returns the rows to tune, each once, and each one that aiter can reach."""
        wanted = [request.as_wanted() for request in self.settled(tree)]
        rows: dict[Shape, str] = {}
        for request in (request for request in wanted if not request.is_call):
            rows.setdefault(request.shape.lookup_order(tree)[0], request.origin)
        calls = [request for request in wanted if request.is_call]
        if rows:
            calls = [call for call in calls if not any(key in rows for key in call.shape.lookup_order(tree))]
        calls = _one_of_each(calls, tree)
        origins = {key: call.origin for call in reversed(calls) for key in call.shape.lookup_order(tree)}
        rows |= {row: origins[row] for row in fewest_rows((call.shape for call in calls), tree)}
        modelled = [request for request in wanted if request.per_step]
        if self.is_for_amd:
            rows |= self._decode_rows([call for call in modelled if call.is_decode], rows, tree)
        served: dict[Shape, list[Request]] = {row: [] for row in rows}
        for call in modelled:
            served[next(key for key in call.shape.lookup_order(tree) if key in rows)].append(call)
        return [_row(shape, origin, served[shape]) for shape, origin in rows.items()]

    def _decode_rows(self, calls: list[Request], rows: Collection[Shape], tree: AiterTree | None) -> dict[Shape, str]:
        """Returns the further rows that these calls need, with their origins."""
        origins = {key: call.origin for call in calls for key in call.shape.lookup_order(tree)}
        closer = closer_rows((call.shape for call in calls if not call.via_triton), rows, self.serving.device, tree)
        ranges = (call.shape for call in calls if call.via_triton and call.shape.batch in TRITON_RANGES)
        return {row: origins[row] for row in (*closer, *ranges)}


def _one_of_each(calls: list[Request], tree: AiterTree | None) -> list[Request]:
    """Returns the first of the calls that are padded alike. A log can hold thousands for one layer."""
    first: dict[object, Request] = {}
    for call in calls:
        first.setdefault((call.shape.with_batch(1), call.shape.row_batches(tree)), call)
    return list(first.values())


def _row(shape: Shape, origin: str, calls: list[Request]) -> Request:
    return Request(
        shape,
        origin,
        per_step=max((call.per_step for call in calls), default=0),
        is_decode=any(call.is_decode for call in calls),
        via_triton=bool(calls) and all(call.via_triton for call in calls),
        traced_us=sum(call.traced_us or 0.0 for call in calls) or None,
    )


def closer_rows(calls: Iterable[Shape], ours: Collection[Shape], device: Device, tree: AiterTree | None) -> list[Shape]:
    """Returns the rows that aiter ships and finds before ours for these calls.

    Without an aiter to look at, the usual ones.
    """
    closer: dict[Shape, None] = {}
    shipped: dict[str, Collection[Key]] = {}
    for call in calls:
        if tree and call.OP not in shipped:
            shipped[call.OP] = shipped_table(op_of(call).table, tree).by_key
        for key in call.lookup_order(tree):
            if key in ours:
                break
            if Key(device.gfx, device.cu_num, key) in shipped[call.OP] if tree else key.batch in _USUAL:
                closer[key] = None
                break
    return list(closer)


def contradicted(modelled: Iterable[tuple[Shape, bool]], logged: Collection[Shape]) -> set[Shape]:
    """Returns the model's layers that the log lacks, though it has other lookups in their table or of their sizes.

    Layers are shapes with a batch of 1. Each of the model's calls comes with whether it goes to Triton, which logs
    nothing and so is not missed.
    """
    tables, sizes = {layer.OP for layer in logged}, {layer.sizes for layer in logged}
    layers = ((shape.with_batch(1), via_triton) for shape, via_triton in modelled)
    return {
        layer
        for layer, via_triton in layers
        if layer not in logged and (layer.sizes in sizes or (layer.OP in tables and not via_triton))
    }
