"""Points this process, and those that it starts, at a directory of tuned tables."""

import os
import tempfile
from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.deploy.contents import deployed_files, require_usable_path
from tuner.files import holds, write_text
from tuner.ops.registry import forget_tables
from tuner.runtime import misses as miss_handling
from tuner.runtime.choices import forget_choices
from tuner.store import dispatch
from tuner.store.directory import Tuned

_replaced: dict[str, tuple[str | None, str]] = {}  # what each variable held before we set it, and after


def activate(
    directory: str | os.PathLike[str], *, online: float | None = None, misses: str | os.PathLike[str] | None = None
) -> None:
    """Use the tables in `directory`, in aiter and in `gemm` and `fused_moe`. Each call replaces the last.

    With `online`, the first call on an untuned shape searches for about that many seconds and keeps the
    result in `directory`, which may start empty. With `misses`, untuned shapes are appended to that file.
    """
    if online is not None and not online > 0:
        raise ValueError(f"online is a time limit in seconds, so it cannot be {online}")
    path = Path(directory).resolve()
    point_at(path, Tuned.read(path) if online else Tuned.require(path))
    miss_handling.policy = miss_handling.Policy(
        path, online, Path(misses).resolve() if misses else None, lambda: point_at(path, Tuned.read(path))
    )


def point_at(directory: Path, tuned: Tuned) -> None:
    require_usable_path(directory)
    tree, private = AiterTree.installed(), None
    variables = {}
    for variable, (name, text, table) in deployed_files(tuned, tree).items():
        path = directory / name
        if not (holds(path, text) if table else path.is_file()):
            # Made for another aiter, or never made. Many ranks start at once and the directory may be
            # read-only, so each writes its own.
            private = private or Path(tempfile.mkdtemp(prefix="aiter-tuner-"))
            write_text(path := private / name, text)
        variables[variable] = str(path)

    for variable, (before, ours) in _replaced.items():
        if os.environ.get(variable) == ours:
            os.environ.pop(variable)
            os.environ.update({} if before is None else {variable: before})
    _replaced.clear()
    _replaced.update({variable: (os.environ.get(variable), value) for variable, value in variables.items()})
    os.environ.pop(dispatch.VARIABLE, None)
    os.environ.update(variables)
    forget_tables()
    forget_choices()
