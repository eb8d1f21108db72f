"""Writes MoE rows into a module that needs only aiter."""

from pathlib import Path

from tuner.candidate import parse_value
from tuner.ops.moe.catalogue.kernel import MoeTypes
from tuner.ops.moe.choice import Choice, can_be_pinned
from tuner.ops.moe.shape import MoeShape
from tuner.ops.moe.table import MOE_TABLE
from tuner.tables.table import Row, Table

_TEMPLATE = Path(__file__).with_name("cfg_2stages_template.py")


def render_overrides(table: Table) -> str:
    rows = [row for key, row in reversed(table.by_key.items()) if not key.fallback]
    lines = "".join(f"    {_literal(row)!r},\n" for row in rows)
    return _TEMPLATE.read_text().replace(" = []\n", f" = [\n{lines}]\n", 1)


def _literal(row: Row) -> tuple[object, ...]:
    key, cells = row.key, {"ksplit": "0", "run_1stage": "0", **row.cells}
    index = (key.gfx, key.cu_num, *key.shape.values())
    choice = {column: cells[column] for column in MOE_TABLE.choice_columns}
    integers = {column: parse_value(cells[column]) for column in MOE_TABLE.integer_columns if column in cells}
    assert isinstance(key.shape, MoeShape)
    types = MoeTypes.of(key.gfx, key.shape)
    return index, {**choice, **integers}, types is not None and can_be_pinned(Choice.of(cells), types)
