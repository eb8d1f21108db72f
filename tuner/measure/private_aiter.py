"""Gives a worker an aiter that builds, caches and rewrites only in our cache, and leaves the installed one alone."""

import os
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from tuner.aiter import jit
from tuner.aiter.modules import architectures
from tuner.aiter.observing import observe
from tuner.aiter.tree import AiterTree
from tuner.core.machine import Device, Machine
from tuner.core.merge import merge_over_shipped, shipped_paths
from tuner.core.table import Table
from tuner.kernels import device as devices
from tuner.ops.registry import aiter_operations, engine_identities
from tuner.support.errors import InputError
from tuner.support.files import write_text

_FLYDSL_CACHE = "FLYDSL_RUNTIME_CACHE_DIR"
_KEPT_FOR_PROOFS = 4


def open_machine(served: Mapping[str, str] | None = None) -> Machine:
    """Imports aiter where the GPU is AMD's, and asks it what it does."""
    device, tree = devices.detect_device(), AiterTree.installed()
    if tree:
        keep_private(tree, device, served)
    rocm_build = jit.rocm_build() if device.is_amd else ""
    machine = replace(devices.describe_machine(), rocm_build=rocm_build, engines=engine_identities(os.environ))
    if not (tree and device.is_amd) or machine.aiter_fault:
        return machine
    if fault := _mistaken_identity(device):
        return replace(machine, aiter_fault=fault)
    return replace(machine, aiter=replace(tree, observed=observe(device.gfx, device.cu_num)))


def keep_private(tree: AiterTree, device: Device, served: Mapping[str, str] | None = None) -> None:
    """Has to come before aiter is imported.

    Trials may replace any module. A proof has the server's variables, `served`, and so the server's modules.
    """
    sys.dont_write_bytecode = True
    os.environ.pop("AITER_REBUILD", None)
    os.environ.pop("AITER_ONLINE_TUNE", None)  # it appends to the table in force
    installed, home = jit.installed_directory(tree.root), _home_of(tree, device)
    # A tuning module numbers the kernels of the last architecture that it was built for.
    modules = {
        name: path
        for name, path in jit.modules_in(installed).items()
        if not name.endswith("_tune") or architectures(path) <= {device.gfx}
    }
    directory = home / "trials"
    if served is not None:
        shipped = Path(served.get(jit.VARIABLE, os.devnull))
        ours, rebuilt = jit.modules_in(shipped), jit.left_to_build(shipped)
        tables = jit.digest(Path(served[name]) for name in sorted(served)) if rebuilt else ""
        modules = {**jit.modules_in(directory), **modules, **ours}
        modules = {name: path for name, path in modules.items() if name not in rebuilt}
        directory = _proofs_directory(home, [str(path.resolve()) for path in ours.values()], sorted(rebuilt), tables)
    jit.link_modules(directory, modules, installed)
    os.environ[jit.VARIABLE] = str(directory)
    compiled = Path(os.environ.get(_FLYDSL_CACHE) or tree.path("aiter/jit/flydsl_cache"))  # as aiter chooses it
    if compiled.is_dir() and compiled.resolve().is_relative_to(tree.root.resolve()):
        os.environ[_FLYDSL_CACHE] = str(home / "flydsl")
    if device.is_amd:
        _name_copies_of_tables(tree, home)


def kept_file(*about: object) -> Path:
    """Returns a place for something that this worker has found out, which holds for as long as its builds do."""
    return Path(os.environ[jit.VARIABLE]).parent / "kept" / jit.short_digest(*about)


def _home_of(tree: AiterTree, device: Device) -> Path:
    """Returns the directory of all that is built for this aiter, ROCm and GPU."""
    conditions = (tree.version(), jit.aiter_build(tree.root), jit.rocm_build(), os.environ.get("GPU_ARCHS"))
    name = jit.short_digest(str(jit.installed_directory(tree.root)), *conditions)
    return jit.cache_directory() / "builds" / f"{device.gfx}-{device.cu_num}-{name}"


def _proofs_directory(home: Path, *contents: object) -> Path:
    directory = home / "proofs" / jit.short_digest(*contents)
    directory.mkdir(parents=True, exist_ok=True)
    os.utime(directory)
    with suppress(FileNotFoundError):  # another process prunes them too
        for old in sorted(directory.parent.iterdir(), key=os.path.getmtime)[:-_KEPT_FOR_PROOFS]:
            shutil.rmtree(old, ignore_errors=True)
    return directory


def _name_copies_of_tables(tree: AiterTree, home: Path) -> None:
    """aiter rewrites its own files where it finds a key twice as it merges them."""
    for fmt in (op.table for op in aiter_operations() if not os.environ.get(op.table.variable)):
        if len(paths := shipped_paths(fmt, tree)) > 1:
            copy = home / "tables" / jit.digest(paths) / fmt.file_name
            with suppress(InputError):  # the plan reads them too, and names the fault
                if not copy.exists():
                    write_text(copy, merge_over_shipped([Table(fmt)], tree).table.render())
                os.environ[fmt.variable] = str(copy)


def _mistaken_identity(device: Device) -> str:
    """Says which variable makes aiter take the GPU for another, so that it would look up other rows than ours."""
    for variable, ask, true in (("GPU_ARCHS", "get_gfx", device.gfx), ("CU_NUM", "get_cu_num", device.cu_num)):
        if os.environ.get(variable) and (taken := getattr(import_module("aiter.fused_moe"), ask)()) != true:
            setting = f"{variable}={os.environ[variable]}"
            return f"under {setting}, aiter takes {true} for {taken} on {device}; unset it here and for the server"
    return ""
