"""Things that serve one call at a time, shared between threads."""

from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from threading import Condition, Event
from typing import Generic, TypeVar

from tuner.support.errors import SetupError

Member = TypeVar("Member")


class Pool(Generic[Member]):
    """Lends its members. The one used last is used next, so few ever start. One listed twice serves two calls."""

    def __init__(self, members: Iterable[Member], cancelled: Event) -> None:
        self.members = list(members)
        self._idle, self._busy = self.members[::-1], 0
        self._cancelled, self._changed = cancelled, Condition()

    @contextmanager
    def taken(self) -> Iterator[Member]:
        with self._changed:
            self._changed.wait_for(lambda: self._idle or not self.members)
            if self._cancelled.is_set():
                raise CancelledError
            if not self.members:
                raise SetupError("no working device is left; what was measured is kept, and the same command resumes")
            member = self._idle.pop()
            self._busy += 1
        try:
            yield member
        finally:
            with self._changed:
                self._busy -= 1
                if member in self.members:
                    self._idle.append(member)
                self._changed.notify_all()

    def retire(self, member: Member) -> bool:
        """Returns false if it was retired already."""
        with self._changed:
            was_member = member in self.members
            self.members = [other for other in self.members if other != member]
            self._idle = [other for other in self._idle if other != member]
            self._changed.notify_all()
            return was_member

    def wait_until_idle(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._busy)
