"""Kernel names that are wrong whatever the aiter: our own, as family/parameter=value, and any that is cut short."""

import re
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.core.candidate import Candidate
from tuner.core.machine import Device, Machine
from tuner.core.table import Key, Table
from tuner.ops import as_written
from tuner.ops.family import Family, FileFamily, available, chosen_by
from tuner.ops.finding import RETUNE, Finding, unjudged
from tuner.ops.operation import Operation
from tuner.ops.registry import family_types, op_of
from tuner.support.errors import InputError
from tuner.tables import manifest

_FORM = re.compile(r"\w+(/\w+=[^/]*)*")


class Names:
    """Judges the names of candidates in the files of one directory."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def findings(self, name: str, key: Key, origin: str) -> Iterator[Finding]:
        candidate, op = _parsed(name), op_of(key.shape)
        family = next((family for family in op.families if family.name == candidate.family), None)
        if not _FORM.fullmatch(name):
            fault = "it is not of the form family/parameter=value"
        elif candidate.family in as_written.FAMILIES:
            return  # the row is judged instead
        elif not family and candidate.family in self._recorded_families:
            yield unjudged(origin, "their kernels are known only from the manifest")
            return
        elif not family:
            fault = f"{op.name} has no family of that name"
        elif family.in_aiter:
            return  # what these take differs from kernel to kernel, and the row is judged instead
        elif op.default_is_a_row and not candidate.params:
            return  # the reader's own choice
        elif family.parameters and self._is_replayed:  # a recording need not vary every parameter
            fault = _parameter_fault(family, candidate, may_lack=True)
        elif family.parameters:
            fault = _parameter_fault(family, candidate)
        else:  # without a search space, it has only a few
            listed = family(Machine(Device(key.gfx, key.cu_num))).candidates(key.shape, {})
            fault = "" if candidate in listed else f"{family.name} has {', '.join(map(str, listed)) or 'none'} here"
        if fault:
            yield Finding(origin, f"there is no kernel {name}: {fault}", RETUNE)

    @cached_property
    def _record(self) -> manifest.Manifest:
        try:
            return manifest.read_manifest(self._directory / manifest.FILE_NAME)
        except InputError:
            return manifest.Manifest()

    @property
    def _is_replayed(self) -> bool:
        return bool(self._record.run and self._record.run.mode != "live")

    @cached_property
    def _recorded_families(self) -> set[str]:
        """Returns those that the directory was tuned with and that we do not have, such as a recording's."""
        record = self._record
        winners = {Candidate.parse(entry.winner).family for entry in record.entries.values()}
        return {*winners, *(record.run.search_spaces if record.run else ())} - {each.name for each in family_types()}


_parsed = cache(Candidate.parse)


@cache
def _parameter_fault(family: type[Family], candidate: Candidate, may_lack: bool = False) -> str:
    values = candidate.values()
    if unknown := [key for key in values if key not in family.parameters]:
        return f"{family.name} has no parameter {unknown[0]}"
    if missing := [
        key for key in family.parameters if key not in values and key not in family.optional and not may_lack
    ]:
        return f"it lacks {', '.join(missing)}, as if cut short"
    # A family with configuration files also runs whatever aiter's own files hold.
    limits = {} if issubclass(family, FileFamily) else family.allowed
    wrong = (key for key, value in values.items() if value == "" or value not in limits.get(key, [value]))
    return next((f"{key} cannot be {values[key]!r}" for key in wrong), "")


def name_findings(op: Operation, table: Table, tree: AiterTree | None, directory: Path) -> Iterator[Finding]:
    """Judges the rows that an operation cannot look up in aiter: those of other devices, and all without an aiter."""
    names = Names(directory)

    @cache
    def families_on(gfx: str, cu_num: int) -> list[Family]:
        return available(family(Machine(Device(gfx, cu_num))) for family in op.families)

    for row in table.rows:
        is_amd = row.key.gfx.startswith("gfx")
        if is_amd and tree and op.table.is_aiters:
            continue
        name = op.table.kernel_name(row.cells)
        if "/" in name:
            yield from names.findings(name, row.key, row.origin)
        elif not is_amd:  # a family can have cells of its own for a candidate
            yield from names.findings(str(chosen_by(families_on(*row.key[:2]), row) or name), row.key, row.origin)
        elif name.startswith("_ZN") and not name.endswith("E"):
            yield Finding(row.origin, f"there is no kernel {name}: the symbol is cut short", RETUNE)
        else:
            yield unjudged(row.origin, "no aiter is at hand to look their kernels up in")
