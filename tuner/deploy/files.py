"""Writes the files that are made from a directory's tables and the installed aiter."""

import shlex
from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.deploy import triton_files
from tuner.deploy.contents import deployed_files, require_usable_path, switches
from tuner.files import write_text
from tuner.store.directory import Tuned
from tuner.tables.writing import write_table

ENV_FILE = "env.sh"


def write_deployment(directory: Path, tuned: Tuned, tree: AiterTree | None) -> None:
    require_usable_path(directory)
    files = deployed_files(tuned, tree)
    for file in files.values():
        if file.table:
            write_table(directory / file.name, file.table, file.text)
        else:
            write_text(directory / file.name, file.text)
    for op, table in tuned.tables.items():
        if op.module_name:
            write_text(directory / op.module_name, op.render_module(table))
    if tree:
        triton_files.write_layer_files(directory, tuned.manifest, tree)
    names = {variable: file.name for variable, file in files.items()}
    write_text(directory / ENV_FILE, _env_script(directory.resolve(), names, switches(tuned, tree)))


def _env_script(directory: Path, files: dict[str, str], plain: dict[str, str]) -> str:
    values = {variable: str(directory / name) for variable, name in files.items()} | plain
    moved = " ".join(f'{variable}="$_aiter_tuner/{name}";' for variable, name in files.items())
    here = '_aiter_tuner=$(CDPATH= cd -- "$(dirname -- "$BASH_SOURCE")" && pwd -P)'
    return "\n".join(
        [
            "# Source this file before you start the server.",
            *(f"export {variable}={shlex.quote(value)}" for variable, value in values.items()),
            "# bash knows where this file is, so there the directory can be moved.",
            f'if [ -n "${{BASH_SOURCE:-}}" ]; then {here}; {moved} unset _aiter_tuner; fi\n',
        ]
    )
