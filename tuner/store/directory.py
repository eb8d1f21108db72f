"""What a directory of results holds that is fit to commit."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from tuner.errors import InputError
from tuner.ops.identity import open_table
from tuner.ops.operation import Operation
from tuner.ops.registry import operations
from tuner.store import dispatch, manifest
from tuner.store.dispatch import Route, read_dispatch
from tuner.store.manifest import Manifest, read_manifest
from tuner.tables.table import Key, Table

TUNING_SUFFIX = ".tuning"


def directory_of(out: Path) -> Path:
    """Where a run keeps its files: `out` itself, or beside a table that is updated in place."""
    return out.with_suffix(TUNING_SUFFIX) if out.suffix.lower() == ".csv" else out


def portable_files() -> list[str]:
    return [*(op.table.file_name for op in operations()), dispatch.FILE_NAME, manifest.FILE_NAME]


@dataclass(frozen=True)
class Tuned:
    tables: dict[Operation, Table]  # those that exist
    routes: dict[Key, Route]
    manifest: Manifest

    @classmethod
    def read(cls, directory: Path) -> "Tuned":
        routes, record = directory / dispatch.FILE_NAME, directory / manifest.FILE_NAME
        return cls(
            {op: open_table(path, op) for op in operations() if (path := directory / op.table.file_name).exists()},
            read_dispatch(routes) if routes.exists() else {},
            read_manifest(record) if record.exists() else Manifest(),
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

    def without(self, keys: Collection[Key]) -> "Tuned":
        return Tuned(
            {op: table.updated(drop=keys) for op, table in self.tables.items()},
            {key: route for key, route in self.routes.items() if key not in keys},
            replace(self.manifest, entries={key: e for key, e in self.manifest.entries.items() if key not in keys}),
        )
