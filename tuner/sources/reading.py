"""What a source of shapes yields."""

from collections import Counter
from dataclasses import dataclass, field, replace

from tuner.aiter.tree import AiterTree
from tuner.models.config import Serving
from tuner.ops.registry import op_of
from tuner.padding import fewest_rows
from tuner.shape import Shape


@dataclass(frozen=True, slots=True)
class Request:
    shape: Shape
    origin: str  # file:line
    is_call: bool = False  # seen in serving, so a padded row will do; else the row itself was asked for
    is_served: bool = False  # a row was found for it, and used
    is_model: bool = False  # worked out from a model, so its key may depend on the aiter


@dataclass(frozen=True)
class Refusal:
    """A shape that was asked for and cannot be tuned."""

    origin: str
    cause: str

    def __str__(self) -> str:
        return f"{self.origin}: {self.cause}"


@dataclass
class Reading:
    requests: list[Request] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    others: Counter[str] = field(default_factory=Counter)  # distinct shapes of other kernel families
    notes: list[str] = field(default_factory=list)
    serving: Serving = field(default_factory=Serving)

    def settled(self, tree: AiterTree | None) -> list[Request]:
        """The requests as this aiter looks them up, each with its call. A model's call holds for all of its layer."""
        requests = [
            replace(request, shape=shape)
            for request in self.requests
            for shape in op_of(request.shape).settle(request.shape, self.serving, request.is_model, tree)
        ]
        calls = {r.shape.with_batch(0): r.shape.call_cells() for r in requests if r.is_model and r.shape.call_cells()}
        if not calls:
            return requests
        return [
            replace(r, shape=r.shape.with_call(calls.get(r.shape.with_batch(0), r.shape.call_cells())))
            for r in requests
        ]

    def rows(self, tree: AiterTree | None) -> list[Request]:
        """The rows to tune, each once, and each one that aiter can reach."""
        wanted = [request for request in self.settled(tree) if not request.is_served]
        rows: dict[Shape, str] = {}
        for request in (request for request in wanted if not request.is_call):
            rows.setdefault(request.shape.lookup_order(tree)[0], request.origin)
        calls = [r for r in wanted if r.is_call and not any(key in rows for key in r.shape.lookup_order(tree))]
        origins = {key: call.origin for call in reversed(calls) for key in call.shape.lookup_order(tree)}
        rows |= {row: origins[row] for row in fewest_rows((call.shape for call in calls), tree)}
        return [Request(shape, origin) for shape, origin in rows.items()]
