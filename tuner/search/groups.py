"""The candidates of a shape that compete for one place: a table's row, a configuration file, or dispatch.csv."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from tuner.core.candidate import Candidate
from tuner.core.shape import Shape
from tuner.ops.family import Family, FileFamily
from tuner.search.settings import SEARCH

UNKNOWN_GAIN = 1.0


class Observation(NamedTuple):
    """Says what a sampler learns from a trial."""

    candidate: Candidate
    us: float | None  # None where it is not sound
    was_compiled: bool = False
    forecast: float | None = None  # the group's, when the sampler chose it; None where no sampler did


def group_name(family: Family) -> str:
    return family.name if isinstance(family, FileFamily) else "table" if family.in_aiter else "dispatch"


class CandidateGroup:
    """Holds candidates that compete for one place, and is searched for its own best, however far another leads.

    One without candidates is history to learn from.
    """

    def __init__(
        self, shape: Shape, candidates: Iterable[Candidate] = (), observations: Iterable[Observation] = ()
    ) -> None:
        self.shape, self.candidates = shape, list(candidates)
        self.observations: dict[Candidate, Observation] = {}
        self.pending: list[Candidate] = []
        self.best: Observation | None = None
        self.changes = 0  # of the observations
        self._listed = set(self.candidates)
        self._untried = Counter(candidate.family for candidate in self._listed)
        self.forecast = UNKNOWN_GAIN  # the part of the best time that the sampler expects its next choice to save
        self._record_us, self._sampled, self._fruitless = math.inf, 0, 0
        for observation in observations:
            self.observe(observation)

    def __contains__(self, candidate: Candidate) -> bool:
        return candidate in self._listed

    @property
    def asked(self) -> int:
        return len(self.observations) + len(self.pending)

    @property
    def untried(self) -> int:
        return sum(map(self._untried.__getitem__, self.families_left()))

    def families_left(self) -> list[str]:
        """Returns those that have a candidate to try."""
        return sorted(family for family, count in self._untried.items() if count > 0)

    def families_to_try(self) -> list[str]:
        """Each is tried once before any is tried again."""
        tried = {candidate.family for candidate in (*self.observations, *self.pending)}
        left = self.families_left()
        return [family for family in left if family not in tried] or left

    def give_up(self, family: str) -> None:
        self._untried[family] = 0

    def is_untried(self, candidate: Candidate) -> bool:
        return candidate not in self.observations and candidate not in self.pending

    def start(self, candidate: Candidate) -> None:
        self._take(candidate)
        self.pending.append(candidate)

    def _take(self, candidate: Candidate) -> None:
        if candidate in self._listed and self.is_untried(candidate):
            self._untried[candidate.family] -= 1

    def observe(self, seen: Observation) -> None:
        """Takes the place of an earlier observation of the candidate."""
        self._take(seen.candidate)
        if seen.candidate in self.pending:
            self.pending.remove(seen.candidate)
        is_correction = seen.candidate in self.observations
        self.observations[seen.candidate] = seen
        self.changes += 1
        rivals = self.observations.values() if is_correction else (self.best, seen)
        self.best = min((rival for rival in rivals if rival and rival.us), key=lambda r: r.us or 0, default=None)
        self._sampled += seen.forecast is not None
        if self.best and self.best.us and (is_correction or self.best.us * SEARCH.least_gain < self._record_us):
            self._record_us, self._fruitless, self.forecast = self.best.us, 0, UNKNOWN_GAIN
        elif seen.forecast is not None:
            self._fruitless, self.forecast = self._fruitless + 1, seen.forecast

    def ranking(self) -> list[Observation]:
        """Returns the fastest first, and failures last."""
        return sorted(self.observations.values(), key=lambda seen: seen.us or math.inf)

    @property
    def unforeseen(self) -> float:
        """Returns how likely a gain is that no model foresees, but for a constant. It fades with fruitless trials."""
        sampled, fruitless = (count + len(self.pending) for count in (self._sampled, self._fruitless))
        return len(self.families_left()) / ((sampled + 1) * (fruitless + 2))

    def is_open(self, worthwhile: float | None) -> bool:
        """Tells whether it has candidates left, and one more trial is expected to save this part of its best time."""
        is_spent = worthwhile and self.best and self.forecast + SEARCH.luck * self.unforeseen < worthwhile
        return bool(self.families_left()) and not is_spent
