"""Prints the commands with which env.sh exports a directory's tables, or says why they no longer fit this shell.

The tables in deploy/ are merged with those that the server had when they were made. If the server has others now, they
would be hidden. This file is copied into deploy/ and runs in the server's Python, so it needs only the standard
library, aiter/jit.py and deploy/cache.py.
"""

from __future__ import annotations

import importlib.util
import json
import os
import shlex
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from tuner.aiter.jit import (
    VARIABLE,
    aiter_build,
    cache_directory,
    digest,
    gpu,
    installed_directory,
    leave_to_build,
    link_modules,
    modules_in,
    rocm_build,
    short_digest,
    without_ours,
)
from tuner.deploy import cache

RECORD = "made_for.json"
ALONE = "yours"  # the folder of the tables for a shell whose own variable already hides aiter's rows


def package_digest(root: Path, patterns: Iterable[str]) -> str:
    return digest(path for pattern in patterns for path in sorted(root.glob(pattern)))


def package_root(name: str, landmark: str = "__init__.py") -> Path | None:
    """Returns the directory that holds an installed package, which is not imported."""
    spec = importlib.util.find_spec(name)
    folders = map(Path, (spec and spec.submodule_search_locations) or ())
    return next((folder.parent for folder in folders if (folder / landmark).is_file()), None)


def named_files(value: str) -> list[Path]:
    return [Path(name) for name in value.split(":") if name]


def is_deployed_from(value: str, directory: Path) -> bool:
    """Tells whether a variable names a table that was deployed from these results, or from the same service's."""
    directory = directory.resolve()
    if directory.parent.name == "releases":
        directory = directory.parents[1]
    elif directory.name == "work" and (directory.parent / "status.json").is_file():
        directory = directory.parent
    path = Path(value).resolve()
    home = path.parents[1] if path.parent.name == ALONE else path.parent
    if not value or ":" in value or home.name != "deploy":
        return False
    return home.parent == directory or home.parent.parent == directory / "releases"


def _root(name: str, record: dict[str, Any]) -> Path | None:
    package = record["packages"][name]
    known = Path(package["root"]) if package["root"] and Path(package["root"], name).is_dir() else None
    return package_root(name, package["landmark"]) or known


def _changed_packages(record: dict[str, Any]) -> Iterable[str]:
    for name, package in record["packages"].items():
        root = _root(name, record)
        if (package_digest(root, package["patterns"]) if root else None) != package["digest"]:
            yield f"{name} is not the one that the tables were merged with" if root else f"{name} is not installed"


def _changes(record: dict[str, Any]) -> Iterable[str]:
    yield from _changed_packages(record)
    for folder in record["folders"].values():
        yield from _changed_packages(folder)
    if root := _root("aiter", record):
        for module, size in record["installed"].items():
            if (path := installed_directory(root) / module).is_file() and path.stat().st_size != size:
                yield f"aiter's {module} is another build"
        if record["aiter_build"] and record["aiter_build"] != aiter_build(root):
            yield "modules/ was built for another aiter"
    if record["rocm_build"] and record["rocm_build"] != rocm_build():
        yield "ROCm, torch or Python is not the one that some rows were tuned with"
    for name, value in record["switches"].items():
        if os.environ.get(name) != value:
            yield f"{name} has changed"


def _modules(record: dict[str, Any], root: Path, directory: Path, tables: Iterable[Path]) -> Path | None:
    """Returns a directory in the cache that holds our modules for this GPU, over the installed ones."""
    device = gpu() if record["modules"] else None
    if not device and any(file for *_, file in record["modules"]):
        raise ValueError("rocminfo does not say which GPU this is, and modules/ is for one kind")
    wanted = {name: file for gfx, cu_num, name, file in record["modules"] if device in (None, (gfx, cu_num))}
    if not wanted:
        return None
    ours = {name: directory / file for name, file in wanted.items() if file}
    if missing := [path for path in ours.values() if not path.is_file()]:
        raise ValueError(f"there is no {missing[0]}")
    with cache.locked(cache_directory()):
        served = served_modules(cache_directory(), root, device, ours, wanted.keys() - ours.keys(), tables)
        cache.take_up(served).close()
    return served


def served_modules(
    home: Path,
    root: Path,
    device: tuple[str, int] | None,
    ours: Mapping[str, Path],
    unbuilt: Collection[str],
    tables: Iterable[Path],
) -> Path:
    """Returns a folder in the cache `home` with our modules over the installed ones, and without the `unbuilt`."""
    installed = installed_directory(root)
    made_for = (device, aiter_build(root), rocm_build(), digest(tables) if unbuilt else "")
    served = home / cache.MODULES / short_digest(str(installed), *map(str, ours.values()), *made_for)
    others = {name: path for name, path in modules_in(installed).items() if name not in unbuilt}
    link_modules(served, {**others, **ours}, installed)
    leave_to_build(served, unbuilt)
    return served


def _file(variable: str, table: dict[str, Any], directory: Path, made_in: Path) -> Path:
    """Returns the file that the variable is to name. Raises ValueError."""
    value, path = os.environ.get(variable, ""), directory / str(table["file"])
    if is_deployed_from(value, directory) or is_deployed_from(value, made_in):  # env.sh has been sourced before
        value = table["yours"] if Path(value).parent.name == ALONE else ""
    if value and not table["yours"]:
        raise ValueError(f"{variable} names tables whose rows deploy/ lacks")
    if table["yours"] and digest(named_files(value or table["yours"])) != table["digest"]:
        raise ValueError(f"the tables of {variable} have changed since they were merged")
    return path.parent / ALONE / path.name if value else path


def _folder(variable: str, folder: dict[str, Any], directory: Path, made_in: Path) -> Path:
    """Returns the folder that an engine's variable is to name. Raises ValueError."""
    value = os.environ.get(variable, "")
    if is_deployed_from(value, directory) or is_deployed_from(value, made_in):
        value = folder["yours"]
    if (value and package_digest(Path(value), [folder["pattern"]])) != folder["digest"]:
        raise ValueError(f"{variable} names other files than ours were merged with")
    return directory / str(folder["file"])


def main() -> None:
    directory = Path(__file__).resolve().parents[1]
    try:
        record = json.loads(Path(__file__).with_name(RECORD).read_text(encoding="utf-8"))
        if change := next(iter(_changes(record)), None):
            raise ValueError(change)
        places = directory, Path(record["directory"])
        files = {name: _file(name, table, *places) for name, table in record["tables"].items()}
        files.update({name: directory / file for name, file in record["others"].items()})
        files.update({name: _folder(name, folder, *places) for name, folder in record["folders"].items()})
        if missing := [path for path in files.values() if not path.exists()]:
            raise ValueError(f"there is no {missing[0]}")
        root, commands = _root("aiter", record), ""
        if root and (modules := _modules(record, root, directory, files.values())):
            files[VARIABLE] = modules
        elif (before := without_ours(os.environ).get(VARIABLE)) != os.environ.get(VARIABLE):  # an earlier env.sh's
            commands = _export(VARIABLE, Path(before)) if before else f"unset {VARIABLE};"
        if record["site"]:
            commands += _leading_the_path(directory / record["site"])
    except (OSError, ValueError) as error:
        sys.exit(
            f"env.sh: {error}, so nothing is set. In this shell, run: aiter-tuner deploy {shlex.quote(str(directory))}"
        )
    sys.stdout.buffer.write(os.fsencode(commands + "".join(_export(name, path) for name, path in files.items())))


def _leading_the_path(site: Path) -> str:
    if not (site / "sitecustomize.py").is_file():
        raise ValueError(f"there is no {site}/sitecustomize.py")
    path = os.environ.get("PYTHONPATH", "")
    return _export("PYTHONPATH", ":".join(dict.fromkeys([str(site), *(path.split(":") if path else ())])))


def _export(name: str, path: Path | str) -> str:
    return f"export {name}={shlex.quote(str(path))};"


if __name__ == "__main__":
    main()
