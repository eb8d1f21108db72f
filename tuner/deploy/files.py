"""The files that are made from a directory's tables and the installed aiter."""

import shlex
from pathlib import Path

from tuner.aiter.moe_catalogue import FLYDSL_OFF, needs_flydsl_off
from tuner.aiter.tree import AiterTree, merge_over_shipped
from tuner.deploy import overrides, triton_files
from tuner.errors import InputError
from tuner.files import write_text
from tuner.tables import dispatch
from tuner.tables.directory import Tuned
from tuner.tables.formats import MOE

ENV_FILE = "env.sh"


def deployed_files(tuned: Tuned, tree: AiterTree | None) -> dict[str, tuple[str, str]]:
    """For each variable, the name and the text of the file that it should point to."""
    files = {
        fmt.variable: (f"deploy/{fmt.file_name}", merge_over_shipped([table], tree).table.render())
        for fmt, table in tuned.tables.items()
    }
    if tuned.routes:
        files[dispatch.VARIABLE] = (dispatch.FILE_NAME, dispatch.render_dispatch(tuned.routes))
    return files


def switches(tuned: Tuned, tree: AiterTree | None) -> dict[str, str]:
    is_needed = any(map(needs_flydsl_off, tuned.table(MOE).rows)) and (tree is None or tree.forces_flydsl)
    return FLYDSL_OFF if is_needed else {}


def require_usable_path(directory: Path) -> None:
    if ":" in str(directory.resolve()):
        raise InputError(f"{directory.resolve()}: aiter takes a colon for the end of a path; choose another directory")


def write_deployment(directory: Path, tuned: Tuned, tree: AiterTree | None) -> None:
    require_usable_path(directory)
    files = deployed_files(tuned, tree)
    for name, text in files.values():
        write_text(directory / name, text)
    if MOE in tuned.tables:
        write_text(directory / overrides.FILE_NAME, overrides.render_overrides(tuned.tables[MOE]))
    if tree:
        triton_files.write_layer_files(directory, tuned.manifest, tree)
    names = {variable: name for variable, (name, _) in files.items()}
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
