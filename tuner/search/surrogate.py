"""The default sampler: one model of time over all of a run's shapes of an operation, and all that earlier runs tried.

The model predicts how far a candidate lies behind the best of its contest, so shapes of any size can teach each other.
It starts from a guess, and learns how good that is. The candidate with the largest expected improvement for its cost
goes next.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from optuna.trial import FrozenTrial
from scipy.special import ndtr
from threadpoolctl import ThreadpoolController

from tuner.candidate import Candidate
from tuner.search.contest import Contest
from tuner.search.features import Features, Floats, Indices
from tuner.search.gaussian import GaussianProcess, Points
from tuner.search.samplers import CandidateSampler
from tuner.search.study import ShapeStudy

_GUESSED_TRIALS = 4  # of the whole run. A model that starts sooner settles on its first luck.
_SHARPNESS = 2  # of the draws that go by the guess alone
_SLOPE, _SLOPE_TRIALS = 0.5, 4  # of the softened lag in the guess, and how many trials it counts for
_FAILURE_LAG = 1.0  # a failure counts as e times the best time
_SOFTENING = 0.5  # lags much larger than this look alike, so that hopeless candidates do not shape the model
_REFIT_GROWTH = 1.3
_COMPILING_COST = 0.1  # of each stage kernel that is not compiled yet, in trials
_CHECK_EVERY, _CHECK_AT, _LENDERS = 6, 3, 4
_LAST_PART, _NEIGHBOURS = 1 / 8, 12
# These bound the work for one trial, however many shapes and candidates there are.
_FITTED_SHAPES, _FITTED_TRIALS, _CONSULTED_TRIALS, _POOL = 40, 400, 240, 2000
_BEST_OF_HISTORY, _REST_OF_HISTORY = 20, 20


class SurrogateSampler(CandidateSampler):
    def __init__(self, seed: int, cu_num: int, history: Iterable[Contest] = ()) -> None:
        super().__init__(seed)
        self._cu_num, self._threads = cu_num, ThreadpoolController()
        self._history = [self._abridged(contest) for contest in history if contest.best]
        self._models: dict[str, _Model] = {}

    def _abridged(self, contest: Contest) -> Contest:
        """Its best trials and a sample of the rest, so that the model can consult several shapes."""
        ranked = sorted(contest.observations.values(), key=lambda seen: seen.us or np.inf)
        rest = self.rng.permutation(np.arange(_BEST_OF_HISTORY, len(ranked)))[:_REST_OF_HISTORY]
        return Contest(contest.shape, observations=[*ranked[:_BEST_OF_HISTORY], *(ranked[index] for index in rest)])

    def choose(self, study: ShapeStudy, trial: FrozenTrial) -> Candidate:
        op = study.shape.OP
        if op not in self._models:
            studies = [other for other in self.studies.values() if op == other.shape.OP]
            history = [contest for contest in self._history if op == contest.shape.OP]
            self._models[op] = _Model(studies, history, self._cu_num, self.rng)
        with self._threads.limit(limits=1):  # the matrices are small, and the cores are busy compiling
            return self._models[op].choose(study)


class _Model:
    def __init__(
        self, studies: Sequence[ShapeStudy], history: Sequence[Contest], cu_num: int, rng: np.random.Generator
    ) -> None:
        self._contests = [*(c for study in studies for c in study.contests.values() if c.candidates), *history]
        self._numbers, self._rng = {contest: number for number, contest in enumerate(self._contests)}, rng
        known = [[*c.candidates, *c.observations] for c in self._contests]
        self._features = Features(
            [*(c for group in known for c in group), *(c for s in studies for c in s.outsiders)], cu_num
        )
        self._members = [self._features.indices(contest.candidates) for contest in self._contests]
        self._tried = np.zeros(len(self._features.candidates), bool)
        self._compiled = np.zeros(self._features.kernel_count, bool)
        self._seen: dict[int, tuple[Floats, Floats, Floats]] = {}
        self._seen_at = [-1] * len(self._contests)

        some, self._least_traffic = [], []
        for contest, indices in zip(self._contests, map(self._features.indices, known), strict=True):
            some.append(self._features.on(contest.shape, rng.permutation(indices)[:256]))
            self._least_traffic.append(self._features.traffic(contest.shape, indices).min())
        spread = np.vstack(some).std(0, dtype=float)
        self._varying = spread > 1e-4
        self._scale = spread[self._varying]
        self._centres = np.array([rows.mean(0)[self._varying] for rows in some]) / self._scale
        self._process = GaussianProcess(len(self._scale))
        self._fitted_at, self._level, self._unit, self._slope = 0, 0.0, 1.0, _SLOPE

    def choose(self, study: ShapeStudy) -> Candidate:
        contest = study.next_contest()
        number = self._numbers[contest]
        pool = self._pool(study, number)
        count = sum(len(other.observations) for other in self._contests)
        if count < _GUESSED_TRIALS or (count < len(self._contests) and not contest.asked):
            chances = np.exp(-_SHARPNESS * self._guess(number, pool))
            return self._features.candidates[int(self._rng.choice(pool, p=chances / chances.sum()))]
        if count >= _REFIT_GROWTH * self._fitted_at:
            self._fit()
            self._fitted_at = count
        if contest.asked % _CHECK_EVERY == _CHECK_AT and (borrowed := self._borrowed(number, pool)):
            return borrowed
        known, y = self._consulted(number)
        mean, deviation = self._process.predict(known, y, Points(self._x(number, pool), np.full(len(pool), number)))
        mean += self._slope * self._guess(number, pool) / self._unit
        z = ((np.log(_SOFTENING) - self._level) / self._unit - mean) / deviation
        improvement = deviation * (z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi))
        cost = 1 + _COMPILING_COST * (~self._compiled[self._features.kernels[pool]]).sum(1)
        return self._features.candidates[int(pool[np.argmax(improvement / cost - 1e-12 * mean)])]

    def _x(self, number: int, indices: Indices) -> Floats:
        x: Floats = self._features.on(self._contests[number].shape, indices)[:, self._varying] / self._scale
        return x

    def _guess(self, number: int, indices: Indices) -> Floats:
        """How far behind the best these may lie, before any trial."""
        behind = self._features.traffic(self._contests[number].shape, indices) - self._least_traffic[number]
        guess: Floats = np.log1p(np.maximum(behind, 0))
        return guess

    def _observed(self, number: int) -> tuple[Floats, Floats, Floats]:
        """The features of a contest's trials, their guesses, and their softened lags."""
        contest = self._contests[number]
        if self._seen_at[number] != contest.changes:
            self._seen_at[number], observations = contest.changes, contest.observations.values()
            indices, best = self._features.indices(contest.observations), contest.best
            self._tried[indices] = True
            self._compiled[self._features.kernels[indices[[seen.was_compiled for seen in observations]]]] = True
            best_us = best.us if best and best.us else 1.0
            lags = [np.log(seen.us / best_us) if seen.us else _FAILURE_LAG for seen in observations]
            self._seen[number] = (
                self._x(number, indices),
                self._guess(number, indices),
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
        centred = np.concatenate([self._observed(number)[1] - self._observed(number)[1].mean() for number in numbers])
        doubt = _SLOPE_TRIALS * 0.1
        self._slope = max(float((centred @ y + doubt * _SLOPE) / (centred @ centred + doubt)), 0.0)
        y = y - self._slope * guesses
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
        """The trials of this contest and of those most like it, and then its trials in flight."""
        nearest, count = [], 0
        for other in self._by_likeness(number):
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
        flying = self._features.indices(self._contests[number].pending)
        x = np.vstack([points.x[kept], self._x(number, flying)])
        shapes = np.append(points.shapes[kept], np.full(len(flying), number))
        return Points(x, shapes), ((y - self._slope * guesses)[kept] - self._level) / self._unit

    def _pool(self, study: ShapeStudy, number: int) -> Indices:
        """The untried candidates to choose from."""
        contest, features, members = self._contests[number], self._features, self._members[number]
        asked, families = [*contest.observations, *contest.pending], contest.families_to_try()
        pool: Indices = members[
            ~np.isin(members, features.indices(asked)) & np.isin(features.families[members], families)
        ]
        is_ending = study.remaining <= _LAST_PART * study.budget < len(study.candidates)
        if not (best := contest.best) or not (is_ending or len(pool) > _POOL):
            return pool if len(pool) <= _POOL else self._rng.choice(pool, _POOL, replace=False)
        differences = (features.fields[pool] != features.fields[features.indices([best.candidate])]).sum(1)
        if is_ending:
            return np.compress(differences <= np.sort(differences)[:_NEIGHBOURS][-1], pool)
        is_promising = self._tried[pool] | (differences <= 2)
        return pool[np.lexsort((self._rng.random(len(pool)), ~is_promising))[:_POOL]]
