"""The default sampler: one model of time over all of a run's shapes of an op.

The model predicts how far a candidate lies behind the best of its shape, so shapes of any size can teach
each other. The candidate with the largest expected improvement goes next.
"""

from collections.abc import Sequence

import numpy as np
from optuna.trial import FrozenTrial
from scipy.special import ndtr
from threadpoolctl import ThreadpoolController

from tuner.candidate import Candidate
from tuner.outcomes import Measured
from tuner.search.features import Features, Floats, Indices
from tuner.search.gaussian import GaussianProcess, Points
from tuner.search.samplers import CandidateSampler, draw
from tuner.search.study import ShapeStudy

# Of the whole run, or one for each shape. A model that starts sooner settles on its first luck.
_RANDOM_TRIALS = 4
_FAILURE_LAG = 1.0  # a failure counts as e times the best time
_SOFTENING = 0.5  # lags much larger than this look alike, so that hopeless candidates do not shape the model
_REFIT_GROWTH = 1.3
_COMPILED_BONUS = 1.2
_CHECK_EVERY, _CHECK_AT, _LENDERS = 6, 3, 4
_LAST_PART, _NEIGHBOURS = 1 / 8, 12
# These bound the work for one trial, however many shapes and candidates there are.
_FITTED_SHAPES, _FITTED_TRIALS, _CONSULTED_TRIALS, _POOL = 40, 400, 240, 2000


class SurrogateSampler(CandidateSampler):
    def __init__(self, seed: int, cu_num: int) -> None:
        super().__init__(seed)
        self._cu_num, self._threads = cu_num, ThreadpoolController()
        self._models: dict[str, _Model] = {}

    def choose(self, study: ShapeStudy, trial: FrozenTrial) -> Candidate:
        op = study.shape.OP
        if op not in self._models:
            self._models[op] = _Model([s for s in self.studies.values() if op == s.shape.OP], self._cu_num, self.rng)
        with self._threads.limit(limits=1):  # the matrices are small, and the cores are busy compiling
            return self._models[op].choose(study)


class _Model:
    def __init__(self, studies: Sequence[ShapeStudy], cu_num: int, rng: np.random.Generator) -> None:
        self._studies, self._rng = studies, rng
        self._numbers = {study: number for number, study in enumerate(studies)}
        self._features = Features((c for study in studies for c in (*study.candidates, *study.outsiders)), cu_num)
        self._members = [self._features.indices(study.candidates) for study in studies]
        self._tried = np.zeros(len(self._features.candidates), bool)
        self._compiled = self._tried.copy()
        self._seen: dict[int, tuple[Floats, Floats]] = {}

        some = [
            self._features.on(s.shape, rng.permutation(m)[:256]) for s, m in zip(studies, self._members, strict=True)
        ]
        spread = np.vstack(some).std(0, dtype=float)
        self._varying = spread > 1e-4
        self._scale = spread[self._varying]
        self._centres = np.array([rows.sum(0)[self._varying] / max(len(rows), 1) for rows in some]) / self._scale
        self._process = GaussianProcess(len(self._scale))
        self._fitted_at, self._level, self._unit = 0, 0.0, 1.0

    def choose(self, study: ShapeStudy) -> Candidate:
        count = sum(len(other.outcomes) for other in self._studies)
        if count < max(_RANDOM_TRIALS, len(self._studies)):
            return draw(study, self._rng)
        if count >= _REFIT_GROWTH * self._fitted_at:
            self._fit()
            self._fitted_at = count
        number = self._numbers[study]
        pool = self._pool(number)
        if study.asked % _CHECK_EVERY == _CHECK_AT and (borrowed := self._borrowed(number, pool)):
            return borrowed
        known, y = self._consulted(number)
        mean, deviation = self._process.predict(known, y, Points(self._x(number, pool), np.full(len(pool), number)))
        z = ((np.log(_SOFTENING) - self._level) / self._unit - mean) / deviation
        improvement = deviation * (z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi))
        score = improvement * np.where(self._compiled[pool], _COMPILED_BONUS, 1) - 1e-12 * mean
        return self._features.candidates[int(pool[np.argmax(score)])]

    def _x(self, number: int, indices: Indices) -> Floats:
        x: Floats = self._features.on(self._studies[number].shape, indices)[:, self._varying] / self._scale
        return x

    def _observed(self, number: int) -> tuple[Floats, Floats]:
        """The features of a shape's trials, and their softened lags."""
        outcomes = self._studies[number].outcomes
        if number not in self._seen or len(self._seen[number][1]) != len(outcomes):
            indices, best = self._features.indices(outcomes), self._studies[number].best_us or 1.0
            self._tried[indices] = True
            self._compiled[indices] |= np.array([outcome.compile_s > 0 for outcome in outcomes.values()], bool)
            lags = [np.log(o.us / best) if isinstance(o, Measured) else _FAILURE_LAG for o in outcomes.values()]
            self._seen[number] = self._x(number, indices), np.log(np.add(lags, _SOFTENING))
        return self._seen[number]

    def _gathered(self, numbers: Sequence[int]) -> tuple[Points, Floats]:
        xs, ys = zip(*map(self._observed, numbers), strict=True)
        return Points(np.vstack(xs), np.repeat(numbers, list(map(len, ys)))), np.concatenate(ys)

    def _fit(self) -> None:
        started = [number for number, study in enumerate(self._studies) if study.outcomes]
        points, y = self._gathered(list(self._rng.permutation(started)[:_FITTED_SHAPES]))
        self._level, self._unit = float(np.median(y)), float(y.std()) + 1e-3
        kept = self._rng.permutation(len(y))[:_FITTED_TRIALS]
        self._process.fit(Points(points.x[kept], points.shapes[kept]), (y[kept] - self._level) / self._unit)

    def _by_likeness(self, number: int) -> list[int]:
        """All the shapes, this one first."""
        apart = (((self._centres - self._centres[number]) * self._process.weights) ** 2).sum(1)
        apart[number] = -1
        return list(map(int, np.argsort(apart, kind="stable")))

    def _borrowed(self, number: int, pool: Indices) -> Candidate | None:
        """The best of a similar shape. Where all that a shape has tried is poor, the model takes it for good."""
        similar = (self._studies[other] for other in self._by_likeness(number)[1 : 1 + _LENDERS])
        bests = (other.ranking()[0][0] for other in similar if other.best_us)
        return next((best for best in bests if self._features.indices([best])[0] in pool), None)

    def _consulted(self, number: int) -> tuple[Points, Floats]:
        """The trials of this shape and of those most like it, and then its trials in flight."""
        nearest, count = [], 0
        for other in self._by_likeness(number):
            if count >= _CONSULTED_TRIALS:
                break
            if trials := len(self._studies[other].outcomes):
                nearest.append(other)
                count += trials
        points, y = self._gathered(nearest)
        kept = np.arange(len(y))
        if len(y) > 1.5 * _CONSULTED_TRIALS:  # a long search: its best trials, and a sample of the rest
            order = np.argsort(y, kind="stable")
            kept = np.union1d(order[: _CONSULTED_TRIALS // 2], self._rng.permutation(order)[:_CONSULTED_TRIALS])
        flying = self._features.indices(self._studies[number].pending)
        x = np.vstack([points.x[kept], self._x(number, flying)])
        shapes = np.append(points.shapes[kept], np.full(len(flying), number))
        return Points(x, shapes), (y[kept] - self._level) / self._unit

    def _pool(self, number: int) -> Indices:
        """The untried candidates to choose from."""
        study, features = self._studies[number], self._features
        members = self._members[number]
        pool: Indices = members[~np.isin(members, features.indices([*study.outcomes, *study.pending]))]
        if families := study.untried_families():
            pool = pool[[features.candidates[index].family in families for index in pool]]
        is_ending = study.remaining <= _LAST_PART * study.budget < study.size
        if not study.best_us or not (is_ending or len(pool) > _POOL):
            return pool if len(pool) <= _POOL else self._rng.choice(pool, _POOL, replace=False)
        differences = (features.fields[pool] != features.fields[features.indices([study.ranking()[0][0]])]).sum(1)
        if is_ending:
            return np.compress(differences <= np.sort(differences)[:_NEIGHBOURS][-1], pool)
        is_promising = self._tried[pool] | (differences <= 2)
        return pool[np.lexsort((self._rng.random(len(pool)), ~is_promising))[:_POOL]]
