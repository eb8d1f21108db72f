"""Sees what aiter's public op really launches for a row of the bf16 and 8-bit tables."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from torch import Tensor

from tuner.core.candidate import Candidate
from tuner.core.table import Row, TableFormat
from tuner.ops.family import Family
from tuner.ops.gemm.identification import identified
from tuner.ops.gemm.native.calls import as_if_tuned, public
from tuner.ops.gemm.native.checks import libtype_of
from tuner.ops.gemm.native.ck import CkFamily
from tuner.ops.gemm.native.family import MOST_SLICES, LibraryFamily, as_looked_up
from tuner.ops.gemm.operation import by_its_lookup
from tuner.ops.gemm.rebuilding import explaining_unbuilt
from tuner.ops.operation import Launched
from tuner.support.patching import Call, watched


class _Launch(NamedTuple):
    """This is a call from aiter's Python into one of its libraries."""

    libtype: str
    function: str
    arguments: tuple[str, ...]  # all but the tensors

    def __str__(self) -> str:
        return f"{self.function}({', '.join(self.arguments)})"


def launched(
    table: TableFormat, row: Row, operands: Sequence[Tensor], environment: Mapping[str, str], families: Iterable[Family]
) -> Launched:
    """The row is obeyed if the public op makes the very calls that it makes when it is handed the row."""
    shape: Any = row.key.shape
    libraries = [family for family in families if isinstance(family, LibraryFamily) and family.does(shape)]
    family = next((f for f in libraries if f.libtype == libtype_of(row.cells, shape)), None)
    candidate = family.from_cells(row.cells) if family else None
    launcher = public(shape, family.slices(candidate) if family and candidate and family.knows(row) else MOST_SLICES)
    with explaining_unbuilt():
        ran = _launches(partial(launcher, *operands), libraries)
    if any(launch.libtype != libtype_of(row.cells, shape) for launch in ran):
        return Launched(launcher, _described(ran), obeys_row=False)
    if not ran:  # its library, or the way into it, is one that we do not know
        claimed = by_its_lookup(row, table, launcher, operands)
    elif ran == _launches(partial(as_if_tuned(shape, as_looked_up(row.cells), 1), *operands), libraries):
        claimed = Launched(launcher, _titled(family, candidate) if family and candidate else _described(ran), True)
    else:
        return Launched(launcher, _described(ran), obeys_row=False)

    # A module that is given the kernel's name or id launches that one, or raises.
    if not (claimed.obeys_row and candidate and isinstance(family, CkFamily)) or family.goes_by_name:
        return claimed
    values = candidate.values()
    known = {
        name: partial(family.bind(shape, Candidate.of(family.name, {**values, "kernelName": name})), *operands)
        for name in family.listing.by_name
    }
    return identified(claimed, partial(launcher, *operands), str(values["kernelName"]), known)


def _launches(call: Callable[[], Any], libraries: Iterable[LibraryFamily]) -> list[_Launch]:
    watches: dict[tuple[str, str], list[Call]] = {}
    with ExitStack() as stack:
        for library in libraries:
            for module, function in (entry.split(":") for entry in library.entries):
                with suppress(ImportError, AttributeError):  # not every release has every entry
                    watches[library.libtype, function] = stack.enter_context(watched(import_module(module), function))
        call()
    return [_Launch(*where, _arguments(seen)) for where, calls_seen in watches.items() for seen in calls_seen]


def _arguments(call: Call) -> tuple[str, ...]:
    labelled = [*(("", value) for value in call.args), *((f"{key}=", value) for key, value in call.options.items())]
    return tuple(f"{label}{value}" for label, value in labelled if value is not None and not isinstance(value, Tensor))


def _described(launches: Sequence[_Launch]) -> str:
    return " and ".join(map(str, launches))


def _titled(library: LibraryFamily, candidate: Candidate) -> str:
    values = candidate.values()
    words = [library.libtype, str(values.pop("kernelName", "solution"))]
    return " ".join([*words, *(f"with {key}={value}" for key, value in values.items())])
