"""Replaces this process by a command, which then has the signals and streams that it would have had without us."""

import os
import signal
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, NoReturn

# As they were given to us, so the program imports this file before it takes them over.
_INHERITED = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


def become(program: str, words: Sequence[str], variables: Mapping[str, str], kept: Iterable[IO[bytes]]) -> NoReturn:
    """The `kept` files stay open in the command."""
    for file in kept:
        os.set_inheritable(file.fileno(), True)
    for number in (*_INHERITED, *_IGNORED_BY_PYTHON):
        signal.signal(number, signal.SIG_IGN if _INHERITED.get(number) == signal.SIG_IGN else signal.SIG_DFL)
    os.execve(program, list(words), variables)
