"""What a directory of results holds that is fit to commit."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from tuner.errors import InputError
from tuner.files import write_text
from tuner.tables import dispatch, manifest
from tuner.tables.dispatch import Route, read_dispatch, render_dispatch
from tuner.tables.formats import FORMATS, Format
from tuner.tables.manifest import Manifest, read_manifest
from tuner.tables.table import Key, Table, read_table

PORTABLE_FILES = (*(fmt.file_name for fmt in FORMATS), dispatch.FILE_NAME, manifest.FILE_NAME)


@dataclass(frozen=True)
class Tuned:
    tables: dict[Format, Table]  # those that exist
    routes: dict[Key, Route]
    manifest: Manifest

    @classmethod
    def read(cls, directory: Path) -> "Tuned":
        routes, record = directory / dispatch.FILE_NAME, directory / manifest.FILE_NAME
        return cls(
            {fmt: read_table(path, fmt) for fmt in FORMATS if (path := directory / fmt.file_name).exists()},
            read_dispatch(routes) if routes.exists() else {},
            read_manifest(record) if record.exists() else Manifest(),
        )

    @classmethod
    def require(cls, directory: Path) -> "Tuned":
        tuned = cls.read(directory)
        if not tuned.tables:
            names = " or ".join(fmt.file_name for fmt in FORMATS)
            raise InputError(f"{directory}: no {names} here; name the --out of a tuning run")
        return tuned

    def table(self, fmt: Format) -> Table:
        return self.tables.get(fmt, Table(fmt))

    def without(self, keys: Collection[Key]) -> "Tuned":
        return Tuned(
            {fmt: table.updated(drop=keys) for fmt, table in self.tables.items()},
            {key: route for key, route in self.routes.items() if key not in keys},
            replace(self.manifest, entries={key: e for key, e in self.manifest.entries.items() if key not in keys}),
        )

    def write(self, directory: Path) -> None:
        """The manifest comes last, so that it never vouches for a row that is not there."""
        for fmt, table in self.tables.items():
            write_table(directory / fmt.file_name, table)
        if self.routes or (directory / dispatch.FILE_NAME).exists():
            write_text(directory / dispatch.FILE_NAME, render_dispatch(self.routes))
        write_text(directory / manifest.FILE_NAME, self.manifest.render())


def write_table(path: Path, table: Table) -> None:
    """A file that holds these rows already stays as it is, byte for byte."""
    before = read_table(path).by_key if path.exists() and path.stat().st_size else None
    if before is None or {key: row.cells for key, row in before.items()} != {row.key: row.cells for row in table.rows}:
        write_text(path, table.render())
