"""A catalogue is one of aiter's lists of kernels. Every family of aiter's kernels declares its lists in this way."""

import csv
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from tuner.aiter.definitions import load_definitions
from tuner.aiter.tree import AiterTree


class Named(Protocol):
    @property
    def name(self) -> str: ...


Kernel = TypeVar("Kernel", bound=Named)


class Source(NamedTuple):
    """This is an aiter whose lists are read for one architecture, and for one set of types where they differ
    by type.
    """

    tree: AiterTree
    gfx: str
    types: Any = None

    def defined(self, file: str, *names: str) -> dict[str, Any]:
        """Returns those of the names that one of aiter's Python files defines."""
        return _defined(self.tree, self.gfx, file, names)

    def rows(self, file: str) -> list[dict[str, str]]:
        """Returns the rows of one of aiter's CSV lists, whose titles are put in lower case and lose their
        underscores.
        """
        lines = self.tree.path(file).read_text(encoding="utf-8").splitlines()
        rows = csv.DictReader(lines, skipinitialspace=True)
        return [{title.lower().replace("_", ""): cell for title, cell in row.items()} for row in rows]


@dataclass(frozen=True, eq=False)
class Catalogue(Generic[Kernel]):
    """Says where a list is and how it is read. Its functions run aiter's code, and may raise anything."""

    label: str
    files: tuple[str, ...]  # patterns of what it reads in aiter's tree
    read: Callable[[Source], Iterable[Kernel]]
    parse: Callable[[Source, str], Kernel | None] = lambda source, name: None  # for names that aiter takes unlisted
    prefixes: tuple[str, ...] = ()  # of its kernels' names, where a family has several catalogues

    def of(self, source: Source) -> "Listing[Kernel]":
        return _listing(self, source)


class Listing(Generic[Kernel]):
    """This is a catalogue as one aiter has it.

    One that cannot be read is empty and has a `fault`, and costs nothing else.
    """

    def __init__(self, catalogue: Catalogue[Kernel], source: Source) -> None:
        self.catalogue, self.source = catalogue, source
        self.fault = ""
        self.kernels: list[Kernel] = []
        try:
            self.kernels = list(catalogue.read(source))
        except Exception as error:
            self.blame(error)
        self.by_name: dict[str, Kernel] = {}  # the first, where a name repeats
        for kernel in self.kernels:
            self.by_name.setdefault(kernel.name, kernel)

    def find(self, name: str) -> Kernel | None:
        """Returns the kernel, if it is listed or aiter's parser takes its name."""
        try:
            return self.by_name.get(name) or self.catalogue.parse(self.source, name)
        except Exception as error:
            self.blame(error)
            return None

    def denies(self, name: str) -> bool:
        """Tells whether the list could be read, and lacks the name."""
        return self.find(name) is None and not self.fault

    def blame(self, error: Exception) -> None:
        self.fault = self.fault or f"{type(error).__name__}: {error}"


@cache
def _listing(catalogue: Catalogue[Any], source: Source) -> Listing[Any]:
    return Listing(catalogue, source)


@cache
def _defined(tree: AiterTree, gfx: str, file: str, names: tuple[str, ...]) -> dict[str, Any]:
    return load_definitions(tree.path(file), names, {"get_gfx": lambda: gfx}, tree.root)
