"""Where a run's results go."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout

from tuner.aiter.tree import AiterTree
from tuner.deploy.files import require_usable_path, write_deployment
from tuner.errors import InputError
from tuner.files import write_text
from tuner.shapes import Shape
from tuner.tables import trials
from tuner.tables.directory import Tuned, write_table
from tuner.tables.formats import format_for
from tuner.tables.table import Key, Table, read_table
from tuner.tables.trials import Trial, read_trials_in, render_trials


@contextmanager
def held(directory: Path) -> Iterator[None]:
    """The system releases this lock when the process ends, however it ends."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory}: a file, where a directory or a table ending in .csv is needed")
    require_usable_path(directory)
    (directory / "state").mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / "state" / "lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"{directory}: another run is using this directory; wait for it, or name another") from None
    try:
        yield
    finally:
        lock.release()


class Output:
    """A directory; or, as aiter's tuner has it, one table, with everything else in a directory beside it."""

    def __init__(self, out: Path) -> None:
        self.directory = self.directory_of(out)
        self.table_file = None if out == self.directory else out
        self.tuned = Tuned.read(self.directory)
        if self.table_file and self.table_file.exists() and self.table_file.stat().st_size:
            table = read_table(self.table_file)
            self.tuned = replace(self.tuned, tables={table.format: table})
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
        has_row = key in self.tuned.table(format_for(key.shape)).by_key
        return bool(self.table_file) and has_row and (entry is None or entry.complete)

    def accept(self, mode: str, shapes: Collection[Shape]) -> None:
        """Raises InputError if these results would not belong here."""
        if (found := self.tuned.manifest.run.get("mode", mode)) != mode:
            raise InputError(f"{self.directory}: it holds {found} results, which {mode} ones must not mix with")
        if self.table_file and len({*self.tuned.tables, *map(format_for, shapes)}) > 1:
            raise InputError(f"{self.table_file}: one table holds GEMM rows or MoE rows; for both, name a directory")

    def write(self, tuned: Tuned, new_trials: Sequence[Trial], tree: AiterTree | None) -> None:
        keys = {trial.key for trial in new_trials}
        kept = [trial for trial in self.trials if trial.key not in keys]
        self.trials = sorted([*kept, *new_trials], key=lambda trial: trial.key.order())
        if self.table_file:
            for table in tuned.tables.values():
                write_table(self.table_file, table)
        tuned.write(self.directory)
        self.tuned = tuned
        if tuned.tables:
            write_deployment(self.directory, tuned, tree)
        if self.trials:
            write_text(self.directory / trials.FILE_NAME, render_trials(self.trials))
        for draft in (*self.directory.glob(".*.tmp"), *self.directory.glob("deploy/.*.tmp")):  # of a killed run
            draft.unlink()


def _refuse_rival_rows(table: Table) -> None:
    """Rewriting the table would have to drop one of the two."""
    for row in table.rows:
        if (first := table.by_key[row.key]).cells != row.cells:
            raise InputError(
                f"{row.origin}: {row.key} has another row at {first.origin}; delete one, or run check --fix"
            )
