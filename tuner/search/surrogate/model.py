"""One model of time over all of a run's shapes of an operation, and all that earlier runs tried.

The model predicts how far a candidate lies behind the best of its group, so shapes of any size can teach each other.
It starts from a guess, and learns how good that is. The candidate with the largest expected improvement for its cost
goes next, and that improvement is the group's forecast, by which its search stops.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, softmax

from tuner.core.candidate import Candidate
from tuner.ops.tiles import SPLIT_PARAMETERS
from tuner.search.groups import CandidateGroup
from tuner.search.settings import SEARCH
from tuner.search.study import ShapeStudy
from tuner.search.surrogate.features import Features, Floats, Indices
from tuner.search.surrogate.gaussian import GaussianProcess, Points
from tuner.search.surrogate.prior import Kernels, Prior


def softened(lags: ArrayLike) -> Floats:
    found: Floats = np.log(np.add(lags, SEARCH.softening))
    return found


def expected_gain(mean: Floats, deviation: Floats) -> Floats:
    """Returns the part of the best time that candidates with such softened lags are expected to save."""
    z = (softened(0) - mean) / deviation
    gain: Floats = SEARCH.softening * deviation * (z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi))
    return gain


def _first_slopes() -> Floats:
    return np.array([*SEARCH.slopes, SEARCH.prior_slope])


class TimeModel:
    def __init__(
        self,
        studies: Sequence[ShapeStudy],
        history: Sequence[CandidateGroup],
        prior: Prior | None,
        cu_num: int,
        rng: np.random.Generator,
        compilers: int,
    ) -> None:
        self._groups = [*(c for study in studies for c in study.groups.values() if c.candidates), *history]
        self._numbers, self._rng = {group: number for number, group in enumerate(self._groups)}, rng
        extras = [*(c for s in studies for c in s.outsiders), *(c for old in history for c in old.observations)]
        listed = (candidate for group in self._groups for candidate in group.candidates)
        self.features = features = Features(chain(listed, extras), len(studies[0].shape.work().products), cu_num)
        self._members = [features.indices(group.candidates or group.observations) for group in self._groups]
        self._tried = np.zeros(len(features.candidates), bool)
        self._compile_costs = CompileCosts(features, compilers)
        self._seen: dict[int, tuple[Floats, Floats, Floats]] = {}
        self._seen_at = [-1] * len(self._groups)
        self._favourites: dict[int, list[int]] = {}  # that each group has begun with

        described = [prior.describe(kernels, stage) for stage, kernels in enumerate(features.kernels)] if prior else []
        self._guesses, some = [], []
        for group, indices in zip(self._groups, self._members, strict=True):
            self._guesses.append(Expectation(group, indices, features, prior, described))
            some.append(features.on(group.shape, rng.permutation(indices)[:256]))
        spread = np.vstack(some).std(0, dtype=float)
        self._varying = spread > 1e-4
        self._scale = spread[self._varying]
        self._centres = np.array([rows.mean(0)[self._varying] for rows in some]) / self._scale
        self._process = GaussianProcess(len(self._scale))
        self._fitted_at, self._level, self._unit, self._slopes = 0, 0.0, 1.0, _first_slopes()

    def choose(self, study: ShapeStudy) -> Candidate:
        group = study.next_group()
        number = self._numbers[group]
        pool = self._pool(number)
        count = sum(len(other.observations) for other in self._groups)
        guess, counts_trials = self._guesses[number], study.worthwhile is None
        favourites = self._favourites.setdefault(number, [])
        if guess.has_prior and len(favourites) < (1 if counts_trials else SEARCH.favourites):
            is_repeat = self.features.share_tiles(pool, favourites)
            favourites.append(int(pool[np.lexsort((guess.surprise(pool), is_repeat))[0]]))
            return self.features.candidates[favourites[-1]]
        if count < SEARCH.guessed_trials or (count < len(self._groups) and not group.asked):
            return self.features.candidates[guess.draw(pool, self._rng)]
        if count >= SEARCH.refit_growth * self._fitted_at:
            self._fit()
            self._fitted_at = count
        if group.asked % SEARCH.borrow_every == 4 and (borrowed := self._borrowed(number, pool)):
            return borrowed
        flying = self.features.indices(candidate for other in self._groups for candidate in other.pending)
        if counts_trials and group.asked < min(SEARCH.scouts, study.budget / 2) and count < SEARCH.all_scouts:
            pool = self._unexplored(pool, flying)
        mean, deviation = self.predict(group, pool)
        new, waiting = self._compile_costs.of(pool, flying, counts_trials)
        if not counts_trials:
            group.forecast = float((expected_gain(mean, SEARCH.doubt * deviation) / (1 + new)).max())
        deviation *= np.interp(study.remaining, [1, SEARCH.last_trials + 1], [SEARCH.last_doubt, 1])
        worth = expected_gain(mean, deviation) / (1 + new + waiting)
        return self.features.candidates[int(pool[np.argmax(worth - 1e-12 * mean)])]

    def predict(self, group: CandidateGroup, indices: Indices) -> tuple[Floats, Floats]:
        """Returns the means and deviations of these candidates' softened lags."""
        number = self._numbers[group]
        asked = Points(self._x(number, indices), np.full(len(indices), number))
        mean, deviation = self._process.predict(*self._consulted(number), asked)
        guessed = self._level + self._guesses[number].signs(indices) @ self._slopes
        return guessed + self._unit * mean, self._unit * deviation

    def _x(self, number: int, indices: Indices) -> Floats:
        x: Floats = self.features.on(self._groups[number].shape, indices)[:, self._varying] / self._scale
        return x

    def _observed(self, number: int) -> tuple[Floats, Floats, Floats]:
        """Returns the features of a group's trials, their guesses, and their softened lags."""
        group = self._groups[number]
        if self._seen_at[number] != group.changes:
            self._seen_at[number], observations = group.changes, group.observations.values()
            indices, best = self.features.indices(group.observations), group.best
            self._tried[indices] = True
            self._compile_costs.note_compiled(indices[[seen.was_compiled for seen in observations]])
            best_us = best.us if best and best.us else 1.0
            lags = [np.log(seen.us / best_us) if seen.us else SEARCH.failure_lag for seen in observations]
            self._seen[number] = (
                self._x(number, indices),
                self._guesses[number].signs(indices),
                softened(lags),
            )
        return self._seen[number]

    def _gathered(self, numbers: Sequence[int]) -> tuple[Points, Floats, Floats]:
        xs, guesses, ys = zip(*map(self._observed, numbers), strict=True)
        return (
            Points(np.vstack(xs), np.repeat(numbers, list(map(len, ys)))),
            np.concatenate(guesses),
            np.concatenate(ys),
        )

    def _fit(self) -> None:
        started = [number for number, group in enumerate(self._groups) if group.observations]
        numbers = list(self._rng.permutation(started)[: SEARCH.fitted_groups])
        points, guesses, y = self._gathered(numbers)
        centred = np.vstack([self._observed(number)[1] - self._observed(number)[1].mean(0) for number in numbers])
        belief = SEARCH.slopes_weight * np.eye(len(self._slopes))
        self._slopes = np.linalg.solve(centred.T @ centred + belief, centred.T @ y + belief @ _first_slopes()).clip(
            min=0
        )
        y = y - guesses @ self._slopes
        self._level, self._unit = float(np.median(y)), float(y.std()) + 1e-3
        kept = self._rng.permutation(len(y))[: SEARCH.fitted_trials]
        self._process.fit(Points(points.x[kept], points.shapes[kept]), (y[kept] - self._level) / self._unit)

    def _by_likeness(self, number: int) -> list[int]:
        """Returns all the groups, this one first."""
        apart = (((self._centres - self._centres[number]) * self._process.weights) ** 2).sum(1)
        apart[number] = -1
        return list(map(int, np.argsort(apart, kind="stable")))

    def _borrowed(self, number: int, pool: Indices) -> Candidate | None:
        """Returns the best of a similar shape.

        Where all that a shape has tried is poor, the model takes it for good.
        """
        similar = (self._groups[other].best for other in self._by_likeness(number)[1 : 1 + 4])
        return next(
            (best.candidate for best in similar if best and self.features.indices([best.candidate])[0] in pool), None
        )

    def _consulted(self, number: int) -> tuple[Points, Floats]:
        """Returns the trials of this group and of those most like it, and then their trials in flight."""
        by_likeness, nearest, count = self._by_likeness(number), [], 0
        for other in by_likeness:
            if count >= SEARCH.consulted_trials:
                break
            if trials := len(self._groups[other].observations):
                nearest.append(other)
                count += trials
        points, guesses, y = self._gathered(nearest)
        kept = np.arange(len(y))
        if len(y) > 1.5 * SEARCH.consulted_trials:  # a long search: its best trials, and a sample of the rest
            order = np.argsort(y, kind="stable")
            kept = np.union1d(
                order[: SEARCH.consulted_trials // 2], self._rng.permutation(order)[: SEARCH.consulted_trials]
            )
        xs, shapes = [points.x[kept]], [points.shapes[kept]]
        for other in by_likeness[: SEARCH.watched_groups]:
            if flying := self._groups[other].pending:
                xs.append(self._x(other, self.features.indices(flying)))
                shapes.append(np.full(len(flying), other))
        unexplained = (y - guesses @ self._slopes)[kept]
        return Points(np.vstack(xs), np.concatenate(shapes)), (unexplained - self._level) / self._unit

    def _pool(self, number: int) -> Indices:
        """Returns the untried candidates to choose from."""
        group, features, members = self._groups[number], self.features, self._members[number]
        asked, families = [*group.observations, *group.pending], group.families_to_try()
        pool: Indices = members[
            ~np.isin(members, features.indices(asked)) & np.isin(features.families[members], families)
        ]
        if len(pool) <= SEARCH.pool:
            return pool
        is_promising = self._tried[pool]
        if group.best:
            is_promising |= self._differences(pool, features.indices([group.best.candidate])) <= 2
        chosen = np.lexsort((self._rng.random(len(pool)), ~is_promising))[: SEARCH.pool]
        if (guess := self._guesses[number]).has_prior:
            chosen = np.union1d(chosen, np.argpartition(guess.surprise(pool), SEARCH.pool // 4)[: SEARCH.pool // 4])
        return pool[chosen]

    def _unexplored(self, pool: Indices, flying: Indices) -> Indices:
        """Returns those that differ in two fields from all that any shape has tried, or else in as many as they can."""
        differences = self._differences(pool, np.union1d(np.flatnonzero(self._tried), flying))
        return np.compress(differences >= min(2, differences.max()), pool)

    def _differences(self, pool: Indices, others: Indices) -> Indices:
        """Returns in how many fields each differs from the closest of the others."""
        fields = self.features.fields
        counts: Indices = (fields[pool, None] != fields[others]).sum(2).min(1)
        return counts


class Expectation:
    """Signs that a candidate lies behind the best: its traffic, its misfit, and its unlikeness to earlier winners."""

    def __init__(
        self, group: CandidateGroup, known: Indices, features: Features, prior: Prior | None, described: list[Kernels]
    ) -> None:
        self._shape, self._features = group.shape, features
        self._least_traffic = features.traffic(group.shape, known).min()
        self._surprises: list[Floats] = []  # for each stage's kernels
        if not prior:
            return
        # History must not be judged by its own winners, or the model would learn to trust the prior blindly.
        voters = prior.voters(group.shape, np.unique(features.families[known]), leave_out=not group.candidates)
        for stage, kernels in enumerate(described if len(voters) else ()):
            own = np.unique(features.kernel_of[stage][known])
            odds = prior.log_odds(group.shape, stage, Kernels(kernels.fields[own], kernels.tiles[own]), voters)
            surprises = np.full(len(kernels.tiles), np.ptp(odds), np.float32)
            surprises[own] = odds.max() - odds
            self._surprises.append(surprises)

    @property
    def has_prior(self) -> bool:
        return bool(self._surprises)

    def surprise(self, indices: Indices) -> Floats:
        """Returns the logarithm of how much likelier the prior's favourite is to win."""
        total = np.zeros(len(indices))
        for surprises, kernel_of in zip(self._surprises, self._features.kernel_of, strict=False):
            total += surprises[kernel_of[indices]]
        return total

    def signs(self, indices: Indices) -> Floats:
        """Returns a column for each, which is zero for the most promising."""
        own = self._features.signs(self._shape, indices, self._least_traffic)
        return np.column_stack([own, np.log1p(self.surprise(indices))])

    def draw(self, pool: Indices, rng: np.random.Generator) -> int:
        """Returns one of the pool, and most likely a promising one."""
        odds = -SEARCH.sharpness * self.signs(pool)[:, :-1] @ np.array(SEARCH.slopes) - self.surprise(pool)
        return int(rng.choice(pool, p=softmax(odds)))


class CompileCosts:
    """Kernels that differ only in their number of splits count as one program."""

    def __init__(self, features: Features, compilers: int) -> None:
        """`compilers` says how many programs may be compiling at once."""
        self._compilers = compilers
        self._program_of: list[Indices] = []  # for each stage, the number of each candidate's program
        self._compiled = []
        for kernels, kernel_of in zip(features.kernels, features.kernel_of, strict=True):
            numbers: dict[object, int] = {}
            programs = [numbers.setdefault(_program(kernel), len(numbers)) for kernel in kernels]
            self._program_of.append(np.array(programs, np.intp)[kernel_of])
            self._compiled.append(np.zeros(len(numbers), bool))

    def note_compiled(self, indices: Indices) -> None:
        for compiled, program_of in zip(self._compiled, self._program_of, strict=True):
            compiled[program_of[indices]] = True

    def of(self, pool: Indices, flying: Indices, counts_trials: bool) -> tuple[Floats, Floats]:
        """Returns what compiling each candidate of the pool costs in trials, and what more it costs to do so now.

        It matters less to a search that has a set number of trials.
        """
        stages = list(zip(self._compiled, self._program_of, strict=True))
        compiling = np.any([~compiled[program_of[flying]] for compiled, program_of in stages], axis=0).sum()
        is_full = not counts_trials and compiling >= self._compilers
        is_new = np.array([~compiled[program_of[pool]] for compiled, program_of in stages])
        must_wait = [is_full | np.isin(program_of[pool], program_of[flying]) for program_of in self._program_of]
        new = SEARCH.compile_cost_in_trials if counts_trials else SEARCH.compile_cost
        return new * is_new.mean(0), SEARCH.compile_cost_under_way * (is_new & must_wait).mean(0)


def _program(kernel: Candidate) -> object:
    params = ((name, value in (0, 1) if name in SPLIT_PARAMETERS else value) for name, value in kernel.params)
    return kernel.family, *params
