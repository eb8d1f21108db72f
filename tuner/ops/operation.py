"""What an operation has to provide."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from tuner.aiter.tree import AiterTree
from tuner.core.layers import CallOptions, Layer
from tuner.core.settings import Settings
from tuner.core.shape import Shape
from tuner.core.statistics import MIN_GAIN
from tuner.core.table import Row, Table, TableFormat, Trial
from tuner.ops.family import Family, Launcher, Unsupported
from tuner.ops.finding import Finding
from tuner.support.csv_files import Cells, CsvFile

if TYPE_CHECKING:  # they import torch
    from tuner.ops.case import Case
    from tuner.quant.draw import Draw


@dataclass(frozen=True)
class Operand:
    """This is one of the tensors that an operation takes."""

    name: str
    size: tuple[int, ...]
    dtype: str  # its name in torch
    is_weight: bool = False  # the same in every call of a layer, and cold in the cache


@dataclass(frozen=True)
class Lookup:
    """This is a line of a log in which aiter looked for a row."""

    shape: Shape
    is_hit: bool
    other: str = ""  # where the line is worded as ours but is not for us to tune: what it is about
    may_be_ours: bool = False  # the line does not say which table it is about, so --op settles it


@dataclass(frozen=True)
class Launched:
    """Says what aiter's public op starts for a row's shape."""

    launcher: Launcher
    kernel: str
    obeys_row: bool  # as far as can be seen
    doubt: str = ""  # where that is not far enough: why, and what would settle it
    remedy: str = ""  # where it does not obey the row: what would make it


@dataclass(frozen=True)
class LogFormat:
    """Says how aiter logs the operation's lookups."""

    marks: tuple[str, ...]  # how its lines begin, the usual way first
    read: Callable[[str], Lookup | None]  # raises ValueError for a garbled line
    miss_line: Callable[[Any], str]  # a miss as aiter would log it
    unlogged_note: str = ""  # for a log that has none of its lines
    warnings: Mapping[str, str] = field(default_factory=dict)  # words of aiter's, and the note that each calls for


NO_LOG = LogFormat((), lambda line: None, str)  # for an operation whose calls no log describes


@dataclass(frozen=True)
class LookupFunction:
    """This is the function in which aiter looks for a row, and how its arguments give the shape."""

    module: str
    name: str
    # From its arguments and the public op's, by name. A tensor is a mapping with its size. Raises ValueError.
    shape: Callable[[Mapping[str, Any], Mapping[str, Any], AiterTree | None], Shape]
    public: str = ""  # the op of the same module whose arguments shape the call


class TracedOp(NamedTuple):
    """This is a call of a torch op in a profiler trace. Each list has an entry for each argument."""

    name: str
    sizes: Sequence[Sequence[int]]
    dtypes: Sequence[str]  # as torch spells them, or empty for what is no tensor
    scalars: Sequence[str]


def _is_no_engines(*_: object) -> NoReturn:
    raise ValueError("no engine has a kernel of its own for this operation")


@dataclass(frozen=True)
class ShapeSources:
    """Says how the operation's shapes follow from other sources than logs and lists."""

    json_key: str = ""  # under which `shapes --json` lists them, if not under the operation's name
    shipped_lists: Mapping[str, str] = field(default_factory=dict)  # by torch's device type: the default source
    from_layer: Callable[[Layer], Shape | None] = lambda layer: None  # its call for one token
    lookup: LookupFunction | None = None
    from_trace: Callable[[TracedOp], Shape | None] = lambda op: None  # raises ValueError or IndexError
    from_launches: Callable[[Mapping[str, Any]], Shape] = _is_no_engines  # of an engine's own kernel; raises ValueError
    # The case of a GPU MODE task, whose names are given in lower case and without underscores.
    from_task: Callable[[Mapping[str, int]], Shape | None] = lambda sizes: None
    # The keys that an aiter looks up, each with its call. The flag says that the shape is a model's call, and no key.
    settle: Callable[[Any, CallOptions, bool, AiterTree | None], Sequence[Shape]] = lambda shape, *_: [shape]
    # Where the settled call may not be the server's. Raises InputError for a bad option.
    remarks: Callable[[Any, CallOptions, bool], list[str]] = lambda *_: []


@dataclass(frozen=True)
class RowRules:
    """Says what `check` finds in the operation's table. Spelling and repeated keys are checked for every table."""

    findings: Callable[[Table, AiterTree | None], Iterable[Finding]] = lambda table, tree: ()
    header_findings: Callable[[Collection[str], str], Iterable[Finding]] = lambda columns, origin: ()
    # The harm that two rows under one key do.
    duplicate_effect: Callable[[Row, Row], str | None] = lambda a, b: None if a.cells == b.cells else "aiter raises"
    # The harm that a blank does in an integer column which aiter does not pass to kernels.
    blank_effect: Callable[[Row, str], str | None] = lambda row, column: None
    mended: Callable[[Row, AiterTree | None], Cells] = lambda row, tree: row.cells  # without its fixable faults


def _has_no_public_op(*_: object) -> NoReturn:
    raise Unsupported("aiter has no public op for this operation")


@dataclass(frozen=True)
class AiterOp:
    """This is aiter's side of the operation: its public op, which follows the active table, and its own tuner."""

    files: tuple[str, ...] = ()  # patterns of all that the operation reads in aiter's tree, besides its tables
    public: Callable[[Any], Launcher] = _has_no_public_op
    under_row: Callable[[Row, AiterTree | None], Launcher] = _has_no_public_op  # whatever kernel the row names
    # What it really starts for a row's shape, given the operands, the variables and the families.
    launched: Callable[[Row, Sequence[Any], Mapping[str, str], Sequence[Family]], Launched] = _has_no_public_op
    has_sound_default: Callable[[Any], bool] = lambda shape: True  # False where it is wrong without a row
    read_profile: Callable[[CsvFile, float], Iterable[Trial]] | None = None  # a --profile_file, given the errRatio
    module_name: str = ""  # of a Python module that puts the rows into aiter, where that is possible
    render_module: Callable[[Table], str] = lambda table: ""


@dataclass(eq=False)
class Operation:
    """This is one of aiter's tables, with the op that reads it; or a kernel that an engine configures from files.

    Only `case` and the launchers may import torch. What depends on the sizes alone, such as the lookup order and the
    work, belongs to the shape.
    """

    table: TableFormat
    label: str  # what it is called in a sentence
    families: tuple[type[Family], ...]  # the first that can run on a machine provides the default
    examples: tuple[Shape, ...]  # a shape of each type that it tunes, small enough for the CPU
    operands: Callable[[Any], Sequence[Operand]]  # the tensors that its launchers take, the activations first
    case: Callable[[Any, "Draw", Settings], "Case[Any]"]  # seeded operands, with the reference and the limits
    log: LogFormat
    # The measured columns of a row, by aiter's definitions, from the shape, the µs and the errRatio.
    measured_cells: Callable[[Any, float, float], dict[str, str]] = lambda shape, us, _: {"us": str(round(us, 4))}
    sources: ShapeSources = field(default_factory=ShapeSources)
    rules: RowRules = field(default_factory=RowRules)
    aiter: AiterOp = field(default_factory=AiterOp)
    least_gain: float = MIN_GAIN  # by which a kernel has to beat the one that serves a shape
    default_is_a_row: bool = False  # its table's reader has a choice for every shape, which keeps its place as rows do
    folder_variable: str = ""  # that names the files into which its rows are turned

    @property
    def name(self) -> str:
        return self.table.op

    @property
    def variable(self) -> str:
        """Returns the variable through which a server gets its results, if there is one."""
        return self.table.variable if self.table.is_aiters else self.folder_variable


def own_table(shape_type: type[Shape], reader: str = "") -> TableFormat:
    """Returns the format for an operation that has no table in aiter."""
    name, kernel = shape_type.OP, ("configuration",)
    columns = ("gfx", "cu_num", *shape_type.COLUMNS, *kernel, "us")
    variable = f"AITER_TUNER_{name.upper()}"  # set only for a proof
    return TableFormat(shape_type, f"{name}_tuned", variable, "", columns, kernel, kernel, reader=reader)


def imported_on_call(module: str, name: str) -> Callable[..., Any]:
    """Returns a function or class of a module that imports torch, which a coordinator never calls."""
    return lambda *args: getattr(import_module(module), name)(*args)


def rate_cells(us: float, flops: float, moved_bytes: float) -> dict[str, str]:
    """Returns a time, with the two rates that aiter's tables give beside it."""
    return {
        "us": str(round(us, 4)),
        "tflops": str(round(flops / us / 1e6, 2)),
        "bw": str(round(moved_bytes / us / 1e3, 2)),
    }
