"""The default sampler: one model of time over all the shapes of a run.

A forest, fitted on the trials of every shape, predicts how far a candidate lies behind its shape's best. A
Gaussian process on one shape's own trials corrects that, and says how unsure the result is. The candidate
with the largest expected improvement goes next.
"""

from functools import cached_property

import numpy as np
from optuna.trial import FrozenTrial
from scipy.special import ndtr
from sklearn.ensemble import ExtraTreesRegressor

from tuner.candidate import Candidate
from tuner.outcomes import Measured
from tuner.search.features import Features, Floats, Indices
from tuner.search.samplers import CandidateSampler, draw
from tuner.search.study import ShapeStudy

import os, json

P = dict(
    trees=48,
    refits=3,
    start=6,
    leaf=1,
    mf=0.5,
    warp=0.1,
    noise=0.05,
    ls=0.3,
    lk=0.5,
    sd=1.0,
    floor=0.1,
    polish=0.125,
    bonus=1.2,
    gp=1.0,
    maxrows=2000,
)
P.update(json.loads(os.environ.get("P", "{}")))
_POOL = 3000  # candidates judged at once


class SurrogateSampler(CandidateSampler):
    def __init__(self, seed: int, cu_num: int) -> None:
        super().__init__(seed)
        self._cu_num = cu_num
        self._fitted_at = 0
        self._time: ExtraTreesRegressor | None = None
        self._failure: ExtraTreesRegressor | None = None
        self._members: dict[ShapeStudy, Indices] = {}
        self._observed: dict[ShapeStudy, tuple[Floats, Floats]] = {}

    @cached_property
    def _features(self) -> Features:
        known = (c for study in self.studies.values() for c in (*study.candidates, *study.outsiders))
        return Features(known, self._cu_num)

    @cached_property
    def _compiled(self):
        return np.zeros(len(self._features.candidates), bool)

    def choose(self, study: ShapeStudy, trial: FrozenTrial) -> Candidate:
        self._refit_if_due()
        if self._time is None or study.untried_families():
            return draw(study, self.rng)
        pool = self._pool(study)
        mean, deviation, best = self._posterior(study, pool)
        z = (best - mean) / deviation
        score = deviation * (z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi)) + 1e-12 * (1 - mean / 100)
        if self._failure:
            score *= (1 - _predict(self._failure, self._features.on(study.shape, pool)).mean(0)) ** 2 + 1e-3
        score *= np.where(self._compiled[pool], P["bonus"], 1)
        return self._features.candidates[pool[np.argmax(score)]]

    def _pool(self, study):
        if study not in self._members:
            self._members[study] = self._features.indices(study.candidates)
        members = self._members[study]
        pool = members[~np.isin(members, self._features.indices([*study.outcomes, *study.pending]))]
        if not study.best_us:
            return self.rng.permutation(pool)[:_POOL]
        best = self._features.indices([study.ranking()[0][0]])
        distance = (self._features.fields[pool] != self._features.fields[best]).sum(1)
        if study.remaining <= P["polish"] * study.budget:
            return pool[distance <= np.sort(distance)[: P.get("near", 12)][-1]]
        if len(pool) <= _POOL:
            return pool
        order = np.lexsort((self.rng.random(len(pool)), ~(self._compiled[pool] | (distance <= 2))))
        return pool[order[:_POOL]]

    def _data(self, study):
        if len(self._observed.get(study, ((), ()))[1]) != len(study.outcomes) or study not in self._observed:
            indices = self._features.indices(study.outcomes)
            us = np.array([o.us if isinstance(o, Measured) else np.nan for o in study.outcomes.values()])
            self._compiled[indices[[o.compile_s > 0 for o in study.outcomes.values()]]] = True
            self._observed[study] = self._features.on(study.shape, indices), np.log(us)
        return self._observed[study]

    def _refit_if_due(self):
        studies = [study for study in self.studies.values() if study.outcomes]
        count = sum(len(study.outcomes) for study in studies)
        if count < max(
            P["start"], self._fitted_at + max(len(self.studies) / P["refits"], self._fitted_at / 100)
        ):
            return
        rows, times = zip(*map(self._data, studies), strict=True)
        x, failed = np.vstack(rows), np.isnan(np.concatenate(times))
        if (~failed).sum() < 2:
            return
        self._fitted_at = count
        y = np.concatenate([_warp(t) for t in times])
        weight = np.concatenate([np.full(len(t), 1.0) for t in times])
        self._spread = max(np.nanstd(y), 0.1)
        self._time = self._forest(P["trees"]).fit(x[~failed], y[~failed], weight[~failed])
        self._failure = self._forest(16).fit(x, failed) if failed.any() else None
        self._scale = x.std(0)

    def _forest(self, trees):
        return ExtraTreesRegressor(
            trees,
            max_features=P["mf"],
            min_samples_leaf=P["leaf"],
            random_state=int(self.rng.integers(2**31)),
        )

    def _posterior(self, study, pool):
        x = self._features.on(study.shape, pool)
        votes = _predict(self._time, x)
        mean, spread = votes.mean(0), votes.std(0)
        best = np.log(P["warp"])
        deviation = P["sd"] * spread + P["floor"]
        if study.best_us and P["gp"]:
            seen, t = self._data(study)
            ok = ~np.isnan(t)
            seen, y = seen[ok], _warp(t)[ok]
            residual = y - _predict(self._time, seen).mean(0)
            if study.pending:
                seen = np.vstack(
                    [seen, self._features.on(study.shape, self._features.indices(study.pending))]
                )
                residual = np.concatenate([residual, np.zeros(len(study.pending))])
            w = self._time.feature_importances_ if P.get("imp") else np.ones(x.shape[1])
            s = x.std(0)
            w = np.where(s > 1e-6, np.sqrt(w), 0)
            w = w / max(w.sum(), 1e-9) / (s + 1e-6)
            from scipy.spatial.distance import cdist

            kernel = lambda a, b: np.exp(-cdist(a * w, b * w, "cityblock") / P["ls"])
            inverse = np.linalg.inv(kernel(seen, seen) + P["noise"] * np.eye(len(seen)))
            cross = kernel(x, seen)
            mean = mean + cross @ (inverse @ residual)
            deviation = (
                deviation * np.sqrt(np.maximum(1 - ((cross @ inverse) * cross).sum(1), 0.02)) ** P["gp"]
            )
        return mean, deviation, best


def _warp(log_us):
    if np.isnan(log_us).all():
        return log_us
    return np.log(log_us - np.nanmin(log_us) + P["warp"])


def _predict(forest, x):
    return np.stack([tree.tree_.predict(x)[:, 0] for tree in forest.estimators_])
