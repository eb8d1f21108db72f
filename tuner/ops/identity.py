"""Which operation a CSV file belongs to. Several of aiter's tables have the same columns, so these alone do not say."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner.core.table import Table, parse_table
from tuner.ops.kinds import NEWER, STRAY_COLUMNS, TYPE_WORDS, UNHANDLED, TableKind, is_newer_name
from tuner.ops.operation import Operation
from tuner.ops.registry import OPERATIONS, operations
from tuner.support.csv_files import CsvFile, read_csv
from tuner.support.errors import InputError
from tuner.support.files import has_content


@dataclass(frozen=True)
class _Evidence:
    source: str
    kinds: frozenset[str]  # the tables that it leaves possible

    def __str__(self) -> str:
        return f"by {self.source} it is {_listed(self.kinds)}"


def known_columns() -> set[str]:
    """Returns the columns of every table, ours to handle or not."""
    ours = {column for op in operations() for column in op.table.known_columns}
    return ours | {column for kind in UNHANDLED for column in kind.sizes + kind.columns}


def open_table(path: Path, named: Operation | None = None, needed: Operation | None = None) -> Table:
    """Returns a user's table, which has to be of the `needed` operation if one is given."""
    file = read_csv(path, known_columns())
    fmt = require_identity(file, named, needed).table
    return parse_table(file.titled(fmt.known_columns), fmt)


def require_identity(file: CsvFile, named: Operation | None, needed: Operation | None = None) -> Operation:
    """Does as `identify`, and refuses a table of another operation than the one `needed`, or else `named`."""
    op, needed = identify(file, named, [needed] if needed else ()), needed or named
    if needed and op is not needed:
        raise InputError(f"{file.path}: a table of {op.name}, where one of {needed.name} is needed")
    return op


def identify(file: CsvFile, named: Operation | None = None, likely: Collection[Operation] = ()) -> Operation:
    """Returns the operation that the variable, the name, the key columns and the kernel names agree on, or InputError.

    The operation that the user `named` overrules any one of the first three, and some of the kernel names. Where they
    leave several open, weaker signs choose: the file's own, and then that just one of them is `likely`.
    """
    kinds = _kinds()
    fitting = _with_the_sizes(file, kinds)
    labels = [*_by_variable(file.path, kinds), *_by_name(file.path, kinds), _by_columns(file, fitting)]
    kernels = _by_kernel_names(file, [*fitting, NEWER])
    if named and set(named.table.shape_type.SIZES) & set(file.columns):
        objections = [label for label in labels if named.name not in label.kinds]
        if len(objections) <= 1 and (not kernels or any(named.name in kernel.kinds for kernel in kernels)):
            return named
    possible = _agreed(file.path, [*labels, *kernels])
    for signs in (possible, _in_the_path(file.path), _as_we_write(file), likely):
        if len(chosen := [op for op in possible if op in signs]) == 1:
            return chosen[0]
    raise InputError(
        f"{file.path}: cannot tell which table this is: neither its name, its columns nor a kernel says. It may be "
        f"{', '.join(op.name for op in possible)}; give --op with one of these, or put that word in the file's name"
    )


def held_by(path: Path) -> tuple[Operation, ...]:
    """Returns the operation of a table that a run is to update, as far as the file, or else its name, says."""
    if has_content(path):
        return (identify(read_csv(path, known_columns())),)
    return tuple(op for op in operations() if op.table.stem in path.name)


def require_fit_to_hold(path: Path, op: Operation, is_named: bool = False) -> None:
    """Raises InputError if a file that is about to be written goes by the name or the variable of another table."""
    kinds = _kinds()
    for label in (*_by_variable(path, kinds), *_by_name(path, kinds)):
        if op.name not in label.kinds and not is_named:
            raise InputError(f"{path}: {label}, and these rows are {op.name}; name another file, or give --op")


def _agreed(path: Path, evidence: Sequence[_Evidence]) -> list[Operation]:
    """Returns those of ours that all the evidence leaves possible, or InputError."""
    possible = frozenset.intersection(*(piece.kinds for piece in evidence))
    if not possible:
        pairs = ((a, b) for index, b in enumerate(evidence) for a in evidence[:index] if not a.kinds & b.kinds)
        conflict = ", but ".join(map(str, next(pairs, evidence)))
        raise InputError(f"{path}: cannot tell which table this is: {conflict}; mend that, or give --op")
    if not possible & OPERATIONS.keys():
        telling = min(evidence, key=lambda piece: len(piece.kinds))
        raise InputError(f"{path}: not a table that aiter-tuner handles: by {telling.source} it is {_listed(possible)}")
    return [op for op in operations() if op.name in possible]


def _in_the_path(path: Path) -> list[Operation]:
    """Returns the operation whose name is the only word for a type in the file's name, or else is its folder's name."""
    stem = re.sub(r"[^a-z0-9]+", "_", path.name.lower())
    names = "|".join(sorted(OPERATIONS, key=len, reverse=True))
    said = set(re.findall(rf"(?<![a-z0-9])({names}|{TYPE_WORDS})(?![a-z0-9])", stem))
    return [op for op in operations() if {op.name} == (said or {path.absolute().parent.name.lower()})]


def _as_we_write(file: CsvFile) -> list[Operation]:
    """Returns those with just these columns, if every row spells out a candidate, as only our own runs do."""
    alike = (op for op in operations() if op.table.columns == file.columns)
    return [op for op in alike if all("/" in op.table.kernel_name(record.cells) for record in file.records)]


def _kinds() -> list[TableKind]:
    return [*map(_kind_of, operations()), *(kind for kind in UNHANDLED if kind.name not in OPERATIONS)]


def _kind_of(op: Operation) -> TableKind:
    fmt, sizes = op.table, op.table.shape_type.SIZES
    patterns = [fmt.kernel_pattern, *(f"^{re.escape(family.name)}/" for family in op.families)]
    columns = fmt.shape_type.COLUMNS[len(sizes) :] + STRAY_COLUMNS.get(op.name, ())
    return TableKind(
        op.name, fmt.variable, fmt.stem, sizes, columns, "|".join(filter(None, patterns)), fmt.kernel_columns
    )


def _by_variable(path: Path, kinds: Sequence[TableKind]) -> Iterator[_Evidence]:
    for variable, value in os.environ.items():
        if variable.startswith("AITER_CONFIG_") and path.resolve() in (
            Path(name).resolve() for name in value.split(":")
        ):
            kind = next((kind for kind in kinds if kind.variable == variable), NEWER)
            yield _Evidence(variable, frozenset([kind.name]))


def _by_name(path: Path, kinds: Sequence[TableKind]) -> Iterator[_Evidence]:
    name = path.name.lower().replace("untuned", "tuned")
    if named := frozenset(kind.name for kind in kinds if kind.stem in name):
        yield _Evidence("its name", named)
    elif is_newer_name(name):
        yield _Evidence("its name", frozenset([NEWER.name]))


def _with_the_sizes(file: CsvFile, kinds: Sequence[TableKind]) -> list[TableKind]:
    """Returns the tables whose sizes the file has; or else the nearest of ours, so that the missing column
    gets named.
    """
    if whole := [kind for kind in kinds if set(kind.sizes) <= set(file.columns)]:
        return whole
    counts = {kind: len(set(kind.sizes) & set(file.columns)) for kind in kinds if kind.name in OPERATIONS}
    return [kind for kind, count in counts.items() if count == max(counts.values())]


def _by_columns(file: CsvFile, kinds: Sequence[TableKind]) -> _Evidence:
    keys = [column for column in file.columns if any(column in kind.sizes + kind.columns for kind in kinds)]
    possible = [kind.name for kind in kinds if set(keys) <= {*kind.sizes, *kind.columns}]
    return _Evidence(f"the columns {', '.join(keys)}", frozenset([*possible, NEWER.name]))


def _by_kernel_names(file: CsvFile, kinds: Sequence[TableKind]) -> list[_Evidence]:
    """Returns a piece for each sort of name.

    One that no table is known to have, such as a misspelt one, says nothing.
    """
    found: dict[frozenset[str], _Evidence] = {}
    for column in (column for column in file.columns if any(column in kind.kernel_columns for kind in kinds)):
        lines = {record.cells[column]: record.line for record in reversed(file.records)}
        patterns = {kind.name: re.compile(kind.kernel_pattern) for kind in kinds if kind.kernel_pattern}
        for name in sorted(lines, key=lines.__getitem__):
            if owners := frozenset(kind for kind, pattern in patterns.items() if pattern.search(name)):
                found.setdefault(owners, _Evidence(f"the kernel on line {lines[name]}", owners))
    return list(found.values())


def _listed(kinds: frozenset[str]) -> str:
    known = sorted(kinds - {NEWER.name})
    return " or ".join(known) if known else NEWER.name
