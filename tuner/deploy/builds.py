"""Decides which compiled module serves each row: the installed one, one that a run has built, or none."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tuner.aiter.modules import FoundBy, Module
from tuner.aiter.tree import AiterTree
from tuner.core.machine import Device, Machine
from tuner.core.table import Row, Table
from tuner.deploy.server import Server
from tuner.ops.family import Family, TableFamily, table_families
from tuner.ops.finding import Finding
from tuner.ops.registry import families_on
from tuner.tables.built_modules import BuiltModule

Gpu = tuple[str, int]  # the architecture and the CU count


class Target(NamedTuple):
    """This is a module, as it is built for one kind of GPU."""

    gfx: str
    cu_num: int
    name: str


@dataclass
class Builds:
    """Says what an overlay's rows need, beyond a stock build of aiter."""

    ours: dict[Target, BuiltModule] = field(default_factory=dict)  # that take the place of the installed ones
    at_start: set[Target] = field(default_factory=set)  # that aiter has yet to build, and will from our table
    lacking: dict[Target, list[Row]] = field(default_factory=dict)  # that a run could build, with the rows that wait
    installed: set[Module] = field(default_factory=set)  # that the other rows rest on

    def paths(self, device: Gpu | None) -> dict[str, Path]:
        """Returns our modules for a GPU, by name."""
        return {target.name: module.path for target, module in self.ours.items() if target[:2] == device}

    def contents(self, device: Gpu | None) -> dict[str, bytes]:
        return {name: path.read_bytes() for name, path in self.paths(device).items()}

    def settles(self, finding: Finding) -> bool:
        """Tells whether it warns of a module that the server is given, or builds as it starts."""
        return any(target.name == finding.unbuilt_module for target in (*self.ours, *self.at_start))


@cache
def families_for(gfx: str, cu_num: int, tree: AiterTree | None) -> list[Family]:
    """Returns the families that can read the rows of a device, which need not be present."""
    families = families_on(Machine(Device(gfx, cu_num), aiter=tree, has_flydsl=True)).values()
    return [family for family in families if not family.in_aiter or (tree and gfx.startswith("gfx"))]


def family_of(row: Row, tree: AiterTree | None) -> TableFamily | None:
    families = table_families(families_for(*row.key[:2], tree))
    return next((family for family in families if family.does(row.key.shape) and family.from_cells(row.cells)), None)


def modules_of(row: Row, tree: AiterTree | None) -> list[Module]:
    return family.modules_for(row) if (family := family_of(row, tree)) else []


def rows_for(target: Target, table: Table, tree: AiterTree) -> dict[Module, Row]:
    """Returns all that a build of the module takes from the table, each with a row that asks for it."""
    rows = (row for row in table.rows if row.key[:2] == target[:2])
    return {module: row for row in rows for module in modules_of(row, tree) if module.pattern == target.name}


def settle(builds: Builds, ours: Iterable[Row], merged: Table, built: Iterable[BuiltModule], server: Server) -> None:
    """Adds what our rows of one table need. A module of ours has to serve all the rows of the `merged` one."""
    tree, waiting = server.tree, dict[Target, list[Row]]()
    assert tree
    for row in ours:
        for module in modules_of(row, tree):
            if module.is_held(tree):
                builds.installed.add(module)
            elif module.follows_table:
                waiting.setdefault(Target(*row.key[:2], module.pattern), []).append(row)
    for target, rows in waiting.items():
        needed = rows_for(target, merged, tree)
        if fitting := next((module for module in built if _fits(module, target, needed, server)), None):
            builds.ours[target] = fitting
            continue
        builds.lacking[target] = rows
        if all(not module.files(tree) and module.found_by is not FoundBy.NUMBER for module in needed):
            builds.at_start.add(target)


def _fits(module: BuiltModule, target: Target, needed: Mapping[Module, Row], server: Server) -> bool:
    about, kernels = module.about, {each.kernel for each in needed}
    if (about.gfx, about.cu_num, about.name) != target or not kernels <= set(about.kernels):
        return False
    if any(each.found_by is FoundBy.SHAPE for each in needed) and not set(about.added) <= kernels:
        return False  # it would still launch the kernel of a row that is gone
    return (about.aiter, about.rocm) == (server.aiter_build, server.rocm)
