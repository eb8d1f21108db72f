"""What is expected of a contest's candidates before any trial."""

import numpy as np
from scipy.special import softmax

from tuner.search.contest import Contest
from tuner.search.features import Features, Floats, Indices
from tuner.search.prior import Kernels, Prior

# The softened lag that each column of `signs` stands for, until trials tell better.
SLOPES = np.array([0.45, 0.1, 0.08, 0.2, 0.1, 0.2])
_SHARPNESS = 20  # of a draw


class Guess:
    """Signs that a candidate lies behind the best: its traffic, its misfit, and its unlikeness to earlier winners."""

    def __init__(
        self, contest: Contest, known: Indices, features: Features, prior: Prior | None, described: list[Kernels]
    ) -> None:
        self._shape, self._features = contest.shape, features
        self._least_traffic = features.traffic(contest.shape, known).min()
        self._surprises: list[Floats] = []  # for each stage's kernels
        if not prior:
            return
        # History must not be judged by its own winners, or the model would learn to trust the prior blindly.
        voters = prior.voters(contest.shape, np.unique(features.families[known]), leave_out=not contest.candidates)
        for stage, kernels in enumerate(described if len(voters) else ()):
            own = np.unique(features.kernel_of[stage][known])
            odds = prior.log_odds(contest.shape, stage, Kernels(kernels.fields[own], kernels.tiles[own]), voters)
            surprises = np.full(len(kernels.tiles), np.ptp(odds), np.float32)
            surprises[own] = odds.max() - odds
            self._surprises.append(surprises)

    @property
    def has_prior(self) -> bool:
        return bool(self._surprises)

    def surprise(self, indices: Indices) -> Floats:
        """The logarithm of how much likelier the prior's favourite is to win."""
        total = np.zeros(len(indices))
        for surprises, kernel_of in zip(self._surprises, self._features.kernel_of, strict=False):
            total += surprises[kernel_of[indices]]
        return total

    def signs(self, indices: Indices) -> Floats:
        """A column for each, which is zero for the most promising."""
        traffic = np.maximum(self._features.traffic(self._shape, indices) - self._least_traffic, 0)
        misfits = self._features.misfits(self._shape, indices)
        return np.column_stack([np.log1p(traffic), misfits, np.log1p(self.surprise(indices))])

    def draw(self, pool: Indices, rng: np.random.Generator) -> int:
        """One of the pool, and most likely a promising one."""
        odds = -_SHARPNESS * self.signs(pool)[:, :-1] @ SLOPES[:-1] - self.surprise(pool)
        return int(rng.choice(pool, p=softmax(odds)))
