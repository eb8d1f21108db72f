"""The folders from which the engines read our results for their own kernels.

A variable names one folder, and so hides another. Ours therefore holds a copy of every file that it hides. Beside it
goes the hook, with what that has to know to keep the folder from a server that it was not tuned for.
"""

import json
import shutil
from collections.abc import Collection, Mapping
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from tuner.aiter.imported import module_name
from tuner.core.candidate import Candidate
from tuner.core.table import Key, Row
from tuner.deploy import hook
from tuner.deploy.server import Server
from tuner.ops.engine_files import YOURS, EngineFiles, engine_family
from tuner.ops.registry import op_of
from tuner.support.files import read_text, write_text
from tuner.tables.directory import Tuned

NO_ENGINE = "its engine is not installed"


def objection(tuned: Tuned, row: Row, server: Server) -> str:
    """Says why a row of an engine's own kernel cannot go into that engine's files."""
    family, entries = engine_family(op_of(row.key.shape)), tuned.manifest.entries
    assert family
    is_replayed = not tuned.manifest.run or tuned.manifest.run.mode != "live"
    files, entry, route = family.files, entries.get(row.key), tuned.routes.get(row.key)
    if not (entry and route and route.table_kernel == family.table.kernel_name(row.cells)) or is_replayed:
        return "no run has timed it against what the engine chooses"
    if not (here := server.identity(files)):
        return NO_ENGINE
    if not (files.root() or Path()).joinpath(files.lora[0]).is_file():
        return f"this {files.label} has no {files.lora[0]}, so a server that uses LoRA could not be told from others"
    if entry.conditions.get(files.engine) != here:
        return f"stale, as tuned with another {files.label} or Triton, or with other files of {files.variable}"
    for key, other in entries.items():
        is_alike = key.shape.OP == row.key.shape.OP and other.conditions["device"] == entry.conditions["device"]
        is_alike = is_alike and family.file_key(key.shape) == family.file_key(row.key.shape)
        if is_alike and _layer(key) != _layer(row.key):
            return f"{files.label} would read the same file for {key.shape.layer} on {key.gfx}"
    return ""


class Folder(NamedTuple):
    """This is what we give one engine."""

    texts: dict[str, str]  # by name
    layers: list[tuple[object, ...]]  # see EngineFamily.asked_as


def folders_of(tuned: Tuned, left_out: Collection[Key] = ()) -> dict[EngineFiles, Folder]:
    """Returns each engine's files for the rows that are not left out."""
    folders: dict[EngineFiles, Folder] = {}
    for op, table in tuned.tables.items():
        if not (family := engine_family(op)):
            continue
        kept = sorted((key for key in table.by_key if key not in left_out), key=Key.order)
        for layer, keys in ((layer, list(keys)) for layer, keys in groupby(kept, _layer)):
            folder = folders.setdefault(family.files, Folder({}, []))
            chosen = {key.shape.batch: Candidate.parse(tuned.routes[key].table_kernel) for key in keys}
            folder.texts.update(family.layer_files(tuned.manifest.entries[keys[0]].before, chosen))
            folder.layers.append(family.asked_as(layer.shape))
    return folders


def _layer(key: Key) -> Key:
    return key._replace(shape=key.shape.with_batch(1))


def write_folders(overlay: Path, folders: Mapping[EngineFiles, Folder], server: Server) -> None:
    """Writes them into an overlay, each under its engine's name. They count only with the hook on PYTHONPATH."""
    watches = {}
    for files, folder in folders.items():
        yours = server.folders.get(files, "")
        _fill(overlay / files.engine, {**folder.texts, YOURS: yours}, files, yours)
        watches[files.engine] = {
            "variable": files.variable,
            "yours": yours,
            "variables_module": files.variables_module,
            "sources": list(map(module_name, files.sources)),
            "lora": (module_name(files.lora[0]), files.lora[1]),
            "layers": folder.layers,
        }
    if watches:
        write_text(overlay / hook.ENGINES, json.dumps(watches, indent=1) + "\n")
        write_hook(overlay)


def write_hook(overlay: Path) -> None:
    write_text(overlay / hook.SITE / "sitecustomize.py", read_text(Path(hook.__file__)))


def _fill(folder: Path, ours: Mapping[str, str], files: EngineFiles, yours: str) -> None:
    """Fills the folder with our files, over copies of those that it hides."""
    hidden = {folder / name: path for name, path in files.hidden(yours).items() if name not in ours}
    for path in set(files.found_in(folder).values()) - hidden.keys() - {folder / name for name in ours}:
        path.unlink()
    for copy, path in hidden.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    for name, text in ours.items():
        write_text(folder / name, text)
