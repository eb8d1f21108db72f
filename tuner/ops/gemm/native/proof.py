"""Sees what aiter's public op really launches for a row of the bf16 and 8-bit tables."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from torch import Tensor

from tuner.core.candidate import Candidate
from tuner.core.table import Row
from tuner.ops.family import Family
from tuner.ops.gemm.identification import identified
from tuner.ops.gemm.native.calls import as_if_tuned, public
from tuner.ops.gemm.native.ck import CkFamily
from tuner.ops.gemm.native.family import LibraryFamily, as_looked_up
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
    row: Row, operands: Sequence[Tensor], environment: Mapping[str, str], families: Iterable[Family]
) -> Launched:
    """The row is obeyed if the public op makes the very calls that it makes when it is handed the row."""
    shape: Any = row.key.shape
    libraries = [family for family in families if isinstance(family, LibraryFamily) and family.does(shape)]
    chosen = next(((f, candidate) for f in libraries if (candidate := f.from_cells(row.cells))), None)
    if chosen is None:
        launcher = public(shape, 1)
        return Launched(launcher, _described(_launches(partial(launcher, *operands), libraries)), obeys_row=False)

    family, candidate = chosen
    launcher = public(shape, family.slices(candidate))
    with explaining_unbuilt(family.rebuild_advice()):
        ran = _launches(partial(launcher, *operands), libraries)
    handed = as_if_tuned(shape, as_looked_up(row.cells), 1)
    is_its_library = {launch.libtype for launch in ran} == {family.libtype}
    if not is_its_library or ran != _launches(partial(handed, *operands), libraries):
        return Launched(launcher, _described(ran), obeys_row=False)

    claimed = Launched(launcher, _titled(family, candidate), obeys_row=True)
    # A module that is given the kernel's name or id launches that one, or raises.
    if not isinstance(family, CkFamily) or family.dispatch.passes_name:
        return claimed
    values = candidate.values()
    known = {
        name: partial(family.bind(shape, Candidate.of(family.name, {**values, "kernelName": name})), *operands)
        for name in family.listing.by_name
    }
    advice = family.rebuild_advice()
    return identified(claimed, partial(launcher, *operands), str(values["kernelName"]), known, advice)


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
    return " and ".join(map(str, launches)) or "a kernel of no library that we know"


def _titled(library: LibraryFamily, candidate: Candidate) -> str:
    values = candidate.values()
    words = [library.libtype, str(values.pop("kernelName", "solution"))]
    return " ".join([*words, *(f"with {key}={value}" for key, value in values.items())])
