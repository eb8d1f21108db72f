"""Prints the commands with which env.sh exports a directory's tables, or says why they no longer fit this shell.

The tables in deploy/ are merged with those that the server had when they were made. If the server has others now, they
would be hidden. This file is copied into deploy/ and runs in the server's Python, so it needs only the standard
library.
"""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

RECORD = "made_for.json"
ALONE = "yours"  # the folder of the tables for a shell whose own variable already hides aiter's rows


def digest(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.is_file())).hexdigest()[:16]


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


def _changes(record: dict[str, Any]) -> Iterable[str]:
    for name, package in record["packages"].items():
        known = Path(package["root"]) if package["root"] and Path(package["root"], name).is_dir() else None
        root = package_root(name, package["landmark"]) or known
        if (package_digest(root, package["patterns"]) if root else None) != package["digest"]:
            yield f"{name} is not the one that the tables were merged with" if root else f"{name} is not installed"
        elif root and name == "aiter":
            modules = Path(os.environ.get("AITER_JIT_DIR") or root / "aiter/jit")
            for module, size in record["modules"].items():
                if (modules / module).is_file() and (modules / module).stat().st_size != size:
                    yield f"aiter's {module} is another build"
    for name, value in record["switches"].items():
        if os.environ.get(name) != value:
            yield f"{name} has changed"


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


def main() -> None:
    directory = Path(__file__).resolve().parents[1]
    try:
        record = json.loads(Path(__file__).with_name(RECORD).read_text(encoding="utf-8"))
        if change := next(iter(_changes(record)), None):
            raise ValueError(change)
        files = {
            name: _file(name, table, directory, Path(record["directory"])) for name, table in record["tables"].items()
        }
        files.update({name: directory / file for name, file in record["others"].items()})
        if missing := [path for path in files.values() if not path.is_file()]:
            raise ValueError(f"there is no {missing[0]}")
    except (OSError, ValueError) as error:
        sys.exit(
            f"env.sh: {error}, so nothing is set. In this shell, run: aiter-tuner deploy {shlex.quote(str(directory))}"
        )
    sys.stdout.buffer.write(
        os.fsencode("".join(f"export {name}={shlex.quote(str(path))};" for name, path in files.items()))
    )


if __name__ == "__main__":
    main()
