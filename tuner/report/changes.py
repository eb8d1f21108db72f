"""A diff of tables, as text, JSON or Markdown."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tuner.core.table import Row
from tuner.ops.registry import op_of
from tuner.tables.diff import Change

_KINDS = {"added": "+", "removed": "-", "changed": "~"}
_MOST_MARKDOWN = 60_000  # characters; GitHub refuses a longer description


def changes_text(changes: Sequence[Change]) -> str:
    return "\n".join([*(f"{_KINDS[c.kind]} {c.key}: {'; '.join(_details(c))}" for c in changes), _counts(changes)])


def changes_json(changes: Sequence[Change]) -> dict[str, Any]:
    def described(change: Change) -> dict[str, Any]:
        rows = {name: dict(row.cells) for name, row in (("before", change.before), ("after", change.after)) if row}
        return {"key": change.key.stored_cells(), **rows, "columns": list(change.cells)}

    return {kind: [described(change) for change in changes if change.kind == kind] for kind in _KINDS}


def changes_markdown(changes: Sequence[Change]) -> str:
    lines = [f"**{_counts(changes)}**"]
    if changes:
        lines += ["", "| Row | Shape | Cells |", "|---|---|---|"]
    size = 0
    for shown, change in enumerate(changes):
        line = f"| {change.kind} | {_code(str(change.key))} | {'<br>'.join(map(_code, _details(change)))} |"
        if (size := size + len(line) + 1) > _MOST_MARKDOWN:
            return "\n".join([*lines, "", f"And {len(changes) - shown:,} more."])
        lines.append(line)
    return "\n".join(lines)


def _counts(changes: Sequence[Change]) -> str:
    counts = Counter(change.kind for change in changes)
    return ", ".join(f"{counts[kind]} {kind}" for kind in _KINDS)


def _details(change: Change) -> list[str]:
    if change.cells:
        return [f"{column}: {old} -> {new}" for column, (old, new) in change.cells.items()]
    row: Row | None = change.before or change.after
    assert row
    fmt = op_of(row.key.shape).table
    shown = dict.fromkeys((*fmt.choice_columns, *fmt.launch_columns, "us"))
    return [f"{column}: {row.cells[column]}" for column in shown if column in row.cells]


def _code(text: str) -> str:
    """In a code span, a cell's text cannot become markup, a link or a mention."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} " + " ".join(text.replace("\\", "\\\\").replace("|", "\\|").split()) + f" {fence}"
