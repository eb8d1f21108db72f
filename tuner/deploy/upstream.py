"""Writes the rows that beat aiter's or an engine's own into its source tree, as a pull request needs them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.core.machine import Device, Machine
from tuner.core.merge import CONFIGS, shipped_paths, shipped_table
from tuner.core.table import Key, Row, Table, read_table
from tuner.deploy import engine_folders
from tuner.deploy.overlay import make_overlay
from tuner.deploy.server import DEFAULT, Server
from tuner.ops import as_written
from tuner.ops.engine_files import EngineFiles
from tuner.ops.family import chosen_by
from tuner.ops.operation import Operation
from tuner.ops.registry import engine_families, families_on
from tuner.support.csv_files import read_csv
from tuner.support.errors import InputError
from tuner.support.files import holds, write_text
from tuner.tables.directory import Tuned
from tuner.tables.manifest import Entry
from tuner.tables.writing import update_table, write_table

_MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")


@dataclass
class Exported:
    written: dict[Path, list[Row]] = field(default_factory=dict)
    left_out: list[tuple[Row, str]] = field(default_factory=list)


def engine_at(tree: Path) -> EngineFiles | None:
    return next((family.files for family in engine_families() if family.files.home_in(tree)), None)


def export_to_engine(directory: Path, files: EngineFiles, tree: Path) -> tuple[list[Path], dict[Key, str]]:
    """Writes the files that `run` would give the installed engine. Returns them, and the rows that are left out."""
    tuned, home = Tuned.require(directory), files.home_in(tree)
    assert home
    tuned = replace(tuned, tables={op: t for op, t in tuned.tables.items() if op.variable == files.variable})
    left_out = make_overlay(tuned, Server.found(directory, None, tuned.manifest.run)).left_out
    folder = engine_folders.folders_of(tuned, left_out).get(files)
    texts = folder.texts if folder else {}
    for name, text in texts.items():
        for path in files.unlike_installed(home, Path(name).name):
            if not holds(path, text):
                raise InputError(
                    f"{path}: it is not the installed {files.label}'s, so it was not raced; tune with that tree"
                )
    for name, text in texts.items():
        write_text(home / name, text)
    return [home / name for name in texts], {key: objection.cause for key, objection in left_out.items()}


def export_upstream(tuned: Tuned, tree: AiterTree, name: str) -> Exported:
    """Puts each such row into the file that has its key, or else into a file of this model's."""
    if not _MODEL_NAME.fullmatch(name) or "tuned" in name.lower():  # aiter finds its files by that word
        raise InputError(
            f"--name {name[:40]!r} cannot begin a file's name: use letters, digits, . _ and -, without 'tuned'"
        )
    if not tuned.manifest.run or tuned.manifest.run.mode != "live":
        raise InputError("only the results of a live run can be exported to aiter")
    exported = Exported()
    for op, table in ((op, table) for op, table in tuned.tables.items() if op.table.is_aiters):
        shipped = shipped_table(op.table, tree)
        paths = shipped_paths(op.table, tree)
        owners = {row.key: path for path in reversed(paths) for row in read_table(path, op.table).rows}
        errors = {finding.origin: finding.cause for finding in op.rules.findings(table, tree) if finding.is_error}
        by_file: dict[Path, list[Row]] = {}
        for row in table.by_key.values():
            reason = _objection(row, tuned.manifest.entries.get(row.key), shipped, tree) or errors.get(row.origin)
            if reason or not paths:
                exported.left_out.append((row, reason or "this aiter has no such table"))
            else:
                new = tree.path(CONFIGS) / "model_configs" / f"{name}_{op.table.file_name}"
                by_file.setdefault(owners.get(row.key, new), []).append(row)
        for path, rows in by_file.items():
            _write(op, path, rows, like=paths[0])
        exported.written |= by_file
    return exported


def _objection(row: Row, entry: Entry | None, shipped: Table, tree: AiterTree) -> str | None:
    """Says why the row is not known to beat what this aiter runs for its shape."""
    key = row.key
    device = Device(key.gfx, key.cu_num)
    if not device.is_amd:
        return f"aiter does not run on {key.gfx}"
    if not (entry and entry.status.ships):
        return "it is not verified"
    families = [family for family in families_on(Machine(device, aiter=tree)).values() if family.in_aiter]
    theirs, ours = shipped.lookup(key.gfx, key.cu_num, key.shape, tree), chosen_by(families, row)
    if theirs and chosen_by(families, theirs) == ours:
        return "aiter runs this kernel already"
    if not entry.gain or entry.gain.after != str(ours):
        return "it was not timed against what ran before"
    is_their_baseline = (
        str(chosen_by(families, theirs)) == entry.gain.before if theirs else entry.gain.source == DEFAULT
    )
    is_their_baseline |= bool(theirs and str(as_written.candidate_of(theirs)) == entry.gain.before)
    if not is_their_baseline:
        return "it was timed against another kernel than this aiter runs; tune with this aiter"
    return None if entry.gain.is_clear else "it is not clearly faster than aiter's"


def _write(op: Operation, path: Path, rows: Sequence[Row], like: Path) -> None:
    """A new file gets the columns of aiter's stock table, since aiter's merge mistreats files whose columns differ."""
    if not path.exists():
        write_table(path, Table(op.table), ",".join(read_csv(like, op.table.known_columns).columns) + "\n")
    before = read_table(path, op.table)
    known = op.table.known_columns  # a user's own columns stay at home
    ours = (Row(row.key, {column: cell for column, cell in row.cells.items() if column in known}) for row in rows)
    update_table(path, before.updated(ours), before)
