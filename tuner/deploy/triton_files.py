"""The JSON files of aiter's Triton GEMMs. No variable points aiter at them, so they go into its installation."""

import json
from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.aiter.triton_catalogue import CONFIGS, Config, TritonOp, to_config
from tuner.candidate import Candidate
from tuner.errors import InputError
from tuner.families import FAMILIES
from tuner.families.aiter_triton import AiterTriton
from tuner.files import holds, read_text, write_text
from tuner.shapes import GemmShape
from tuner.tables.manifest import Manifest

DIRECTORY = "triton"
_LEDGER = "aiter-tuner-installed.json"
_OPS = {family.name: family.triton_op for family in FAMILIES if issubclass(family, AiterTriton)}


def layer_files(manifest: Manifest, tree: AiterTree) -> dict[str, str]:
    """Text by name, in this aiter's layout. The names say gfx950, so only what a gfx950 measured goes in."""
    layers: dict[tuple[TritonOp, int, int], dict[int, Config]] = {}
    for key, entry in manifest.entries.items():
        if key.gfx == "gfx950" and isinstance(shape := key.shape, GemmShape):
            for family, candidate in entry.triton.items():
                layers.setdefault((_OPS[family], shape.n, shape.k), {})[shape.m] = to_config(Candidate.parse(candidate))
    return {op.file_for(tree, n, k): op.layer_file(tree, n, k, tuned) for (op, n, k), tuned in layers.items()}


def write_layer_files(directory: Path, manifest: Manifest, tree: AiterTree) -> None:
    files = {directory / DIRECTORY / name: text for name, text in layer_files(manifest, tree).items()}
    for path in set((directory / DIRECTORY).rglob("*GEMM-A*WFP4*-N=*.json")) - files.keys():
        path.unlink()
    for path, text in files.items():
        write_text(path, text)


def install(files: dict[str, str], tree: AiterTree) -> list[Path]:
    """What each file held before we first wrote it is noted first, so that an undo is always possible."""
    configs, ledger = tree.path(CONFIGS), _read_ledger(tree)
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
    """A file that something else has replaced since, such as an upgrade of aiter, is left alone."""
    configs, restored = tree.path(CONFIGS), []
    for name, record in _read_ledger(tree).items():
        if _is_ours(path := configs / name, record):
            if record["before"] is None:
                path.unlink()
            else:
                write_text(path, record["before"])
            restored.append(path)
    (configs / _LEDGER).unlink(missing_ok=True)
    return restored


def _is_ours(path: Path, record: Config) -> bool:
    return any(holds(path, text) for text in record["written"])


def _read_ledger(tree: AiterTree) -> dict[str, Config]:
    path = tree.path(CONFIGS) / _LEDGER
    try:
        return dict(json.loads(read_text(path))) if path.exists() else {}
    except json.JSONDecodeError as error:
        raise InputError(f"{path}: damaged ({error})") from None
