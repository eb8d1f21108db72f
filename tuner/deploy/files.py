"""Writes the files that are made from a directory's tables and the installed aiter."""

from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.deploy import triton_files
from tuner.deploy.contents import deployed_files, deployed_name, require_usable_path
from tuner.deploy.env_script import env_script, is_env_script
from tuner.files import write_text
from tuner.ops.registry import op_of, operations
from tuner.store.directory import Tuned
from tuner.tables.writing import write_table

ENV_FILE = "env.sh"


def write_deployment(directory: Path, tuned: Tuned, tree: AiterTree | None) -> None:
    """Also removes what was made from a table that is gone."""
    require_usable_path(directory)
    files = deployed_files(tuned, tree) if tuned.tables else {}
    for file in files.values():
        if file.table:
            write_table(directory / file.name, file.table, file.text)
        elif not (directory / file.name).exists():  # one that is there is the user's, and what `tuned` was read from
            write_text(directory / file.name, file.text)
    for op, table in tuned.tables.items():
        if op.module_name:
            write_text(directory / op.module_name, op.render_module(table))
    triton_files.write_layer_files(directory, tuned, tree)
    if files:
        names = {variable: file.name for variable, file in files.items()}
        write_text(directory / ENV_FILE, env_script(directory.resolve(), names))
    elif is_env_script(directory / ENV_FILE):
        (directory / ENV_FILE).unlink()
    for path in orphans(directory, tuned):
        path.unlink()


def orphans(directory: Path, tuned: Tuned) -> list[Path]:
    """The files that we made from tables which are gone."""
    tuned_ops, paths = {op_of(key.shape) for key in tuned.manifest.entries}, []
    for op in operations():
        merged = directory / deployed_name(op)
        if op not in tuned.tables and (merged.exists() or op in tuned_ops):
            paths += [directory / op.module_name, merged] if op.module_name else [merged]
    return [path for path in paths if path.is_file()]
