"""What a piece of aiter's Python says, read from its syntax tree, so that layout and comments count for nothing."""

import ast
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from typing import Any, TypeVar

Node = TypeVar("Node", bound=ast.AST)


@lru_cache(maxsize=32)
def parsed(source: str) -> list[ast.stmt]:
    return ast.parse(source).body


class Code:
    """This is some statements, such as those of a file or one function."""

    def __init__(self, statements: Iterable[ast.stmt] = ()) -> None:
        self.statements = list(statements)

    @classmethod
    def of(cls, sources: Iterable[str]) -> "Code":
        """Passes over a file that this Python cannot parse, which leaves all about it unknown."""
        statements = []
        for source in sources:
            try:
                statements += parsed(source)
            except (SyntaxError, ValueError):
                continue
        return cls(statements)

    def __bool__(self) -> bool:
        return bool(self.statements)

    @cached_property
    def _nodes(self) -> list[ast.AST]:
        return [node for statement in self.statements for node in ast.walk(statement)]

    def each(self, kind: type[Node]) -> Iterator[Node]:
        return (node for node in self._nodes if isinstance(node, kind))

    @cached_property
    def strings(self) -> frozenset[str]:
        """Returns its string constants, but for docstrings."""
        docstrings = {statement.value for statement in self.each(ast.Expr)}
        constants = (node.value for node in self.each(ast.Constant) if node not in docstrings)
        return frozenset(value for value in constants if isinstance(value, str))

    @cached_property
    def names(self) -> frozenset[str]:
        """Returns the names of the variables, attributes and keyword arguments that it uses."""
        keywords = (node.arg for node in self.each(ast.keyword) if node.arg)
        return frozenset([*(n.id for n in self.each(ast.Name)), *(n.attr for n in self.each(ast.Attribute)), *keywords])

    def mentions(self, part: str) -> bool:
        return any(part in text for text in (*self.strings, *self.names))

    @cached_property
    def functions(self) -> dict[str, ast.FunctionDef]:
        return {node.name: node for node in reversed(self.statements) if isinstance(node, ast.FunctionDef)}

    def function(self, name: str) -> "Code":
        """Returns the function, with those of the same code that it uses. It is empty where there is none."""
        found, waiting = dict[str, ast.FunctionDef](), {name}
        while waiting := (waiting & self.functions.keys()) - found.keys():
            found |= {each: self.functions[each] for each in waiting}
            waiting = set(Code(self.functions[each] for each in waiting).names)
        return Code(found.values())

    def calls(self, name: str) -> Iterator[ast.Call]:
        return (call for call in self.each(ast.Call) if ast.unparse(call.func).rpartition(".")[2] == name)

    def values_of(self, name: str) -> Iterator[ast.expr]:
        """Yields all that is assigned to a variable. `x -= 1` gives `x - 1`."""
        for node in self._nodes:
            if isinstance(node, ast.Assign) and name in map(ast.unparse, node.targets):
                yield node.value
            elif isinstance(node, ast.AugAssign) and ast.unparse(node.target) == name:
                yield ast.BinOp(node.target, node.op, node.value)

    def sequences(self) -> Iterator[list[Any]]:
        """Yields the constants in each list and tuple."""
        for node in self._nodes:
            if isinstance(node, ast.List | ast.Tuple):
                yield [element.value for element in node.elts if isinstance(element, ast.Constant)]


def parameters(function: ast.FunctionDef) -> list[str]:
    return [argument.arg for argument in (*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs)]
