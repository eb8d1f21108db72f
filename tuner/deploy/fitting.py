"""What `run` takes of a directory, on a machine where nobody has looked at it first.

Beside the overlay's rules, a row has to be for this GPU, not stale, and free of errors that `check` finds here.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tuner.core.machine import Device
from tuner.core.table import Key, Table
from tuner.core.versions import installed_versions
from tuner.deploy import hook
from tuner.deploy.builds import Gpu
from tuner.deploy.overlay import Overlay, is_a_runs, make_overlay
from tuner.deploy.server import Server
from tuner.deploy.triton_files import TritonFiles, layer_files
from tuner.ops.family import Heads
from tuner.ops.operation import Operation
from tuner.ops.registry import op_of
from tuner.support.errors import InputError
from tuner.tables.check.directory import directory_findings
from tuner.tables.check.tables import row_findings
from tuner.tables.directory import Tuned

_TRITON_READER = f"{hook.TRITON_MODULE.replace('.', '/')}.py"
_STALE_WITH = ("aiter", "rocm", "triton", "flydsl")  # which hold or compile the kernels, old and new


@dataclass(frozen=True)
class Fit:
    tuned: Tuned  # without what is left out
    overlay: Overlay
    triton: dict[str, str]  # see TritonFiles
    heads: dict[str, Heads]
    left_out: dict[Key, str]  # rows and Triton configurations, with the cause


def fit(directory: Path, tuned: Tuned, server: Server, gpu: Gpu | None) -> Fit:
    """Raises InputError for a damaged file. Where the GPU is unknown, aiter finds only its own GPU's rows anyway."""
    entries = {key: entry for key, entry in tuned.manifest.entries.items() if entry.status.ships}
    rows = {key for table in tuned.tables.values() for key in table.by_key}
    causes = dict(_faulty(directory, tuned, server)) | dict(_stale(tuned, server))
    causes |= {key: f"for {Device(*key[:2]).label}" for key in (*rows, *entries) if gpu and key[:2] != gpu}
    kept = _without(tuned if gpu else replace(tuned, modules=()), causes)
    for op in (op for op, table in kept.tables.items() if server.tree or table.rows):
        try:
            server.table(op)
        except InputError as error:
            cause = f"the server's own rows, which ours would hide, cannot be read: {error}"
            causes = {key: cause for key in (*rows, *entries) if op_of(key.shape) is op} | causes
            kept = _without(kept, causes)
    overlay = make_overlay(kept, server)
    causes |= {key: objection.cause for key, objection in overlay.left_out.items()}
    kept = _without(kept, overlay.left_out)
    triton, _, heads = layer_files(kept, server, overlay, gpu) if server.tree else TritonFiles({}, [], {})
    configured = {key for key, entry in entries.items() if entry.triton}
    if triton and server.tree and not server.tree.path(_TRITON_READER).is_file():
        triton, causes = {}, dict.fromkeys(configured, "this aiter takes Triton files only by install-triton") | causes
    return Fit(kept, overlay, triton, heads, {key: cause for key, cause in causes.items() if key in rows | configured})


def _faulty(directory: Path, tuned: Tuned, server: Server) -> Iterator[tuple[Key, str]]:
    """Yields the rows that this aiter cannot run. An error that shows without any aiter is damage."""
    if not (origins := {found.origin for found in directory_findings(directory, server.tree) if found.is_error}):
        return
    for found in directory_findings(directory, None):
        if found.is_error and found.origin in origins:
            raise InputError(f"{found.origin}: {found.cause}; {found.remedy}")
    for op, table in tuned.tables.items():
        findings = row_findings(op, table, server.tree, directory / op.table.file_name)
        errors = {found.origin: found.cause for found in findings if found.is_error}
        yield from ((row.key, errors[row.origin]) for row in table.rows if row.origin in errors)


def _stale(tuned: Tuned, server: Server) -> Iterator[tuple[Key, str]]:
    here = installed_versions(server.tree)
    for key, entry in tuned.manifest.entries.items() if server.tree else ():
        then = entry.conditions
        changed = [name for name in _STALE_WITH if name in then and then[name] != here.get(name)]
        if changed and key.gfx.startswith("gfx") and is_a_runs(tuned, key, server.tree):
            name = changed[0]
            yield key, f"stale, as tuned with {name} {then[name]}, and here is {here.get(name, 'none')}"


def _without(tuned: Tuned, keys: Collection[Key]) -> Tuned:
    """A table goes too once nothing is left of its operation, so that the server reads what it always has."""
    entries = {key: entry for key, entry in tuned.manifest.entries.items() if key not in keys}
    tables: dict[Operation, Table] = {}
    for op, table in tuned.tables.items():
        rest = Table(op.table, tuple(row for row in table.rows if row.key not in keys))
        if rest.rows or any(op_of(key.shape) is op and entry.status.ships for key, entry in entries.items()):
            tables[op] = rest
    routes = {key: route for key, route in tuned.routes.items() if key not in keys}
    return replace(tuned, tables=tables, routes=routes, manifest=replace(tuned.manifest, entries=entries))
