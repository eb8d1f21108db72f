"""Points this process, and those that it starts, at a directory of tuned tables."""

import os
import tempfile
from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.deploy.overlay import make_overlay, require_usable_path
from tuner.deploy.server import Server, deployed_name
from tuner.ops.registry import forget_tables
from tuner.runtime import misses as miss_handling
from tuner.runtime.choices import forget_choices
from tuner.support.files import holds, write_text
from tuner.tables import dispatch
from tuner.tables.directory import Tuned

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
    own = dict(os.environ)  # as it was before the last call
    for variable, (before, ours) in _replaced.items():
        if own.get(variable) == ours:
            del own[variable]
            own.update({} if before is None else {variable: before})
    overlay = make_overlay(tuned, Server.found(directory, AiterTree.installed(), tuned.manifest.run, own))
    made = {op.table.variable: [deployed_name(op), deployed_name(op, is_alone=True)] for op in overlay.tables}
    variables, private = {}, None
    for variable, text in overlay.files().items():
        paths = [directory / name for name in made.get(variable, [dispatch.FILE_NAME])]
        is_whole = variable not in made and overlay.routes == tuned.routes and paths[0].is_file()
        if not (path := next((path for path in paths if is_whole or holds(path, text)), None)):
            # Made for another server, or never made. Many ranks start at once and the directory may be
            # read-only, so each writes its own.
            private = private or Path(tempfile.mkdtemp(prefix="aiter-tuner-"))
            write_text(path := private / paths[0].relative_to(directory), text)
        variables[variable] = str(path)
    for variable in _replaced:
        os.environ.pop(variable, None)
        os.environ.update({variable: own[variable]} if variable in own else {})
    _replaced.clear()
    _replaced.update({variable: (os.environ.get(variable), value) for variable, value in variables.items()})
    os.environ.pop(dispatch.VARIABLE, None)
    os.environ.update(variables)
    forget_tables()
    forget_choices()
