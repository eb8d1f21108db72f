"""Keeps output flags off the inputs, and off the files that a run keeps for itself."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from tuner.deploy import server, triton_files
from tuner.deploy.files import ENV_FILE
from tuner.ops.registry import operations
from tuner.support import run_log
from tuner.support.errors import InputError
from tuner.tables import built_modules, comparison, manifest, trials
from tuner.tables.directory import GUESS_FILE, TUNING_SUFFIX, WORKLOAD_FILE, portable_files

_DIRECTORIES = ("state", server.DIRECTORY, triton_files.DIRECTORY, built_modules.DIRECTORY)
_OF_THE_SERVICE = ("status.json", "releases", "work")


def refuse_overwriting(
    out: Path, inputs: Iterable[Path], *, runs: Iterable[Path] = (), may_be: Collection[str] = ()
) -> None:
    """Raises InputError if `out` is an input or a run's own file, under any name.

    `runs` are directories that a run is about to fill. `may_be` names own files that the command makes itself.
    """
    inputs = list(inputs)
    if any(_is_same(out, path) for path in inputs):
        raise InputError(f"{out}: this is one of the inputs; name another file")
    around = dict.fromkeys([*inputs, *out.absolute().parents, *_real(out).parents])
    for directory in (*runs, *filter(_is_run, around)):
        if (own := own_file(directory, out)) and own.name not in may_be:
            raise InputError(f"{out}: the run in {directory} keeps its {own.name} there; name another file")


def own_file(directory: Path, path: Path) -> Path | None:
    """Returns the file or the subdirectory of a run's that `path` is, or lies in."""
    names = [
        *portable_files(),
        *(WORKLOAD_FILE, GUESS_FILE, comparison.FILE_NAME, comparison.BENCHMARK_FILE),
        trials.FILE_NAME,
        ENV_FILE,
        run_log.FILE_NAME,
        *_DIRECTORIES,
    ]
    names += [op.aiter.module_name for op in operations() if op.aiter.module_name]
    if (directory / _OF_THE_SERVICE[0]).exists():
        names += _OF_THE_SERVICE
    own = [directory / name for name in names]
    if directory.suffix == TUNING_SUFFIX and directory.is_dir():
        own.append(directory.with_suffix(".csv"))
    return next((each for each in own if _is_same(path, each) or _real(each) in _real(path).parents), None)


def _is_run(directory: Path) -> bool:
    """Other programs have a manifest.json too, so it takes one of our own files beside it."""
    has_results = any(os.path.exists(directory / name) for name in portable_files() if name != manifest.FILE_NAME)
    has_state = any(os.path.exists(directory / "state" / name) for name in ("journal.log", "lock"))
    is_served = all(os.path.exists(directory / name) for name in _OF_THE_SERVICE[:2])
    is_deployed = all(os.path.exists(directory / name) for name in (ENV_FILE, server.DIRECTORY))
    return has_state or is_served or (has_results and (is_deployed or os.path.exists(directory / manifest.FILE_NAME)))


def _is_same(a: Path, b: Path) -> bool:
    return _real(a) == _real(b) or (os.path.exists(a) and os.path.exists(b) and a.samefile(b))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a loop of links
