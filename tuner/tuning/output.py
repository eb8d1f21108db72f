"""Where a run's results go."""

import logging
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from tuner.core.shape import Shape
from tuner.core.table import Key, Row, Table, Trial
from tuner.deploy.files import needs_aiter, write_deployment
from tuner.deploy.overlay import Overlay, require_usable_path
from tuner.deploy.own_files import own_file, refuse_overwriting
from tuner.deploy.server import Server
from tuner.ops.identity import open_table, require_fit_to_hold
from tuner.ops.operation import Operation
from tuner.ops.registry import OPERATIONS, op_of, operations
from tuner.support.csv_files import number
from tuner.support.errors import InputError
from tuner.support.files import DRAFTS, has_content, write_text
from tuner.tables import dispatch, trials
from tuner.tables.built_modules import remove_modules
from tuner.tables.directory import Tuned, as_new_row, directory_of, note_half_written
from tuner.tables.manifest import Status
from tuner.tables.trials import read_trials_in, render_trials
from tuner.tables.writing import update_table, write_table, write_tuned
from tuner.tuning.job import Job

Value = TypeVar("Value")

log = logging.getLogger(__name__)


@contextmanager
def held(directory: Path) -> Iterator[None]:
    """Locks the directory. The system releases the lock when the process ends, however it ends."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory}: a file, where a directory or a table ending in .csv is needed")
    require_usable_path(directory)
    is_new = not directory.exists()
    (directory / "state").mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / "state" / "lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"{directory}: another run is using this directory; wait for it, or name another") from None
    try:
        yield
    except InputError:
        if is_new and {path.name for path in directory.rglob("*")} == {"state", "lock"}:
            shutil.rmtree(directory)  # a run that was refused leaves nothing behind
        raise
    finally:
        lock.release()


def require_harmless_outputs(job: Job) -> None:
    """Raises InputError if the job would write over one of its inputs, or over a run's own file."""
    directory, tables = directory_of(job.out), [op.table.file_name for op in operations()]
    inputs = [*map(Path, job.sources), *job.spaces, *filter(None, [job.replay])]
    # A table may be the source of its own shapes, since it is updated and not replaced.
    for path in inputs:
        own = own_file(directory, path)
        if own and own.parent == directory and (path == job.replay or own.name not in (*tables, dispatch.FILE_NAME)):
            raise InputError(f"{path}: this run would write over it; copy it elsewhere, or name another --out")
    if job.out != directory:
        refuse_overwriting(job.out, filter(None, [job.replay]), may_be=tables)
    if job.profile_file:
        refuse_overwriting(job.profile_file, [job.out, directory, *inputs, *job.warm_starts], runs=[directory])
        if job.profile_file.is_dir():
            raise InputError(f"{job.profile_file}: a directory, where a file is needed")


class Output:
    """This is a directory; or, as aiter's tuner has it, one table, with everything else in a directory beside it."""

    directory_of = staticmethod(directory_of)

    def __init__(self, out: Path, named: Operation | None = None) -> None:
        self.directory, self._named = directory_of(out), named
        self.table_file = None if out == self.directory else out
        self.tuned = Tuned.read(self.directory)
        self._spared: set[Key] = set()
        if self.table_file and has_content(self.table_file):
            table = open_table(self.table_file, named)
            self.tuned = replace(self.tuned, tables={OPERATIONS[table.format.op]: table})
        elif self.table_file:
            self.tuned = replace(self.tuned, tables={})
        for table in self.tuned.tables.values():
            _refuse_rival_rows(table)

    @cached_property
    def trials(self) -> list[Trial]:
        return read_trials_in(self.directory)

    def is_settled(self, key: Key) -> bool:
        """Tells whether a table that is updated in place has this row, from a run that finished."""
        entry = self.tuned.manifest.entries.get(key)
        row = self.tuned.table(op_of(key.shape)).by_key.get(key)
        is_done = entry is None or entry.status in (Status.DONE, Status.WITHDRAWN)
        return bool(self.table_file and row and is_done and not self.tuned.is_half_written(row))

    def accept(self, mode: str, shapes: Collection[Shape]) -> None:
        """Raises InputError if these results would not belong here."""
        if (run := self.tuned.manifest.run) and run.mode != mode:
            raise InputError(f"{self.directory}: it holds {run.mode} results, which {mode} ones must not mix with")
        if not self.table_file:
            return
        ops = {*self.tuned.tables, *map(op_of, shapes)}
        if len(ops) > 1:
            names = " and ".join(sorted(op.name for op in ops))
            raise InputError(f"{self.table_file}: one table cannot hold rows of {names}; name a directory")
        for op in ops:
            require_fit_to_hold(self.table_file, op, is_named=op is self._named)

    def write_trials(self, new_trials: Sequence[Trial]) -> None:
        keys = {trial.key for trial in new_trials}
        kept = [trial for trial in self.trials if trial.key not in keys]
        self.trials = sorted([*kept, *new_trials], key=lambda trial: trial.key.order())
        if self.trials:
            write_text(self.directory / trials.FILE_NAME, render_trials(self.trials))

    def write_tables(self, tuned: Tuned) -> Tuned:
        """Writes the files that are fit to commit, and returns them with whatever others have changed meanwhile.

        The files cannot all change in one step, so the new rows are noted first, for a run that is cut off.
        """
        if tuned.manifest.run and tuned.manifest.run.mode == "replayed":
            tuned = self._sparing_live_rows(tuned)
        wanted, before = tuned, self.tuned
        new_rows = {
            as_new_row(row)
            for op, table in tuned.tables.items()
            for row in table.rows
            if not (old := before.table(op).by_key.get(row.key))
            or (old is not row and as_new_row(old) != as_new_row(row))
        }
        note_half_written(self.directory, before.half_written | new_rows)
        if self.table_file:
            tables = {op: update_table(self.table_file, table, before.table(op)) for op, table in tuned.tables.items()}
            for op, table in tables.items():  # a copy, from which the other files are made
                write_table(self.directory / op.table.file_name, table)
            wanted, before = replace(tuned, tables=tables), replace(before, tables=tables)
        written = write_tuned(self.directory, wanted, before)
        note_half_written(self.directory, tuned.half_written)
        self.tuned = tuned
        return written

    def write_overlay(self, written: Tuned, server: Server) -> Overlay | None:
        """Deploys the tables, and returns the overlay unless there is no aiter to make it with."""
        asked = {name: root for name, root in server.engines.items() if root}
        found = Server.found(self.directory, server.tree, written.manifest.run, asked=asked)
        server = replace(found, rocm_build=server.rocm_build)
        overlay = write_deployment(self.directory, written, server)
        self._remove_superseded_modules(overlay)
        for draft in (*self.directory.glob(DRAFTS), *self.directory.glob(f"deploy/{DRAFTS}")):  # of a killed run
            draft.unlink()
        return overlay if written.tables and not needs_aiter(written, server) else None

    def _remove_superseded_modules(self, overlay: Overlay) -> None:
        """One for another aiter, ROCm or GPU stays, since another server may use it."""
        used = overlay.builds.ours.values()
        remove_modules([m for m in self.tuned.modules if m not in used and any(m.about.is_like(u.about) for u in used)])

    def _sparing_live_rows(self, replayed: Tuned) -> Tuned:
        """Returns a replay's results, but for the keys of rows that no replay wrote.

        It cannot time those, nor beat them.
        """
        before = self.tuned
        live = {
            key: row
            for table in before.tables.values()
            for key, row in table.by_key.items()
            if replayed.manifest.entries.get(key) != before.manifest.entries.get(key)
            and not (before.is_half_written(row) or _is_replayed(row, before))
        }
        for key in sorted(live.keys() - self._spared, key=Key.order):
            log.warning("%s: the row of %s does not come from a replay, so it stays", live[key].origin, key.shape)
        self._spared |= live.keys()
        entries = _reverted(replayed.manifest.entries, before.manifest.entries, live)
        return Tuned(
            {op: t.updated(r for r in live.values() if op_of(r.key.shape) is op) for op, t in replayed.tables.items()},
            _reverted(replayed.routes, before.routes, live),
            replace(replayed.manifest, entries=entries),
            replayed.half_written,
            replayed.modules,
        )


def _is_replayed(row: Row, tuned: Tuned) -> bool:
    """Tells whether the row still holds the time that an earlier replay gave it."""
    if not row.origin:
        return True
    try:
        return row.key in tuned.manifest.entries and number(row.cells, "us") == float(tuned.routes[row.key].table_us)
    except (KeyError, ValueError):
        return False


def _reverted(new: dict[Key, Value], old: dict[Key, Value], keys: Collection[Key]) -> dict[Key, Value]:
    return {key: new[key] for key in new if key not in keys} | {key: old[key] for key in keys if key in old}


def _refuse_rival_rows(table: Table) -> None:
    """Raises InputError for two different rows under one key, of which we cannot tell the one that is meant."""
    for row in table.rows:
        if (first := table.by_key[row.key]).cells != row.cells:
            raise InputError(
                f"{row.origin}: {row.key} has another row at {first.origin}; delete one, or run check --fix"
            )
