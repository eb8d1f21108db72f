"""Temporary changes to other libraries' attributes and to the environment."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple


class Call(NamedTuple):
    args: tuple[Any, ...]
    options: dict[str, Any]
    result: Any


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute that `owner` has, and puts the old value back."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def watched(owner: object, name: str) -> Iterator[list[Call]]:
    """Lists the calls of a function of `owner`, which still go through."""
    function: Callable[..., Any] = getattr(owner, name)
    calls: list[Call] = []

    def record(*args: Any, **options: Any) -> Any:
        calls.append(Call(args, options, function(*args, **options)))
        return calls[-1].result

    with replaced(owner, name, record):
        yield calls


@contextmanager
def variables_set(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables, and puts back what they held."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
