"""Takes single definitions out of aiter's source files.

aiter keeps its kernel catalogues in Python, in modules that cannot be imported without ROCm. The
catalogues themselves are plain code, so we run just the statements that they are made from.
"""

import ast
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def load_definitions(path: Path, names: Iterable[str], given: dict[str, Any] | None = None) -> dict[str, Any]:
    """Those of `names` that the file defines. `given` stands for names it imports from outside the standard library."""
    statements = [s for s in ast.parse(path.read_text(encoding="utf-8")).body if _is_portable(s)]
    names = set(names)
    needed, chosen = set(names), set()
    while fresh := [s for s in statements if s not in chosen and _bound_by(s) & needed]:
        chosen.update(fresh)
        needed |= {node.id for s in fresh for node in ast.walk(s) if isinstance(node, ast.Name)}
    namespace = {"__name__": __name__, **(given or {})}
    exec(compile(ast.Module([s for s in statements if s in chosen], []), str(path), "exec"), namespace)
    return {name: namespace[name] for name in names if name in namespace}


def _is_portable(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Import):
        return all(alias.name.partition(".")[0] in sys.stdlib_module_names for alias in statement.names)
    if isinstance(statement, ast.ImportFrom):
        return not statement.level and (statement.module or "").partition(".")[0] in sys.stdlib_module_names
    return True


def _bound_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        return {n.id for n in ast.walk(statement) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return set()
