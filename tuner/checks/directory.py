"""Checks a directory of results."""

from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.checks.tables import check_table
from tuner.ops.finding import Finding
from tuner.ops.registry import operations


def directory_findings(directory: Path, tree: AiterTree | None) -> list[Finding]:
    """The errors and warnings in a directory's tables."""
    paths = {op: path for op in operations() if (path := directory / op.table.file_name).exists()}
    return [finding for op, path in paths.items() for finding in check_table(path, tree, op)[0] if finding.is_judged]
