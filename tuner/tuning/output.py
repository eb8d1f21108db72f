"""Where a run's results go."""

import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout

from tuner.aiter.tree import AiterTree
from tuner.deploy.contents import require_usable_path
from tuner.deploy.files import write_deployment
from tuner.errors import InputError
from tuner.files import write_text
from tuner.ops.identity import open_table, require_fit_to_hold
from tuner.ops.operation import Operation
from tuner.ops.registry import OPERATIONS, op_of
from tuner.shape import Shape
from tuner.store import trials
from tuner.store.directory import Tuned
from tuner.store.trials import read_trials_in, render_trials
from tuner.store.writing import write_tuned
from tuner.tables.table import Key, Table
from tuner.tables.trial import Trial
from tuner.tables.writing import update_table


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


class Output:
    """A directory; or, as aiter's tuner has it, one table, with everything else in a directory beside it."""

    def __init__(self, out: Path, named: Operation | None = None) -> None:
        self.directory, self._named = self.directory_of(out), named
        self.table_file = None if out == self.directory else out
        self.tuned = Tuned.read(self.directory)
        if self.table_file and self.table_file.exists() and self.table_file.stat().st_size:
            table = open_table(self.table_file, named)
            self.tuned = replace(self.tuned, tables={OPERATIONS[table.format.op]: table})
        elif self.table_file:
            self.tuned = replace(self.tuned, tables={})
        for table in self.tuned.tables.values():
            _refuse_rival_rows(table)

    @staticmethod
    def directory_of(out: Path) -> Path:
        return out.with_suffix(".tuning") if out.suffix.lower() == ".csv" else out

    @cached_property
    def trials(self) -> list[Trial]:
        return read_trials_in(self.directory)

    def is_settled(self, key: Key) -> bool:
        """Whether a table that is updated in place has this row, from a run that finished."""
        entry = self.tuned.manifest.entries.get(key)
        has_row = key in self.tuned.table(op_of(key.shape)).by_key
        return bool(self.table_file) and has_row and (entry is None or entry.complete)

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

    def write(self, tuned: Tuned, new_trials: Sequence[Trial], tree: AiterTree | None) -> None:
        keys = {trial.key for trial in new_trials}
        kept = [trial for trial in self.trials if trial.key not in keys]
        self.trials = sorted([*kept, *new_trials], key=lambda trial: trial.key.order())
        if self.table_file:
            for table in tuned.tables.values():
                update_table(self.table_file, table)
        write_tuned(self.directory, tuned)
        self.tuned = tuned
        if tuned.tables:
            write_deployment(self.directory, tuned, tree)
        if self.trials:
            write_text(self.directory / trials.FILE_NAME, render_trials(self.trials))
        for draft in (*self.directory.glob(".*.tmp"), *self.directory.glob("deploy/.*.tmp")):  # of a killed run
            draft.unlink()


def _refuse_rival_rows(table: Table) -> None:
    """Raises InputError for two different rows under one key, of which a rewrite would have to drop one."""
    for row in table.rows:
        if (first := table.by_key[row.key]).cells != row.cells:
            raise InputError(
                f"{row.origin}: {row.key} has another row at {first.origin}; delete one, or run check --fix"
            )
