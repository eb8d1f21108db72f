"""Runs one of aiter's source files whole, for the catalogues that loops and conditions build."""

import ast
import sys
from pathlib import Path
from typing import Any


def run_file(path: Path, given: dict[str, Any]) -> dict[str, Any]:
    """All that the file defines. `given` stands for what it imports or finds out from the device."""
    kept = [statement for statement in ast.parse(path.read_text(encoding="utf-8")).body if _is_kept(statement, given)]
    namespace = {"__name__": __name__, "__file__": str(path), **given}
    exec(compile(ast.Module(kept, []), str(path), "exec"), namespace)
    return namespace


def _is_kept(statement: ast.stmt, given: dict[str, Any]) -> bool:
    if isinstance(statement, ast.FunctionDef):
        return statement.name not in given
    if isinstance(statement, ast.Expr):
        return not ast.unparse(statement).startswith("sys.path.")
    return all(module.partition(".")[0] in sys.stdlib_module_names for module in _imported(statement))


def _imported(statement: ast.stmt) -> list[str]:
    modules = []
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules.append("." * node.level + (node.module or ""))
    return modules
