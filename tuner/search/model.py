"""One model of time over all of a run's shapes of an operation, and all that earlier runs tried.

The model predicts how far a candidate lies behind the best of its contest, so shapes of any size can teach each other.
It starts from a guess, and learns how good that is. The candidate with the largest expected improvement for its cost
goes next.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from scipy.special import ndtr

from tuner.candidate import Candidate
from tuner.search.compiling import CompileCosts
from tuner.search.contest import Contest
from tuner.search.features import Features, Floats, Indices
from tuner.search.gaussian import GaussianProcess, Points
from tuner.search.guess import SLOPES, Guess
from tuner.search.prior import Prior
from tuner.search.study import ShapeStudy

_GUESSED_TRIALS = 4  # of the whole run. A model that starts sooner settles on its first luck.
_SLOPES_WEIGHT = 4  # of the guess's own slopes, against those that the trials show
_FAILURE_LAG = 0.6  # a logarithm. Not more, since the best tile is often the largest that does not fail.
_SOFTENING = 0.5  # lags much larger than this look alike, so that hopeless candidates do not shape the model
_REFIT_GROWTH = 1.3
_BORROW_EVERY, _BORROW_AT, _LENDERS = 6, 4, 4  # which trials take a winner from one of so many similar shapes
_SCOUTS, _ALL_SCOUTS = 4, 100  # the first trials, of a contest and of the run, keep away from all that was tried
_LAST_TRIALS, _LAST_DOUBT = 6, 0.65  # over so many, the weight of the model's doubt falls to this
_WATCHED = 16  # similar contests, whose trials in flight count as begun
# These bound the work for one trial, however many shapes and candidates there are.
_FITTED_SHAPES, _FITTED_TRIALS, _CONSULTED_TRIALS, _POOL = 40, 400, 240, 2000


class Model:
    def __init__(
        self,
        studies: Sequence[ShapeStudy],
        history: Sequence[Contest],
        prior: Prior | None,
        cu_num: int,
        rng: np.random.Generator,
    ) -> None:
        self._contests = [*(c for study in studies for c in study.contests.values() if c.candidates), *history]
        self._numbers, self._rng = {contest: number for number, contest in enumerate(self._contests)}, rng
        extras = [*(c for s in studies for c in s.outsiders), *(c for old in history for c in old.observations)]
        listed = (candidate for contest in self._contests for candidate in contest.candidates)
        self._features = features = Features(chain(listed, extras), len(studies[0].shape.work().products), cu_num)
        self._members = [features.indices(contest.candidates or contest.observations) for contest in self._contests]
        self._tried = np.zeros(len(features.candidates), bool)
        self._compile_costs = CompileCosts(features)
        self._seen: dict[int, tuple[Floats, Floats, Floats]] = {}
        self._seen_at = [-1] * len(self._contests)
        self._begun: set[int] = set()

        described = [prior.describe(kernels, stage) for stage, kernels in enumerate(features.kernels)] if prior else []
        self._guesses, some = [], []
        for contest, indices in zip(self._contests, self._members, strict=True):
            self._guesses.append(Guess(contest, indices, features, prior, described))
            some.append(features.on(contest.shape, rng.permutation(indices)[:256]))
        spread = np.vstack(some).std(0, dtype=float)
        self._varying = spread > 1e-4
        self._scale = spread[self._varying]
        self._centres = np.array([rows.mean(0)[self._varying] for rows in some]) / self._scale
        self._process = GaussianProcess(len(self._scale))
        self._fitted_at, self._level, self._unit, self._slopes = 0, 0.0, 1.0, SLOPES

    def choose(self, study: ShapeStudy) -> Candidate:
        contest = study.next_contest()
        number = self._numbers[contest]
        pool = self._pool(number)
        count = sum(len(other.observations) for other in self._contests)
        guess = self._guesses[number]
        if guess.has_prior and number not in self._begun:
            self._begun.add(number)
            return self._features.candidates[int(pool[np.argmin(guess.surprise(pool))])]
        if count < _GUESSED_TRIALS or (count < len(self._contests) and not contest.asked):
            return self._features.candidates[guess.draw(pool, self._rng)]
        if count >= _REFIT_GROWTH * self._fitted_at:
            self._fit()
            self._fitted_at = count
        if contest.asked % _BORROW_EVERY == _BORROW_AT and (borrowed := self._borrowed(number, pool)):
            return borrowed
        flying = self._features.indices(candidate for other in self._contests for candidate in other.pending)
        known, y = self._consulted(number)
        may_scout = not study.patience  # scouts would use it up
        if may_scout and contest.asked < min(_SCOUTS, study.budget / 2) and count < _ALL_SCOUTS:
            pool = self._unexplored(pool, flying)
        mean, deviation = self._process.predict(known, y, Points(self._x(number, pool), np.full(len(pool), number)))
        mean += guess.signs(pool) @ self._slopes / self._unit
        deviation *= np.interp(study.remaining, [1, _LAST_TRIALS + 1], [_LAST_DOUBT, 1])
        z = ((np.log(_SOFTENING) - self._level) / self._unit - mean) / deviation
        improvement = deviation * (z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi))
        cost = 1 + self._compile_costs.of(pool, flying, counts_trials=not study.patience)
        return self._features.candidates[int(pool[np.argmax(improvement / cost - 1e-12 * mean)])]

    def _x(self, number: int, indices: Indices) -> Floats:
        x: Floats = self._features.on(self._contests[number].shape, indices)[:, self._varying] / self._scale
        return x

    def _observed(self, number: int) -> tuple[Floats, Floats, Floats]:
        """The features of a contest's trials, their guesses, and their softened lags."""
        contest = self._contests[number]
        if self._seen_at[number] != contest.changes:
            self._seen_at[number], observations = contest.changes, contest.observations.values()
            indices, best = self._features.indices(contest.observations), contest.best
            self._tried[indices] = True
            self._compile_costs.note_compiled(indices[[seen.was_compiled for seen in observations]])
            best_us = best.us if best and best.us else 1.0
            lags = [np.log(seen.us / best_us) if seen.us else _FAILURE_LAG for seen in observations]
            self._seen[number] = (
                self._x(number, indices),
                self._guesses[number].signs(indices),
                np.log(np.add(lags, _SOFTENING)),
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
        started = [number for number, contest in enumerate(self._contests) if contest.observations]
        numbers = list(self._rng.permutation(started)[:_FITTED_SHAPES])
        points, guesses, y = self._gathered(numbers)
        centred = np.vstack([self._observed(number)[1] - self._observed(number)[1].mean(0) for number in numbers])
        belief = _SLOPES_WEIGHT * np.eye(len(SLOPES))
        self._slopes = np.linalg.solve(centred.T @ centred + belief, centred.T @ y + belief @ SLOPES).clip(min=0)
        y = y - guesses @ self._slopes
        self._level, self._unit = float(np.median(y)), float(y.std()) + 1e-3
        kept = self._rng.permutation(len(y))[:_FITTED_TRIALS]
        self._process.fit(Points(points.x[kept], points.shapes[kept]), (y[kept] - self._level) / self._unit)

    def _by_likeness(self, number: int) -> list[int]:
        """All the contests, this one first."""
        apart = (((self._centres - self._centres[number]) * self._process.weights) ** 2).sum(1)
        apart[number] = -1
        return list(map(int, np.argsort(apart, kind="stable")))

    def _borrowed(self, number: int, pool: Indices) -> Candidate | None:
        """The best of a similar shape. Where all that a shape has tried is poor, the model takes it for good."""
        similar = (self._contests[other].best for other in self._by_likeness(number)[1 : 1 + _LENDERS])
        return next(
            (best.candidate for best in similar if best and self._features.indices([best.candidate])[0] in pool), None
        )

    def _consulted(self, number: int) -> tuple[Points, Floats]:
        """The trials of this contest and of those most like it, and then their trials in flight."""
        by_likeness, nearest, count = self._by_likeness(number), [], 0
        for other in by_likeness:
            if count >= _CONSULTED_TRIALS:
                break
            if trials := len(self._contests[other].observations):
                nearest.append(other)
                count += trials
        points, guesses, y = self._gathered(nearest)
        kept = np.arange(len(y))
        if len(y) > 1.5 * _CONSULTED_TRIALS:  # a long search: its best trials, and a sample of the rest
            order = np.argsort(y, kind="stable")
            kept = np.union1d(order[: _CONSULTED_TRIALS // 2], self._rng.permutation(order)[:_CONSULTED_TRIALS])
        xs, shapes = [points.x[kept]], [points.shapes[kept]]
        for other in by_likeness[:_WATCHED]:
            if flying := self._contests[other].pending:
                xs.append(self._x(other, self._features.indices(flying)))
                shapes.append(np.full(len(flying), other))
        unexplained = (y - guesses @ self._slopes)[kept]
        return Points(np.vstack(xs), np.concatenate(shapes)), (unexplained - self._level) / self._unit

    def _pool(self, number: int) -> Indices:
        """The untried candidates to choose from."""
        contest, features, members = self._contests[number], self._features, self._members[number]
        asked, families = [*contest.observations, *contest.pending], contest.families_to_try()
        pool: Indices = members[
            ~np.isin(members, features.indices(asked)) & np.isin(features.families[members], families)
        ]
        if len(pool) <= _POOL:
            return pool
        is_promising = self._tried[pool]
        if contest.best:
            is_promising |= self._differences(pool, features.indices([contest.best.candidate])) <= 2
        chosen = np.lexsort((self._rng.random(len(pool)), ~is_promising))[:_POOL]
        if (guess := self._guesses[number]).has_prior:
            chosen = np.union1d(chosen, np.argpartition(guess.surprise(pool), _POOL // 4)[: _POOL // 4])
        return pool[chosen]

    def _unexplored(self, pool: Indices, flying: Indices) -> Indices:
        """Those that differ in two fields from all that any shape has tried, or else in as many as they can."""
        differences = self._differences(pool, np.union1d(np.flatnonzero(self._tried), flying))
        return np.compress(differences >= min(2, differences.max()), pool)

    def _differences(self, pool: Indices, others: Indices) -> Indices:
        """In how many fields each differs from the closest of the others."""
        fields = self._features.fields
        counts: Indices = (fields[pool, None] != fields[others]).sum(2).min(1)
        return counts
