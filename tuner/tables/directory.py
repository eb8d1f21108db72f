"""What a directory of results holds that is fit to commit."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tuner.core.table import Key, Row, Table
from tuner.ops import as_written
from tuner.ops.family import Family, chosen_by
from tuner.ops.identity import open_table
from tuner.ops.operation import Operation
from tuner.ops.registry import op_of, operations, stored_key
from tuner.support.errors import InputError
from tuner.support.files import read_text, write_text
from tuner.tables import dispatch, manifest
from tuner.tables.built_modules import BuiltModule, ModulesIn
from tuner.tables.dispatch import Route, read_dispatch
from tuner.tables.manifest import Manifest, read_manifest

TUNING_SUFFIX = ".tuning"
WORKLOAD_FILE, GUESS_FILE = "workload.json", "guessed_workload.json"
HALF_WRITTEN = "state/half-written.json"

NewRow = tuple[Key, str]  # and the kernels that it names


def directory_of(out: Path) -> Path:
    """Says where a run keeps its files: `out` itself, or beside a table that is updated in place."""
    return out.with_suffix(TUNING_SUFFIX) if out.suffix.lower() == ".csv" else out


def portable_files() -> list[str]:
    return [*(op.table.file_name for op in operations()), dispatch.FILE_NAME, manifest.FILE_NAME]


@dataclass(frozen=True)
class Tuned:
    tables: dict[Operation, Table]  # those that exist
    routes: dict[Key, Route]
    manifest: Manifest
    half_written: frozenset[NewRow] = frozenset()  # by a run that was cut off before its manifest
    modules: Iterable[BuiltModule] = field(default=(), compare=False)  # too large to commit

    @classmethod
    def read(cls, directory: Path) -> "Tuned":
        routes, record = directory / dispatch.FILE_NAME, directory / manifest.FILE_NAME
        return cls(
            {op: open_table(path, op) for op in operations() if (path := directory / op.table.file_name).exists()},
            read_dispatch(routes) if routes.exists() else {},
            read_manifest(record) if record.exists() else Manifest(),
            _read_half_written(directory / HALF_WRITTEN),
            ModulesIn(directory),
        )

    @classmethod
    def require(cls, directory: Path) -> "Tuned":
        tuned = cls.read(directory)
        if not tuned.tables:
            example = operations()[0].table.file_name
            raise InputError(f"{directory}: no tuned table here, such as {example}; name the --out of a tuning run")
        return tuned

    def table(self, op: Operation) -> Table:
        return self.tables.get(op, Table(op.table))

    def is_ours(self, row: Row, families: Iterable[Family]) -> bool:
        """Tells whether a run wrote the row. Any other was written or edited by the user."""
        route = self.routes.get(row.key)
        if not (route and row.key in self.manifest.entries):
            return False
        return str(chosen_by(families, row)) == route.table_kernel or as_written.is_row(route.table_kernel, row)

    def is_half_written(self, row: Row) -> bool:
        return bool(self.half_written) and as_new_row(row) in self.half_written


def as_new_row(row: Row) -> NewRow:
    return row.key, op_of(row.key.shape).table.choice(row.cells)


def note_half_written(directory: Path, rows: Collection[NewRow]) -> None:
    if rows:
        listed = [[key.stored_cells(), choice] for key, choice in rows]
        write_text(directory / HALF_WRITTEN, json.dumps(listed) + "\n")
    else:
        (directory / HALF_WRITTEN).unlink(missing_ok=True)


def _read_half_written(path: Path) -> frozenset[NewRow]:
    try:
        listed = json.loads(read_text(path)) if path.exists() else []
        return frozenset((stored_key(cells), choice) for cells, choice in listed)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path}: damaged; delete it, and tune with --all") from None
