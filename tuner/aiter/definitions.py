"""Takes single definitions out of aiter's source files.

aiter keeps its kernel catalogues in Python, in modules that cannot be imported without ROCm. The
catalogues themselves are plain code, so we run just the statements that they are made from.
"""

import ast
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tuner.aiter.syntax import Code, parsed

_MUTATORS = ("update", "append", "extend", "add", "setdefault", "insert", "pop", "remove")


def load_definitions(
    path: Path, names: Iterable[str], given: dict[str, Any] | None = None, root: Path | None = None
) -> dict[str, Any]:
    """Returns those of `names` that the file defines.

    `given` stands for names it imports from outside the standard library.

    With `root`, the directory that holds aiter/, what they import from aiter's other files is loaded in the same way.
    """
    body = parsed(path.read_text(encoding="utf-8"))
    statements = {s: _bound_by(s) | _filled_by(s, body) for s in body if _is_portable(s)}
    names = set(names)
    needed, chosen = names | {"annotations"}, set()  # the import from __future__
    while fresh := [s for s, bound in statements.items() if s not in chosen and bound & needed]:
        chosen.update(fresh)
        needed |= {node.id for s in fresh for node in ast.walk(s) if isinstance(node, ast.Name)}
    namespace = {"__name__": __name__, **(given or {})}
    for statement in body:
        if root and isinstance(statement, ast.ImportFrom) and (other := _imported_file(statement, path, root)):
            wanted = {a.name: a.asname or a.name for a in statement.names if (a.asname or a.name) in needed}
            if wanted := {name: alias for name, alias in wanted.items() if alias not in namespace}:
                namespace |= {
                    wanted[name]: value for name, value in load_definitions(other, wanted, given, root).items()
                }
    exec(compile(ast.Module([s for s in statements if s in chosen], []), str(path), "exec"), namespace)
    return {name: namespace[name] for name in names if name in namespace}


def _imported_file(statement: ast.ImportFrom, importer: Path, root: Path) -> Path | None:
    base = importer.parents[statement.level - 1] if statement.level else root
    path = base / f"{(statement.module or '').replace('.', '/')}.py"
    return path if path.is_file() else None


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


def _filled_by(statement: ast.stmt, body: list[ast.stmt]) -> set[str]:
    """Returns the file's lists and dictionaries that a statement adds to, as a loop or a call of a function may."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom):
        return set()
    code = Code([statement])
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        code = Code([statement, *Code(body).function(ast.unparse(statement.value.func)).statements])
    targets = [
        *(node.value for node in code.each(ast.Subscript) if not isinstance(node.ctx, ast.Load)),
        *(node.value for node in code.each(ast.Attribute) if node.attr in _MUTATORS),
        *(node.target for node in code.each(ast.AugAssign)),
    ]
    filled = {target.id for target in targets if isinstance(target, ast.Name)}
    return filled and filled.intersection(name for other in body for name in _bound_by(other))


def run_file(path: Path, given: dict[str, Any]) -> dict[str, Any]:
    """Returns all that the file defines. `given` stands for what it imports or finds out from the device."""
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
