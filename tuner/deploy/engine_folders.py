"""The folders from which the engines read our results for their own kernels.

A variable names one folder, and so hides another. Ours therefore holds a copy of every file that it hides.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path

from tuner.core.candidate import Candidate
from tuner.core.table import Key, Row
from tuner.deploy.server import Server
from tuner.ops.engine_files import YOURS, EngineFiles
from tuner.ops.registry import op_of
from tuner.support.files import write_text
from tuner.tables.directory import Tuned

NO_ENGINE = "its engine is not installed"
LORA = "with LoRA, the engine's files would also configure kernels that were not timed"
UNASKED = "it is unknown whether the server uses LoRA, since this was not tuned from a launch command"


def objection(tuned: Tuned, row: Row, server: Server) -> str:
    """Says why a row of an engine's own kernel cannot go into that engine's files."""
    family, entries = op_of(row.key.shape).engine, tuned.manifest.entries
    assert family
    is_replayed = not tuned.manifest.run or tuned.manifest.run.mode != "live"
    files, entry, route = family.files, entries.get(row.key), tuned.routes.get(row.key)
    if not (entry and route and route.table_kernel == family.table.kernel_name(row.cells)) or is_replayed:
        return "no run has timed it against what the engine chooses"
    if not (here := server.identity(files)):
        return NO_ENGINE
    if entry.conditions.get(files.engine) != here:
        return f"stale, as tuned with another {files.label} or Triton, or with other files of {files.variable}"
    for key, other in entries.items():
        is_alike = op_of(key.shape).engine is family and other.conditions["device"] == entry.conditions["device"]
        is_alike = is_alike and family.file_key(key.shape) == family.file_key(row.key.shape)
        if is_alike and _layer(key) != _layer(row.key):
            return f"{files.label} would read the same file for {key.shape.layer} on {key.gfx}"
    return ""


def against_lora(tuned: Tuned, uses_lora: bool | None) -> dict[Key, str]:
    """Returns the rows that LoRA speaks against. An engine that was asked with it has given us no such shapes."""
    entries, keys = tuned.manifest.entries, engine_rows(tuned)
    if uses_lora is None:
        return {key: UNASKED for key in keys if key in entries and not entries[key].asked}
    return dict.fromkeys(keys if uses_lora else (), LORA)


def layer_files(tuned: Tuned, left_out: Mapping[Key, object]) -> dict[EngineFiles, dict[str, str]]:
    """Returns each engine's files for the rows that are not left out: text by name."""
    layers: dict[Key, list[Key]] = {}
    for key in engine_rows(tuned):
        if key not in left_out:
            layers.setdefault(_layer(key), []).append(key)
    files: dict[EngineFiles, dict[str, str]] = {}
    for layer, keys in layers.items():
        family, before = op_of(layer.shape).engine, tuned.manifest.entries[keys[0]].before
        assert family
        chosen = {key.shape.batch: Candidate.parse(tuned.routes[key].table_kernel) for key in keys}
        files.setdefault(family.files, {}).update(family.layer_files(before, chosen))
    return files


def engine_rows(tuned: Tuned) -> dict[Key, Row]:
    return {key: row for op, table in tuned.tables.items() if op.engine for key, row in table.by_key.items()}


def _layer(key: Key) -> Key:
    return key._replace(shape=key.shape.with_batch(1))


def write_folder(folder: Path, files: EngineFiles, ours: Mapping[str, str], server: Server) -> None:
    """Fills the folder with our files, over copies of those that it hides."""
    own = server.folders.get(files, "")
    hidden = {folder / name: path for name, path in files.hidden(own).items() if name not in ours}
    for path in set(files.found_in(folder).values()) - hidden.keys() - {folder / name for name in ours}:
        path.unlink()
    for copy, path in hidden.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    for name, text in {**ours, YOURS: own}.items():
        write_text(folder / name, text)
