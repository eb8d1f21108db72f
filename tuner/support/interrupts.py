"""Ctrl-C and SIGTERM, which end the program with status 130 and never with a traceback."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

STATUS = 130


def _handle_with(handler: Callable[[int, FrameType | None], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def exit_at_once() -> None:
    """Makes them end the program at once, for while there is nothing to save."""
    _handle_with(lambda *_: os._exit(STATUS))


@contextmanager
def raised() -> Iterator[None]:
    """Inside this they raise KeyboardInterrupt, so that a run can save its work. The program ends after it."""
    is_interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        raise KeyboardInterrupt

    def raise_again(lost: "sys.UnraisableHookArgs") -> None:
        """Python prints and drops an exception in a finaliser, and every import runs some."""
        if lost.exc_type is KeyboardInterrupt:
            signal.signal(signal.SIGALRM, interrupt)
            signal.setitimer(signal.ITIMER_REAL, 0.01)
        else:
            sys.__unraisablehook__(lost)

    sys.unraisablehook = raise_again
    try:
        try:
            _handle_with(interrupt)
            yield
        finally:
            exit_at_once()
    except KeyboardInterrupt:
        sys.exit(STATUS)
    except Exception:
        if not is_interrupted:
            raise
        sys.exit(STATUS)  # a library that is interrupted in its import raises some error of its own
    finally:
        with suppress(OSError):
            sys.stdout.flush()
