"""Puts a directory's overlay into the cache, and gives the variables under which a server reads it.

An overlay's folder is named after all that it was made from, so it is made once and never changes under a server.
"""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

from tuner.aiter import jit
from tuner.aiter.imported import module_name
from tuner.aiter.tree import TRITON_CONFIGS, AiterTree
from tuner.core.machine import Device
from tuner.core.table import Table
from tuner.core.versions import installed_versions
from tuner.deploy import cache, engine_folders, guard, hook, sglang
from tuner.deploy.builds import Gpu
from tuner.deploy.fitting import Fit, fit
from tuner.deploy.overlay import is_a_runs, require_usable_path
from tuner.deploy.server import ENGINES, Server
from tuner.ops.operation import Operation
from tuner.ops.registry import aiter_files, aiter_operations, engine_families
from tuner.support.errors import InputError, SetupError
from tuner.support.files import write_text
from tuner.tables import built_modules, dispatch
from tuner.tables.check.scan import collector_paused
from tuner.tables.directory import HALF_WRITTEN, Tuned, portable_files

_RECORD = "overlay.json"  # written last


@dataclass(frozen=True)
class Delivery:
    variables: dict[str, str]
    site: str  # the folder that has to lead PYTHONPATH, if any
    gpu: str  # in words; empty where it is unknown
    rows: int
    triton_files: int
    is_for_amd: bool  # some of what applies
    left_out: dict[str, int]  # by cause

    def over(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Returns a server's variables with the overlay in place."""
        path = os.pathsep.join(filter(None, (self.site, variables.get("PYTHONPATH"))))
        return {**variables, **self.variables, **({"PYTHONPATH": path} if self.site else {})}


@contextmanager
def delivered(
    directory: Path, tree: AiterTree | None, variables: Mapping[str, str], root: Path | None
) -> Iterator[tuple[Delivery, list[IO[bytes]]]]:
    """Gives the overlay for a server with these variables, and the open files that keep it in the cache `root`."""
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory; name the --out of a tuning run")
    require_usable_path(root := (root or jit.cache_directory()).resolve())
    directory = directory.resolve()  # the service may switch its link meanwhile
    gpu = jit.gpu()
    folder = root / cache.OVERLAYS / _name(directory, tree, gpu, variables)
    with ExitStack() as stack:
        try:
            with cache.locked(root), collector_paused():
                delivery = _stored(folder) or _make(folder, directory, tree, gpu, variables)
                used = [folder, *(Path(path) for name, path in delivery.variables.items() if name == jit.VARIABLE)]
                held = [stack.enter_context(cache.take_up(each)) for each in used]
        except OSError as error:
            raise SetupError(f"no overlay can be made in {root} ({error}); name another place with --cache") from None
        yield delivery, held


def _name(directory: Path, tree: AiterTree | None, gpu: Gpu | None, variables: Mapping[str, str]) -> str:
    """Returns a digest of all that an overlay depends on. Large files count by their size and time."""
    engines = {name: root for name in ENGINES if (root := guard.package_root(name))}
    read = [directory / name for name in (*portable_files(), HALF_WRITTEN)]
    seen = [*Path(hook.__file__).parents[1].rglob("*.py"), *directory.glob(f"{built_modules.DIRECTORY}/*/*")]
    seen += (path for name, root in engines.items() for path in root.glob(f"{name}-*.dist-info"))
    own = (family.files for family in engine_families() if (directory / family.table.file_name).exists())
    folders = [(folder := files.own_folder(variables), files.identity(folder)) for files in own]
    for op in aiter_operations():
        read += guard.named_files(variables.get(op.table.variable, ""))
        patterns = sglang.patterns(op.table) if "sglang" in engines else ()
        read += (path for pattern in patterns for path in sorted(engines["sglang"].glob(pattern)))
    aiter = hashlib.sha256()
    if tree:
        seen += [*tree.path(TRITON_CONFIGS).rglob("*"), *jit.installed_directory(tree.root, variables).glob("*.so")]
        for name, content in tree.snapshot(aiter_files()).items():
            aiter.update(name.encode() + content)
    return jit.short_digest(
        (directory, tree, gpu, engines, folders, installed_versions(None), jit.rocm_build(), aiter.hexdigest()),
        sorted(pair for pair in variables.items() if pair[0].startswith(("AITER_", "GPTOSS_"))),
        [(path.absolute(), jit.digest([path])) for path in read],
        [(path, (state := path.stat()).st_size, state.st_mtime_ns) for path in sorted(seen) if path.exists()],
    )


def _stored(folder: Path) -> Delivery | None:
    """Returns the one that an earlier start has made, unless something has cleaned some of its files away."""
    with suppress(OSError, ValueError):
        record = json.loads((folder / _RECORD).read_bytes())
        if _sizes(map(Path, record["sizes"])) == record["sizes"]:
            return Delivery(**record["delivery"])
    return None


def _sizes(paths: Iterable[Path]) -> dict[str, int]:
    return {str(path): path.lstat().st_size for path in paths if path.is_symlink() or not path.is_dir()}


def _make(
    folder: Path, directory: Path, tree: AiterTree | None, gpu: Gpu | None, variables: Mapping[str, str]
) -> Delivery:
    tuned = Tuned.require(directory)
    server = Server.starting(directory, tree, tuned.manifest.run, variables)
    fitted = fit(directory, tuned, server, gpu)
    overlay, folders = fitted.overlay, engine_folders.folders_of(fitted.tuned)
    engine_folders.write_folders(folder, folders, server)
    made = {files.variable: folder / files.engine for files in folders}
    for op in (op for op in fitted.tuned.tables if op.table.is_aiters):
        made[op.table.variable] = folder / op.table.file_name
        write_text(made[op.table.variable], overlay.tables[op].render())
    if overlay.routes:
        made[dispatch.VARIABLE] = folder / dispatch.FILE_NAME
        write_text(made[dispatch.VARIABLE], dispatch.render_dispatch(overlay.routes))
    ours, unbuilt = overlay.builds.paths(gpu), {target.name for target in overlay.builds.at_start}
    if tree and (ours or unbuilt):
        made[jit.VARIABLE] = guard.served_modules(folder.parents[1], tree.root, gpu, ours, unbuilt, made.values())
    if tree:
        _write_for_the_hook(folder, fitted, tree)
    rows = [row for table in fitted.tuned.tables.values() for row in table.rows]
    delivery = Delivery(
        variables={name: str(path) for name, path in made.items()},
        site=str(folder / hook.SITE) if (folder / hook.SITE).is_dir() else "",
        gpu=Device(*gpu).label if gpu else "",
        rows=len(rows),
        triton_files=len(fitted.triton),
        is_for_amd=bool(fitted.triton) or any(row.key.gfx.startswith("gfx") for row in rows),
        left_out=dict(Counter(fitted.left_out.values()).most_common()),
    )
    files = [path for path in folder.rglob("*") if path.name != _RECORD and path.suffix != ".pyc"]
    files += made[jit.VARIABLE].iterdir() if jit.VARIABLE in made else ()
    write_text(folder / _RECORD, json.dumps({"delivery": asdict(delivery), "sizes": _sizes(files)}))
    return delivery


def _write_for_the_hook(folder: Path, fitted: Fit, tree: AiterTree) -> None:
    """Writes what no variable of aiter's can deliver."""
    if fitted.triton:
        texts, endings = dict(fitted.triton), dict[str, list[str]]()
        for name, heads in fitted.heads.items():  # under a name that only the hook asks for
            start, _, sizes = name.removesuffix(".json").rpartition("-N=")
            endings.setdefault(heads.module, []).append(ending := f"B={heads.number}-N={sizes}")
            texts[f"{start}-{ending}.json"] = texts.pop(name)
        _mirror(folder / hook.TRITON, tree.path(TRITON_CONFIGS), texts)
        write_text(folder / hook.BATCHED, json.dumps(endings))
    overrides = {op: table for op, table in fitted.tuned.tables.items() if _needs_overrides(op, table, fitted, tree)}
    for op, table in overrides.items():
        program = folder / hook.OVERRIDES / f"{module_name(op.table.loader)}.py"
        write_text(program, op.aiter.render_module(table))
    if fitted.triton or overrides:
        engine_folders.write_hook(folder)


def _needs_overrides(op: Operation, table: Table, fitted: Fit, tree: AiterTree) -> bool:
    """A run has proven that its rows launch by the table alone. Rows from elsewhere may not."""
    keys = (key for key in table.by_key if key.gfx.startswith("gfx"))
    return bool(op.aiter.module_name) and not all(is_a_runs(fitted.tuned, key, tree) for key in keys)


def _mirror(folder: Path, installed: Path, ours: Mapping[str, str]) -> None:
    """Fills a folder with our files, and with links to all else that the installed one has."""
    for name, text in ours.items():
        write_text(folder / name, text)
    for relative in {parent for name in ours for parent in Path(name).parents}:
        for path in (installed / relative).glob("*"):
            with suppress(FileExistsError):
                (folder / relative / path.name).symlink_to(path)
