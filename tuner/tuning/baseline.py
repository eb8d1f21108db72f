"""What a server runs today, before it is given our tables."""

import os
from pathlib import Path
from typing import NamedTuple

from tuner.aiter.tree import AiterTree
from tuner.ops.identity import open_table
from tuner.ops.operation import Operation
from tuner.ops.registry import operations
from tuner.tables.merge import merge_tables
from tuner.tables.shipped import merge_over_shipped
from tuner.tables.table import Table

STOCK, DEFAULT = "aiter's own row", "the default"


class Baseline(NamedTuple):
    table: Table
    source: str  # of its rows


def variables_before(directory: Path) -> dict[str, str]:
    """The table variables of this process, except those that only lead back to the results in `directory`."""
    given = {op.table.variable: os.environ.get(op.table.variable) for op in operations()}
    return {
        variable: value
        for variable, value in given.items()
        if value and not Path(value).resolve().is_relative_to(directory.resolve())
    }


def read_baseline(op: Operation, directory: Path, tree: AiterTree | None) -> Baseline:
    """The tables that the operation's variable names, or else aiter's stock and model rows."""
    if value := variables_before(directory).get(op.table.variable):
        tables = [open_table(Path(name), op) for name in value.split(":") if name]
        return Baseline(merge_tables([Table(op.table), *tables]).table, f"a row of {op.table.variable}")
    return Baseline(merge_over_shipped([Table(op.table)], tree).table, STOCK)
