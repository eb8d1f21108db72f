"""The JSON files of aiter's Triton GEMMs. No variable names them: `run` has a hook, and `install` writes into aiter."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

from tuner.aiter.capabilities import Capabilities
from tuner.aiter.tree import TRITON_CONFIGS, AiterTree
from tuner.core.candidate import Candidate
from tuner.core.machine import MI355X
from tuner.core.shape import Shape
from tuner.core.table import Key
from tuner.deploy import vllm
from tuner.deploy.builds import Gpu, families_for
from tuner.deploy.overlay import Overlay, may_move
from tuner.deploy.server import Server
from tuner.ops.family import FileFamily, Heads, file_families
from tuner.ops.registry import op_of, operations
from tuner.support.errors import InputError
from tuner.support.files import holds, read_text, write_text
from tuner.tables.directory import Tuned
from tuner.tables.manifest import Entry

DIRECTORY = "triton"
_LEDGER = "aiter-tuner-installed.json"

_Record = dict[str, Any]  # of one file: what it held before, and all that we have written to it


class TritonFiles(NamedTuple):
    texts: dict[str, str]  # by name, in this aiter's layout
    withheld: list[str]  # why some that would gain are not among them
    heads: dict[str, Heads]  # for the names of those that hold for one number of heads only


def layer_files(tuned: Tuned, server: Server, overlay: Overlay, gpu: Gpu | None = None) -> TritonFiles:
    """Returns the files of the results that gain.

    A name says which AMD GPU it is for, and holds what that one measured. GPUs that differ only in their CU count share
    their files, and there the larger one's result stays. With `gpu`, only that one's results count, even NVIDIA's.
    """
    files, heads = dict[str, str](), dict[str, Heads]()
    withheld, tree, entries = [], server.tree, tuned.manifest.entries
    assert tree
    chosen: dict[tuple[str, type[FileFamily]], dict[Shape, Candidate]] = {}
    keys = (key for key in entries if (key[:2] == gpu if gpu else key.gfx.startswith("gfx")))
    for key in sorted(keys, key=Key.order):
        op, entry, gfx = op_of(key.shape), entries[key], _files_of(key.gfx)
        for family in (
            file_families(families_for(key.gfx, key.cu_num, tree)) if op in tuned.tables and entry.status.ships else ()
        ):
            if family.name not in entry.triton or not _gains(entry, family, key.shape):
                continue
            name, table = family.config_name(key.shape, tree, gfx), overlay.tables[op]
            if may_move(entry, server) and (cause := vllm.moved(key, table, table, tree, [name])):
                withheld.append(f"{Path(name).name}: {cause}")
            else:
                chosen.setdefault((gfx, type(family)), {})[key.shape] = Candidate.parse(entry.triton[family.name])
                heads |= {name: own} if (own := family.heads(key.shape)) else {}
    for (gfx, kind), candidates in chosen.items():
        files |= kind.config_files(candidates, tree, gfx)
    return TritonFiles(files, list(dict.fromkeys(withheld)), {name: heads[name] for name in heads if name in files})


def _files_of(gfx: str) -> str:
    """aiter has no files for NVIDIA, where those of gfx950 stand in."""
    return gfx if gfx.startswith("gfx") else MI355X.gfx


@dataclass(frozen=True)
class _WithFile(AiterTree):
    """This is an aiter in which one file is another."""

    name: str = ""
    file: Path = Path()

    def path(self, relative: str) -> Path:
        return self.file if relative == self.name else super().path(relative)

    @property
    def capabilities(self) -> Capabilities:
        return AiterTree(self.root, self.observed).capabilities


def configured_with(files: Mapping[str, str], family: FileFamily, shape: Shape) -> Candidate | None:
    """Returns what aiter would choose for a call if it had these files."""
    tree = family.tree
    if (name := family.config_name(shape, tree, _files_of(family.machine.device.gfx))) not in files:
        return family.configured(shape)
    with NamedTemporaryFile("w", encoding="utf-8") as file:
        print(files[name], file=file, flush=True)
        changed = _WithFile(tree.root, tree.observed, f"{TRITON_CONFIGS}/{name}", Path(file.name))
        return type(family)(replace(family.machine, aiter=changed)).configured(shape)


def _gains(entry: Entry, family: FileFamily, shape: Shape) -> bool:
    """Tells whether the entry's configuration has beaten the one that this aiter has, or has taken its place."""
    installed, gain = str(family.configured(shape)), entry.triton_gains.get(family.name)
    if gain is None:  # what aiter had was wrong
        return installed != entry.triton[family.name] or entry.raced is not None
    return gain.before != gain.after and installed in (gain.before, gain.after)


def write_layer_files(directory: Path, tuned: Tuned, server: Server, overlay: Overlay) -> None:
    """Without an aiter to give the layout, it only removes the files of tables that are gone."""
    tree = server.tree
    texts = layer_files(tuned, server, overlay).texts if tree else {}
    files = {directory / DIRECTORY / name: text for name, text in texts.items()}
    ops = [op for op in operations() if tree or op not in tuned.tables]
    for pattern in {family.config_pattern for op in ops for family in op.families if issubclass(family, FileFamily)}:
        for path in set((directory / DIRECTORY).rglob(pattern)) - files.keys():
            path.unlink()
    for path, text in files.items():
        write_text(path, text)


def install(files: dict[str, str], tree: AiterTree) -> list[Path]:
    """Writes the files into aiter. What each held before is noted first, so that an undo is always possible."""
    configs, ledger = tree.path(TRITON_CONFIGS), _read_ledger(tree)
    for name, text in files.items():
        path = configs / name
        if name not in ledger or not _is_ours(path, ledger[name]):
            ledger[name] = {"before": path.read_bytes().decode() if path.exists() else None, "written": []}
        ledger[name]["written"].append(text)
    write_text(configs / _LEDGER, json.dumps(ledger))
    for name, text in files.items():
        write_text(configs / name, text)
    return [configs / name for name in files]


def uninstall(tree: AiterTree) -> list[Path]:
    """Restores aiter's files, except those that something else, such as an upgrade, has replaced since."""
    configs, restored = tree.path(TRITON_CONFIGS), []
    for name, record in _read_ledger(tree).items():
        if _is_ours(path := configs / name, record):
            if record["before"] is None:
                path.unlink()
            else:
                write_text(path, record["before"])
            restored.append(path)
    (configs / _LEDGER).unlink(missing_ok=True)
    return restored


def _is_ours(path: Path, record: _Record) -> bool:
    return any(holds(path, text) for text in record["written"])


def _read_ledger(tree: AiterTree) -> dict[str, _Record]:
    path = tree.path(TRITON_CONFIGS) / _LEDGER
    try:
        return dict(json.loads(read_text(path))) if path.exists() else {}
    except json.JSONDecodeError as error:
        raise InputError(f"{path}: damaged ({error})") from None
