"""The overlay: a directory's rows over those that the server has. Every way of deploying makes it here.

A row that a run wrote gets in only if all of this holds for the server at hand. Otherwise the server keeps what it had.

- It was proven, and aiter's modules are still builds that can launch it.
- It was raced against the row that it would hide.
- It leaves its layer on the path that the engine took before.

Rows that were replayed, and rows that the user wrote, are the user's word, and get in as they stand.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from tuner.aiter.tree import AiterTree
from tuner.core.merge import Overlap, merge_tables
from tuner.core.table import Key, Row, Table
from tuner.core.versions import installed_versions
from tuner.deploy import engine_folders, vllm
from tuner.deploy.builds import Builds, families_for, family_of, modules_of, settle
from tuner.deploy.server import STOCK, Server
from tuner.ops.engine_files import engine_family
from tuner.ops.family import chosen_by
from tuner.ops.faults import barring_fault
from tuner.ops.operation import Operation
from tuner.ops.registry import op_of, stored_key
from tuner.support.errors import InputError
from tuner.tables import dispatch
from tuner.tables.directory import Tuned
from tuner.tables.dispatch import Route
from tuner.tables.manifest import Entry, Status

NO_AITER = "no aiter is installed, and a table without aiter's own rows would hide them all"
_HALF_WRITTEN = "its run was cut off while it wrote its files"


class Objection(NamedTuple):
    """Says why a shape's result is left out."""

    cause: str
    status: Status = Status.UNPROVEN


@dataclass
class Overlay:
    tables: dict[Operation, Table] = field(default_factory=dict)
    routes: dict[Key, Route] = field(default_factory=dict)
    left_out: dict[Key, Objection] = field(default_factory=dict)
    overlaps: list[Overlap] = field(default_factory=list)  # of two rows of ours that this aiter cannot tell apart
    builds: Builds = field(default_factory=Builds)
    is_tied_to_rocm: bool = False

    def files(self) -> dict[str, str]:
        """Returns the text that each variable has to name."""
        files = {op.table.variable: table.render() for op, table in self.tables.items()}
        return files | ({dispatch.VARIABLE: dispatch.render_dispatch(self.routes)} if self.routes else {})


def make_overlay(tuned: Tuned, server: Server) -> Overlay:
    overlay = overlay_before_builds(tuned, server)
    for op, table in tuned.tables.items() if server.tree else ():
        ours = [row for row in table.rows if row.key not in overlay.left_out]
        if unbuilt := _unbuilt(ours, overlay.tables[op], tuned, server, overlay.builds):
            overlay.left_out |= unbuilt
            overlay.tables[op] = _merged(tuned, op, server, overlay)
        overlay.is_tied_to_rocm |= any(_is_tied(row, server) for row in ours if row.key in tuned.manifest.entries)
    overlay.routes = {key: route for key, route in overlay.routes.items() if key not in overlay.left_out}
    return overlay


def overlay_before_builds(tuned: Tuned, server: Server) -> Overlay:
    """Returns an overlay that still has the rows which wait for a compiled module, to build it from."""
    overlay, entries = Overlay(), tuned.manifest.entries
    for op, table in tuned.tables.items():
        if engine_family(op):
            causes = {key: engine_folders.objection(tuned, row, server) for key, row in table.by_key.items()}
            overlay.left_out |= {key: Objection(cause) for key, cause in causes.items() if cause}
        elif not server.tree:
            overlay.left_out |= {key: Objection(NO_AITER) for key in table.by_key if key.gfx.startswith("gfx")}
        overlay.left_out |= {row.key: Objection(_HALF_WRITTEN) for row in table.rows if tuned.is_half_written(row)}
        own = [key for key in entries if op_of(key.shape) is op and is_a_runs(tuned, key, server.tree)]
        for key in own:
            if objection := _objection(tuned, key, server):
                overlay.left_out[key] = objection
        merged = _merged(tuned, op, server, overlay)
        guessed = [key for key in own if may_move(entries[key], server)]
        if moves := dict(_moves(guessed, server, op, merged, overlay)):
            overlay.left_out |= moves
            merged = _merged(tuned, op, server, overlay)
        overlay.tables[op] = merged
        overlay.overlaps += merge_tables([table], server.tree).overlaps
    overlay.routes = {key: route for key, route in tuned.routes.items() if key not in overlay.left_out}
    return overlay


def is_a_runs(tuned: Tuned, key: Key, tree: AiterTree | None) -> bool:
    """Tells whether the key holds a live run's result, which may be that it is best without a row."""
    if not (tuned.manifest.run and tuned.manifest.run.mode == "live" and key in tuned.manifest.entries):
        return False
    row = tuned.table(op_of(key.shape)).by_key.get(key)
    return key in tuned.routes and (row is None or tuned.is_ours(row, families_for(key.gfx, key.cu_num, tree)))


def _objection(tuned: Tuned, key: Key, server: Server) -> Objection | None:
    entry, row, tree = tuned.manifest.entries[key], tuned.table(op_of(key.shape)).by_key.get(key), server.tree
    if not entry.status.ships:
        return Objection(entry.cause, entry.status)
    if row is None:
        return None
    if fault := barring_fault(row, tree):
        return Objection(f"{fault} ({fault.source})")
    hidden = server.row_for(key)
    if hidden and not _has_met(entry, row, hidden, server):
        return Objection(f"it was never raced against {server.source_of(hidden)}, which it would hide")
    if _is_tied(row, server) and not _has_its_rocm(entry, server):
        return Objection("another build of ROCm numbered its kernel")
    for module in modules_of(row, tree):
        if tree and not module.follows_table and not module.is_held(tree):
            return Objection(f"aiter's {module.files(tree)[0].stem} was built without its kernel")
    return None


def _is_tied(row: Row, server: Server) -> bool:
    return bool((family := family_of(row, server.tree)) and family.is_tied_to_rocm(row))


def _has_its_rocm(entry: Entry, server: Server) -> bool:
    if entry.rocm_build:
        return entry.rocm_build == server.rocm
    return entry.conditions.get("rocm") == installed_versions(None).get("rocm")  # all that the first release noted


def _unbuilt(ours: list[Row], merged: Table, tuned: Tuned, server: Server, builds: Builds) -> dict[Key, Objection]:
    """Returns the rows of runs that no module can serve. One that the user wrote is deployed, and `check` warns."""
    settle(builds, ours, merged, tuned.modules, server)
    return {
        row.key: Objection(f"aiter's {target.name} lacks its kernel, and modules/ has none for this aiter and ROCm")
        for target, rows in builds.lacking.items()
        for row in rows
        if target not in builds.at_start and is_a_runs(tuned, row.key, server.tree)
    }


def _has_met(entry: Entry, row: Row | None, other: Row, server: Server) -> bool:
    """Tells whether the other row's kernel took part in the shape's race."""
    fmt, tree = op_of(other.key.shape).table, server.tree
    if row and fmt.choice(row.cells) == fmt.choice(other.cells):
        return True
    if entry.raced is not None:
        return fmt.choice(other.cells) in entry.raced
    if entry.gain and str(chosen_by(families_for(*other.key[:2], tree), other)) == entry.gain.before:
        return True
    return bool(tree and server.source_of(other) == STOCK and entry.conditions.get("aiter") == _version(tree))


def _merged(tuned: Tuned, op: Operation, server: Server, overlay: Overlay) -> Table:
    """Returns our rows that are not left out, over the server's but those that a run found to be worse than none."""
    fmt, beneath = op.table, server.table(op)
    masked = set()
    for key, entry in tuned.manifest.entries.items():
        if op_of(key.shape) is op and entry.status.ships and key not in overlay.left_out:
            rows = filter(None, (beneath.by_key.get(stored_key(cells)) for cells in entry.masks))
            masked |= {row.key for row in rows if _has_met(entry, None, row, server)}
    ours = Table(fmt, tuple(row for row in tuned.table(op).rows if row.key not in overlay.left_out))
    return merge_tables([ours, beneath.updated(drop=masked) if masked else beneath], server.tree).table


def may_move(entry: Entry, server: Server) -> bool:
    """Tells whether vLLM may be the engine, and was not asked about this result with the aiter that is at hand."""
    if "vllm" not in server.engines:
        return False
    root, tree = server.engines["vllm"], server.tree
    is_same_vllm = entry.asked == f"vllm {_vllm_version(root)}" if root else entry.asked.startswith("vllm")
    return not (is_same_vllm and tree and entry.conditions.get("aiter") == _version(tree))


@cache
def _vllm_version(root: Path) -> str:
    return next((found.version for found in metadata.distributions(name="vllm", path=[str(root)])), "source")


def _moves(
    own: list[Key], server: Server, op: Operation, merged: Table, overlay: Overlay
) -> Iterator[tuple[Key, Objection]]:
    causes: dict[Key, str] = {}  # by layer
    for key in (key for key in own if key not in overlay.left_out):
        layer = key._replace(shape=key.shape.with_batch(1))
        if layer not in causes:
            causes[layer] = vllm.moved(layer, server.table(op), merged, server.tree)
        if causes[layer]:
            yield key, Objection(causes[layer], Status.WITHDRAWN)


_version = cache(AiterTree.version)


def require_usable_path(directory: Path) -> None:
    if ":" in str(directory.resolve()):
        raise InputError(f"{directory.resolve()}: aiter takes a colon for the end of a path; choose another directory")
