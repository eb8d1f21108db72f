"""What a family of kernels has to provide. Only `bind` may import torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tuner.candidate import Candidate, Value
from tuner.csv_files import Cells
from tuner.machine import Machine
from tuner.outcomes import Outcome
from tuner.shapes import Shape
from tuner.tables.table import Row

Space = Mapping[str, Sequence[Value]]
# The rounding rule before each matrix product of the op; None where activations are not quantised.
Arithmetic = tuple[str | None, ...]


class Unsupported(Exception):
    """The candidate cannot run this shape here."""


@dataclass(frozen=True)
class Launcher:
    """A candidate, ready to call with the op's tensors. Weights and their scales are uint8.

    GEMM: `(a, b, b_scale)`. MoE: `(hidden, w1, w2, w1_scale, w2_scale, topk_weights, topk_ids)`.
    """

    run: Callable[..., Any]
    arithmetics: tuple[Arithmetic, ...]
    quantise: Callable[[Any], Any] | None = None  # a launch of its own, whose result `run` takes first

    def __call__(self, x: Any, *rest: Any) -> Any:
        return self.run(self.quantise(x) if self.quantise else x, *rest)


class Family(ABC):
    name: ClassVar[str]
    op: ClassVar[str]
    parameters: ClassVar[tuple[str, ...]]  # what its search space lists
    allowed: ClassVar[Space] = {}  # for each parameter that has limits, the values that can work
    compiles: ClassVar[bool] = False  # whether launching in a process without a GPU fills Triton's cache
    in_aiter: ClassVar[bool] = False  # whether a row in aiter's table makes aiter launch it

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def unavailable(self) -> str | None:
        """Why the family cannot run on this machine."""
        return None

    @property
    def is_opt_in(self) -> bool:
        """Whether it runs here only when asked for."""
        return False

    def probe(self, run: Callable[[Shape, Candidate], Outcome]) -> list[str]:
        """Find the listed kernels that this build lacks, leave them out from now on, and name them."""
        return []

    @abstractmethod
    def candidates(self, shape: Shape, space: Space) -> Sequence[Candidate]:
        """The legal ones, with no two that launch the same thing."""

    @abstractmethod
    def bind(self, shape: Shape, candidate: Candidate) -> Launcher:
        """The launcher also serves the other batch sizes that aiter pads to `shape`."""

    def default(self, shape: Shape) -> Candidate | None:
        """What runs when no table has a row. Without parameters, it is a heuristic that no row can name."""
        return None

    def configured(self, shape: Shape) -> Candidate | None:
        """What the family's own configuration files choose, if it has any."""
        return None

    def to_cells(self, candidate: Candidate) -> dict[str, str]:
        """The cells of a table row that choose this candidate."""
        return named_cells(self.op, candidate)

    def from_cells(self, cells: Cells) -> Candidate | None:
        """The candidate that a row chooses, if it is of this family."""
        candidate = Candidate.parse(cells.get("kernelName") or cells.get("kernelName1", ""))
        return candidate if candidate.family == self.name else None

    def deployment_note(self, row: Row) -> str | None:
        """What the user has to do before aiter launches this row."""
        return None


def named_cells(op: str, candidate: Candidate) -> dict[str, str]:
    """A row that spells the whole candidate out in its kernel name."""
    if op == "gemm":
        return {"kernelId": "-1", "splitK": "0", "kernelName": str(candidate)}
    values = candidate.values()
    return {
        "block_m": str(values.get("block_m", 0)),
        "ksplit": str(values.get("ksplit", 0)),
        "kernelName1": str(candidate),
        "kernelName2": candidate.family,
    }
