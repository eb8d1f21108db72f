"""What a family of kernels has to provide. Only `bind` may import torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import product
from typing import Any, Generic, NamedTuple

from typing_extensions import TypeVar

from tuner.aiter.modules import Module
from tuner.aiter.tree import AiterTree
from tuner.core.candidate import Candidate, Value
from tuner.core.machine import Machine
from tuner.core.outcomes import Outcome
from tuner.core.shape import Shape
from tuner.core.table import Key, Row, TableFormat
from tuner.core.versions import too_old_triton
from tuner.support.csv_files import Cells

ShapeType = TypeVar("ShapeType", bound=Shape, default=Any)
SomeFamily = TypeVar("SomeFamily", bound="Family")
Space = Mapping[str, Sequence[Value]]
# The rounding rule before each matrix product of the op; None where activations are not quantised.
Arithmetic = tuple[str | None, ...]
Screen = Callable[[Sequence[Candidate]], list[Candidate]]  # glances at the time of each, and returns the fastest few


class Unsupported(Exception):
    """The candidate cannot run this shape here."""


@dataclass(frozen=True)
class Launcher:
    """This is a candidate, ready to call with the tensors that `Operation.operands` lists, in that order."""

    run: Callable[..., Any]
    arithmetics: tuple[Arithmetic, ...]
    quantise: Callable[[Any], Any] | None = None  # a launch of its own, whose result `run` takes first

    def __call__(self, x: Any, *rest: Any) -> Any:
        return self.run(self.quantise(x) if self.quantise else x, *rest)


class Heads(NamedTuple):
    """This is the number of products in a batched GEMM. aiter would read one file for all numbers."""

    number: int
    module: str  # that asks for the file


class Loaded(NamedTuple):
    """This is what a loader has made of files with one result."""

    launcher: Launcher
    fault: str  # what it does instead of taking that result and leaving all else alone
    before: dict[str, str]  # what it chooses without the files, by their names


class Family(ABC, Generic[ShapeType]):
    """These are kernels that do one operation, and differ in the values of the same parameters."""

    name: str
    table: TableFormat  # of its operation
    parameters: tuple[str, ...]  # what its search space lists
    allowed: Space = {}  # for each parameter that has limits, the values that can work
    optional: tuple[str, ...] = ()  # the parameters that a space or a candidate may leave out
    compiles: bool = False  # whether launching in a process without a GPU fills Triton's cache
    compile_s: float = 1.5  # roughly what compiling a candidate takes, for --dry-run
    # Triton kernels whose arguments only a process with the GPU can tell. A GPU's worker says what to compile them for.
    watched_kernels: tuple[str, ...] = ()
    may_spill: bool = True  # whether a candidate is still timed when it compiles to spills
    in_aiter: bool = False  # whether a row in aiter's table makes aiter launch it

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def does(self, shape: Shape) -> bool:
        """Tells whether the shape is of its operation, and of types that it has kernels for."""
        return self.table.op == shape.OP

    def unavailable(self) -> str | None:
        """Says why the family cannot run on this machine."""
        return too_old_triton(self.machine.versions) if self.compiles else None

    @property
    def is_opt_in(self) -> bool:
        """Tells whether it runs here only when asked for."""
        return False

    @property
    def fits_table(self) -> bool:
        """Tells whether a row may name its kernels. On AMD aiter has to launch them, and elsewhere our runtime."""
        return bool(self.table.reader) and (self.in_aiter or not self.machine.device.is_amd)

    def refusal(self, shape: ShapeType) -> str | None:
        """Says why shapes of these types cannot be tuned here, in words that are the same for all sizes."""
        return None

    def conditions(self) -> dict[str, str]:
        """Returns what its results depend on, beyond the machine's versions and its search space."""
        return {}

    def history(self) -> Iterable[tuple[Key, Candidate]]:
        """Returns the winners that others have found and no table holds, on any device."""
        return ()

    def needs_compiling(self, candidate: Candidate) -> bool:
        """Tells whether a process without a GPU should compile the candidate before its trial."""
        return self.compiles

    def compile_ahead(self, shape: ShapeType, candidate: Candidate, blank_args: Sequence[Any]) -> None:
        """Compiles the candidate into a cache on disk, in a process where a Triton launch only compiles."""
        self.bind(shape, candidate)(*blank_args)

    @abstractmethod
    def candidates(self, shape: ShapeType, space: Space) -> Sequence[Candidate]:
        """Returns the legal ones, with no two that launch the same thing."""

    @abstractmethod
    def bind(self, shape: ShapeType, candidate: Candidate) -> Launcher:
        """Returns the candidate, ready to call. It also serves the other batch sizes that aiter pads to `shape`."""

    def default(self, shape: ShapeType) -> Candidate | None:
        """Returns what runs when no table has a row. Without parameters, it is a heuristic that no row can name."""
        return None

    def loaded(self, shape: ShapeType, candidate: Candidate) -> Loaded | None:
        """Where a row is turned into files of another kind, has their loader read such files. It runs in a worker."""
        return None

    def to_cells(self, candidate: Candidate) -> dict[str, str]:
        """Returns the cells of a table row that choose this candidate."""
        return self.table.named_cells(candidate)

    def to_row(self, shape: Shape, candidate: Candidate) -> Row:
        key = Key(self.machine.device.gfx, self.machine.device.cu_num, shape)
        return Row(key, {**key.cells(), **self.to_cells(candidate)})

    def from_cells(self, cells: Cells) -> Candidate | None:
        """Returns the candidate that a row chooses, if it is of this family."""
        candidate = Candidate.parse(self.table.kernel_name(cells))
        return candidate if candidate.family == self.name else None


class AiterFamily(Family[ShapeType]):
    """These are kernels that come with aiter."""

    devices: tuple[str, ...] = ("gfx950",)  # for which aiter has these kernels

    def unavailable(self) -> str | None:
        if self.machine.device.gfx not in self.devices:
            return f"needs a {' or '.join(self.devices)} GPU, and this is {self.machine.device.gfx}"
        return self._aiter_fault()

    def _aiter_fault(self) -> str | None:
        if self.machine.aiter is None:
            return "needs AMD's aiter, which is not installed (PyPI's aiter is an unrelated package)"
        return self.machine.aiter_fault or super().unavailable()

    @property
    def tree(self) -> AiterTree:
        assert self.machine.aiter
        return self.machine.aiter


class TableFamily(AiterFamily[ShapeType]):
    """These are kernels that aiter launches when a row of its table names them."""

    in_aiter = True
    libtype = ""  # in every row of this family, where the table has that column

    def warnings(self) -> list[str]:
        """Returns what makes its space smaller here than it should be, such as a catalogue that could not be read."""
        return []

    def probe(self, run: Callable[[Shape, Candidate], Outcome]) -> list[str]:
        """Find the listed kernels that this build lacks, leave them out from now on, and name them."""
        return []

    def offers(self, shape: ShapeType, space: Space, candidate: Candidate) -> bool:
        """Tells whether it is among the `candidates`. A family with very many can tell without listing them."""
        return candidate in self.candidates(shape, space)

    def lists_on_device(self, shape: ShapeType, space: Space) -> bool:
        """Tells whether it has more `candidates`, which only `listed_on_device` knows."""
        return False

    def listed_on_device(self, shape: ShapeType, space: Space, fastest: Screen) -> list[Candidate]:
        """Returns those. It runs in a GPU's worker."""
        return []

    def knows(self, row: Row) -> bool:
        """Tells whether its catalogue has the last word on the kernel of one of its rows. If not, the row is tried."""
        return True

    def always_tried(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Returns the few of a large space that often win, and that a sampler would seldom draw."""
        return []

    def modules_for(self, row: Row) -> list[Module]:
        """Returns the compiled modules of aiter's that may have been built without the row's kernel."""
        return []

    def build_module(self, rows: Sequence[Row], launch: Callable[[], object]) -> None:
        """Has aiter build the missing module of these rows. `launch` calls the public op for the first."""
        launch()

    def is_tied_to_rocm(self, row: Row) -> bool:
        """Tells whether another build of ROCm may take the row for another kernel."""
        return False

    def needed_variables(self, shape: ShapeType) -> dict[str, str]:
        """Returns the variables that this process lacks, and without which aiter never looks the shape up."""
        return {}


class FileFamily(AiterFamily[ShapeType]):
    """These are kernels that aiter configures from files of their own, which no row can stand for."""

    config_pattern: str  # matches the names of the files that `config_files` makes

    @abstractmethod
    def configured(self, shape: ShapeType) -> Candidate | None:
        """Returns what the installed files choose."""

    @classmethod
    @abstractmethod
    def config_files(cls, tuned: Mapping[ShapeType, Candidate], tree: AiterTree, gfx: str) -> dict[str, str]:
        """Returns the files that choose these candidates on `gfx`: text by name, in this aiter's layout."""

    @classmethod
    @abstractmethod
    def looked_up_as(cls) -> str:
        """Returns the name under which aiter asks for its files."""

    @classmethod
    @abstractmethod
    def called_shape(cls, call: Mapping[str, Any], gfx: str) -> Shape:
        """Returns the shape of a call that asked for them, as the probe recorded it. Raises ValueError."""

    @classmethod
    @abstractmethod
    def config_name(cls, shape: ShapeType, tree: AiterTree, gfx: str) -> str:
        """Returns the name of the file of the shape's layer."""

    @classmethod
    def heads(cls, shape: ShapeType) -> Heads | None:
        """Returns what that name leaves out, if anything."""
        return None


def table_families(families: Iterable[Family]) -> list[TableFamily]:
    return [family for family in families if isinstance(family, TableFamily)]


def file_families(families: Iterable[Family]) -> list[FileFamily]:
    return [family for family in families if isinstance(family, FileFamily)]


def available(families: Iterable[SomeFamily]) -> list[SomeFamily]:
    return [family for family in families if not family.unavailable()]


def default_for(families: Iterable[Family], shape: Shape) -> Candidate | None:
    """Returns the default of the first family that has one."""
    return next(filter(None, (family.default(shape) for family in families if family.does(shape))), None)


def chosen_by(families: Iterable[Family], row: Row) -> Candidate | None:
    """Returns the candidate that a row chooses, if it is of one of these families."""
    return next(filter(None, (family.from_cells(row.cells) for family in families if family.does(row.key.shape))), None)


def grid(space: Space) -> Iterator[dict[str, int]]:
    """Returns every combination of a space of integers."""
    return (dict(zip(space, map(int, values), strict=True)) for values in product(*space.values()))


def matches(name: str, patterns: Iterable[Value]) -> bool:
    return any(fnmatchcase(name, str(pattern)) for pattern in patterns)
