"""The rows that SGLang adds to aiter's tables as it starts. It adds none to a table whose variable is set."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tuner.core.candidate import parse_value
from tuner.core.table import Row, Table, TableFormat, parse_table
from tuner.support.csv_files import Cells, read_csv

SWITCH = "SGLANG_AITER_INTREE_GEMM_TUNE"
_FOR_ANY_MODEL = "sglang/srt/utils/aiter_tuned_configs/{op}/*.csv"
_FOR_ONE_MODEL = {"KimiK31ForConditionalGeneration": "sglang/srt/models/kimi_k3_amd/*{stem}.csv"}
_BASE = "base_"


def patterns(fmt: TableFormat, architecture: str = "") -> list[str]:
    """Returns the patterns of its files for a table, in the order that it applies them. An unknown model may be any."""
    found = [pattern for name, pattern in _FOR_ONE_MODEL.items() if architecture in (name, "")]
    if os.environ.get(SWITCH, "1").lower() not in ("0", "false", "no", "n"):
        found.append(_FOR_ANY_MODEL)
    return [pattern.format(op=fmt.op, stem=fmt.stem) for pattern in found]


def with_its_rows(table: Table, root: Path, architecture: str, rocm: str, has_flydsl: bool) -> Table:
    """Returns aiter's table as SGLang leaves it.

    A row with `base_*` cells takes the place of aiter's while that is still the kernel which they name. Any other row
    is added only under a key that is free.
    """
    fmt, rows, known = table.format, dict(table.by_key), {column for row in table.rows for column in row.cells}
    for row in _rows(fmt, root, architecture):
        cells, current = row.cells, rows.get(row.key)
        is_flydsl = cells.get("libtype") == "flydsl" or any(
            cells.get(c, "").startswith("flydsl_") for c in fmt.kernel_columns
        )
        if (is_flydsl and not has_flydsl) or cells.get("rocm", "") not in ("", ".".join(rocm.split(".")[:2])):
            continue
        base = {column.removeprefix(_BASE): cell for column, cell in cells.items() if column.startswith(_BASE)}
        replaces = bool(base) and all(base.values())
        if _is_still(current.cells, base) and replaces if current else not replaces:
            shared = {column: cell for column, cell in cells.items() if column in known or column in fmt.known_columns}
            rows[row.key] = replace(row, cells={**(current.cells if current else {}), **shared})
    added = [row for key, row in rows.items() if key not in table.by_key]
    return Table(fmt, (*(rows[row.key] for row in table.rows), *added))


def _rows(fmt: TableFormat, root: Path, architecture: str) -> Iterator[Row]:
    for pattern in patterns(fmt, architecture):
        for path in sorted(root.glob(pattern)):
            yield from parse_table(read_csv(path, fmt.known_columns), fmt).rows


def _is_still(cells: Cells, base: Cells) -> bool:
    """A column with a blank in it is saved as floats."""
    return all(
        parse_value(cells.get(column, "").removesuffix(".0")) == parse_value(cell.removesuffix(".0"))
        for column, cell in base.items()
    )
