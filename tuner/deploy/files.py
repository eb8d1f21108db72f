"""Writes the files that are made from a directory's tables for the server at hand, and finds outdated ones."""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tuner.aiter import jit
from tuner.aiter.tree import LANDMARK
from tuner.core.merge import shipped_patterns
from tuner.core.table import read_table
from tuner.deploy import engine_folders, guard, hook, sglang, triton_files, vllm
from tuner.deploy.env_script import GUARD, env_script, is_env_script
from tuner.deploy.overlay import NO_AITER, Overlay, make_overlay, require_usable_path
from tuner.deploy.server import DIRECTORY, Server, deployed_name
from tuner.ops.engine_files import engine_family
from tuner.ops.finding import Finding
from tuner.ops.operation import Operation
from tuner.ops.registry import engine_families, op_of, operations
from tuner.support.errors import InputError
from tuner.support.files import read_text, write_text
from tuner.tables import dispatch
from tuner.tables.built_modules import DIRECTORY as MODULES
from tuner.tables.diff import diff_tables
from tuner.tables.directory import Tuned
from tuner.tables.manifest import Status
from tuner.tables.writing import write_table

ENV_FILE = "env.sh"
_GUARD_PACKAGE = f"{DIRECTORY}/tuner"
_GUARD_NEEDS = ("__init__.py", "aiter/__init__.py", "aiter/jit.py", "deploy/__init__.py", "deploy/cache.py")
_REMEDY = "run aiter-tuner deploy"


def needs_aiter(tuned: Tuned, server: Server) -> bool:
    """Tells whether all the rows are for AMD GPUs, with no aiter at hand to merge them with."""
    keys = [*(key for table in tuned.tables.values() for key in table.by_key), *tuned.manifest.entries]
    are_aiters = (key.gfx.startswith("gfx") and not engine_family(op_of(key.shape)) for key in keys)
    return not server.tree and bool(keys) and all(are_aiters)


def write_deployment(directory: Path, tuned: Tuned, server: Server) -> Overlay:
    """Returns the overlay for this shell. It also removes what was made from a table that is gone."""
    require_usable_path(directory)
    overlay = make_overlay(tuned, server)
    for op, table in tuned.tables.items():
        if op.aiter.module_name:
            withheld = (key for key, objection in overlay.left_out.items() if objection.cause != NO_AITER)
            write_text(directory / op.aiter.module_name, op.aiter.render_module(table.updated(drop=withheld)))
    triton_files.write_layer_files(directory, tuned, server, overlay)
    if tuned.tables and not needs_aiter(tuned, server):
        _write_overlay(directory, tuned, server, overlay)
    else:
        if is_env_script(directory / ENV_FILE):
            (directory / ENV_FILE).unlink()
        for name in (GUARD, f"{DIRECTORY}/{guard.RECORD}", *map(deployed_name, tuned.tables)):
            (directory / name).unlink(missing_ok=True)
        for name in (f"{DIRECTORY}/{guard.ALONE}", _GUARD_PACKAGE):
            shutil.rmtree(directory / name, ignore_errors=True)
    for path in orphans(directory, tuned):
        path.unlink()
    return overlay


def _write_overlay(directory: Path, tuned: Tuned, server: Server, overlay: Overlay) -> None:
    """Where the user has tables, env.sh can be sourced with their variables set or unset, so both cases get a file."""
    is_set = any(tables.is_set for tables in server.users.values())
    unset = make_overlay(tuned, server.with_variables_unset()) if is_set else overlay
    alone = make_overlay(tuned, server.with_variables_set()) if server.users else overlay
    tables = {}
    for op, table in ((op, table) for op, table in unset.tables.items() if op.table.is_aiters):
        write_table(directory / deployed_name(op), table)
        yours = server.users[op.table.variable].value if op.table.variable in server.users else ""
        if yours:
            write_table(directory / deployed_name(op, is_alone=True), alone.tables[op])
        else:
            (directory / deployed_name(op, is_alone=True)).unlink(missing_ok=True)
        tables[op.table.variable] = {
            "file": deployed_name(op),
            "yours": yours,
            "digest": jit.digest(guard.named_files(yours)),
        }
    others = {dispatch.VARIABLE: dispatch.FILE_NAME} if tuned.routes else {}
    if overlay.routes != tuned.routes:
        others[dispatch.VARIABLE] = f"{DIRECTORY}/{dispatch.FILE_NAME}"
        write_text(directory / others[dispatch.VARIABLE], dispatch.render_dispatch(overlay.routes))
    else:
        (directory / DIRECTORY / dispatch.FILE_NAME).unlink(missing_ok=True)
    folders = _write_folders(directory, tuned, server, overlay)
    record = {
        "directory": str(directory.resolve()),
        "tables": tables,
        "others": others,
        "folders": folders,
        "site": f"{DIRECTORY}/{hook.SITE}" if folders else None,
        **_installation(server, overlay),
        **_builds(server, overlay),
    }
    write_text(directory / DIRECTORY / guard.RECORD, json.dumps(record, indent=1) + "\n")
    _write_guard(directory)
    names = {variable: about["file"] for variable, about in (tables | folders).items()} | others
    names |= {"PYTHONPATH": f"{record['site']}:..."} if folders else {}
    write_text(directory / ENV_FILE, env_script(directory.resolve(), names))


def _write_folders(directory: Path, tuned: Tuned, server: Server, overlay: Overlay) -> dict[str, dict[str, Any]]:
    """Returns what the guard compares for each. One that is no longer needed stays, since a shell may still name it."""
    ours, home = engine_folders.folders_of(tuned, overlay.left_out), directory / DIRECTORY
    earlier = (family.files for family in engine_families() if (home / family.files.engine).is_dir())
    engine_folders.write_folders(home, dict.fromkeys(earlier, engine_folders.Folder({}, [])) | ours, server)
    folders = {}
    for files in ours:
        name, yours = f"{DIRECTORY}/{files.engine}", server.folders.get(files, "")
        packages = {
            files.engine: _package(files.root(), files.patterns),
            "triton": _package(guard.package_root("triton"), ["triton/__init__.py"]),
        }
        theirs = {"yours": yours, "digest": yours and guard.package_digest(Path(yours), [files.pattern])}
        folders[files.variable] = {"file": name, "pattern": files.pattern, **theirs, "packages": packages}
    return folders


def _installation(server: Server, overlay: Overlay) -> dict[str, Any]:
    """Returns all that is installed and went into the overlay, in the form that the guard compares."""
    formats, tree = [op.table for op in overlay.tables if op.table.is_aiters], server.tree
    stock = ["aiter/_version.py", *(pattern for fmt in formats for pattern in (fmt.loader, *shipped_patterns(fmt)))]
    packages = {"aiter": _package(tree.root if tree else None, stock, Path(LANDMARK).name)}
    switches = {}
    if tree and any(row.key.gfx.startswith("gfx") for table in overlay.tables.values() for row in table.rows):
        rows = [pattern for fmt in formats for pattern in sglang.patterns(fmt)]
        packages["sglang"] = _package(server.engines.get("sglang") or guard.package_root("sglang"), rows)
        if server.engines.get("sglang"):
            packages["torch"] = _package(guard.package_root("torch"), ["torch/version.py"])  # it names the ROCm
            switches[sglang.SWITCH] = os.environ.get(sglang.SWITCH)
        if "vllm" not in server.engines and {fmt.op for fmt in formats} & {switch.op for switch in vllm.SWITCHES}:
            packages["vllm"] = _package(guard.package_root("vllm"), [])
    return {"packages": packages, "switches": switches}


def _builds(server: Server, overlay: Overlay) -> dict[str, Any]:
    """Returns the compiled modules that the rows rest on, and the builds that those and the rows were made for."""
    builds, tree = overlay.builds, server.tree
    installed = {path for module in builds.installed if tree for path in module.files(tree)}
    ours = [
        [*target, f"{MODULES}/{module.folder.name}/{module.path.name}"]
        for target, module in sorted(builds.ours.items())
    ]
    return {
        "installed": {path.name: path.stat().st_size for path in sorted(installed)},
        "modules": [*ours, *([*target, None] for target in sorted(builds.at_start))],
        "aiter_build": server.aiter_build if ours else None,
        "rocm_build": server.rocm if ours or overlay.is_tied_to_rocm else None,
    }


def _write_guard(directory: Path) -> None:
    """Copies the guard, and beside it the files of ours that it imports, so that it needs nothing installed."""
    write_text(directory / GUARD, read_text(Path(guard.__file__)))
    for name in _GUARD_NEEDS:
        write_text(directory / _GUARD_PACKAGE / name, read_text(Path(guard.__file__).parents[1] / name))


def _package(root: Path | None, patterns: list[str], landmark: str = "__init__.py") -> dict[str, Any]:
    digest = guard.package_digest(root, patterns) if root else None
    return {"root": root and str(root), "landmark": landmark, "patterns": patterns, "digest": digest}


def orphans(directory: Path, tuned: Tuned) -> list[Path]:
    """Returns the files that we made from tables which are gone."""
    tuned_ops, paths = {op_of(key.shape) for key in tuned.manifest.entries}, []
    for op in operations():
        merged = directory / deployed_name(op)
        if op not in tuned.tables and (merged.exists() or op in tuned_ops):
            paths += [directory / op.aiter.module_name] if op.aiter.module_name else []
            paths += [merged, directory / deployed_name(op, is_alone=True)]
    return [path for path in paths if path.is_file()]


def left_out_findings(tuned: Tuned, overlay: Overlay) -> Iterator[Finding]:
    """Yields a finding for each row of the tables that does not reach this server.

    It is an error unless that is as it should be.
    """
    for key, (cause, status) in overlay.left_out.items():
        if cause != NO_AITER and (row := tuned.table(op_of(key.shape)).by_key.get(key)):
            is_error = status is Status.UNPROVEN and cause != engine_folders.NO_ENGINE
            remedy = "run tune again" if is_error else "the server keeps what it had"
            yield Finding(row.origin, f"the row is left out of deploy/: {cause}", remedy, is_error)


def deployment_findings(directory: Path, tuned: Tuned, server: Server) -> Iterator[Finding]:
    """Yields none for a directory that was never deployed, such as a fresh checkout."""
    if not ((directory / DIRECTORY).is_dir() and (directory / ENV_FILE).exists()):
        return
    for path in orphans(directory, tuned):
        yield Finding(f"{path}:1", "the table that it was made from is gone", _REMEDY)
    overlay = make_overlay(tuned, server.with_variables_unset())
    for op in (op for op in tuned.tables if op.table.is_aiters):
        path = directory / deployed_name(op)
        try:
            yield from (
                Finding(f"{path}:1", cause, _REMEDY) for cause in _differences(path, tuned, op, overlay, server)
            )
        except InputError as error:
            yield Finding.of_error(path, error, _REMEDY)


def _differences(path: Path, tuned: Tuned, op: Operation, overlay: Overlay, server: Server) -> Iterator[str]:
    changes = diff_tables(read_table(path, op.table), overlay.tables[op])
    changes = [change for change in changes if server.tree or not change.key.gfx.startswith("gfx")]
    ours = tuned.table(op).by_key.keys()
    if edited := [change for change in changes if change.key in ours]:
        yield f"{len(edited)} rows differ from what {op.table.file_name} calls for, such as {edited[0].key}"
    if server.tree and (stock := [change for change in changes if change.key not in ours]):
        hidden, foreign = sum(bool(change.after) for change in stock), sum(not change.after for change in stock)
        yield (
            f"it was made for another aiter or an older table: it hides {hidden} of the server's own rows, "
            f"and has {foreign} that neither holds"
        )
