"""A Gaussian process over the trials of several shapes.

Its covariance is a Matérn 3/2 with a length for each feature, plus an offset that the trials of one shape
share. scikit-learn's has no such offset, and its gradient is too slow for a fit between two trials.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve, cholesky
from scipy.linalg.lapack import dtrtri
from scipy.optimize import minimize

from tuner.search.surrogate.features import Floats, Indices

_PRIOR_VARIANCE = 0.5  # of the logarithm of each hyperparameter
_REACH = 4.0  # how far that logarithm may move from its prior
_FIT_STEPS = 6
_JITTER = 1e-4


class Points(NamedTuple):
    x: Floats
    shapes: Indices  # which shape each row belongs to


class GaussianProcess:
    def __init__(self, features: int) -> None:
        # Inverse lengths, then the variances of the signal, the noise and a shape's offset.
        self._prior = np.log([*[0.85 / np.sqrt(max(features, 1))] * features, 1, 0.02, 0.1])
        self._logs = self._prior

    @property
    def weights(self) -> Floats:
        return np.exp(self._logs[:-3])

    def fit(self, points: Points, y: Floats) -> None:
        """Takes a few steps up the posterior, from where the last fit ended."""
        bounds = [(centre - _REACH, centre + _REACH) for centre in self._prior]
        self._logs = minimize(
            self.loss, self._logs, (points, y), jac=True, bounds=bounds, options={"maxiter": _FIT_STEPS}
        ).x

    def loss(self, logs: Floats, points: Points, y: Floats) -> tuple[float, Floats]:
        """Returns the negative log posterior of these hyperparameters, and its gradient."""
        same, identity = points.shapes[:, None] == points.shapes, np.eye(len(y))
        scaled, (signal, noise, offset) = points.x * np.exp(logs[:-3]), np.exp(logs[-3:])
        distance = _distances(scaled, scaled)
        decay = np.exp(-distance)
        matern = (1 + distance) * decay
        factor = cho_factor(signal * matern + offset * same + (noise + _JITTER) * identity, lower=True)
        inverse = cho_solve(factor, identity)
        alpha = inverse @ y
        slope = (inverse - np.outer(alpha, alpha)) / 2  # of the loss, in each entry of the covariance
        pull = -6 * signal * slope * decay
        lengths = pull.sum(1) @ scaled**2 - (pull @ scaled * scaled).sum(0)
        variances = [signal * (slope * matern).sum(), noise * np.trace(slope), offset * (slope * same).sum()]
        moved = logs - self._prior
        value = y @ alpha / 2 + np.log(np.diag(factor[0])).sum() + moved @ moved / (2 * _PRIOR_VARIANCE)
        return value, np.concatenate([lengths, variances]) + moved / _PRIOR_VARIANCE

    def predict(self, known: Points, y: Floats, asked: Points) -> tuple[Floats, Floats]:
        """Returns means and deviations. Known points past the end of `y` are being measured: they only remove doubt."""
        signal, noise, offset = map(float, np.exp(self._logs[-3:]))

        def covariance(other: Points, precision: type[np.floating]) -> Floats:
            found = _distances(*((points.x * self.weights).astype(precision) for points in (known, other)))
            decay = np.exp(-found)
            found += 1  # in place, since fresh memory costs more than the arithmetic
            found *= decay
            found *= signal
            np.add(found, offset, out=found, where=known.shapes[:, None] == other.shapes)
            return found

        lower = cholesky(covariance(known, np.float64) + (noise + _JITTER) * np.eye(len(known.x)), lower=True)
        inverse, _ = dtrtri(lower, lower=True)
        explained = inverse.astype(np.float32) @ covariance(asked, np.float32)  # most of a proposal's time
        mean = explained[: len(y)].T @ (inverse[: len(y), : len(y)] @ y)
        return mean, np.sqrt(np.maximum(signal + offset - np.einsum("ij,ij->j", explained, explained), 1e-6))


def _distances(a: Floats, b: Floats) -> Floats:
    """Times the square root of three, as the Matérn kernel wants them."""
    found: Floats = (-6 * a) @ b.T
    found += 3 * (a * a).sum(1)[:, None]
    found += 3 * (b * b).sum(1)
    return np.sqrt(np.abs(found, out=found), out=found)
