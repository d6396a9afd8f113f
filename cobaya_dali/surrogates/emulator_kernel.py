"""The covariance function that all emulated outputs share, and its fit.

The kernel is a weighted sum of candidates: two squared exponentials with fitted metrics,
polynomials, and functions of single parameters. Maximizing the marginal likelihood removes those
that the training data do not support. Constant and linear terms have a flat prior, so they form
the kriging trend instead.

Emulator files store the weights by index, so any change to the candidates is a new file format.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.spatial.distance import cdist

from cobaya_dali.numerics.arrays import Array, compute_squared_norm

# Empirical: the kernel's unit of length, in posterior standard deviations. The polynomials are of
# order unity at this distance, which is also the range of the Matern candidates.
LENGTH_SCALE = 3.0
# Rounding makes a covariance matrix indefinite at about this fraction of its diagonal.
JITTER = 1e-11
# Empirical: a candidate that accounts for fewer degrees of freedom than this is removed.
MIN_DEGREES_OF_FREEDOM = 0.01
# An output is linear, up to rounding, if a linear fit leaves less than this fraction of its norm.
LINEARITY_TOLERANCE = 1e-9
# Empirical: the largest relative change of a metric in the first iteration of a fit.
FIRST_METRIC_STEP = 0.3
# Empirical: the largest relative change of a metric in the last iteration.
LAST_METRIC_STEP = 0.03
# Empirical: the exponent of the multiplicative updates, which damps them.
UPDATE_EXPONENT = 0.8
# Cost limit on iterations times N^3, for a fit to N points.
FIT_OPERATION_BUDGET = 1e9
# The minimum number of iterations, regardless of that limit.
MIN_FIT_ITERATIONS = 15
# The maximum number of iterations.
MAX_FIT_ITERATIONS = 60
# The leading candidates that involve all parameters: two squared exponentials, five polynomials.
JOINT_CANDIDATE_COUNT = 7


@dataclass(frozen=True)
class EmulatorKernel:
    """A covariance function of whitened points u, (k, s).

    Attributes
    ----------
    parameter_axes : (s, s) array
        `u @ parameter_axes` are the parameters, each in its marginal standard deviation.
    metrics : (2, s, s) array
        A squared exponential uses distances in `u @ metric`. The first metric is general, and
        the second is aligned with the parameters.
    weights : (c,) array
        The variance of each candidate.
    """

    parameter_axes: Array
    metrics: Array
    weights: Array

    def __call__(self, first: Array, second: Array | None = None) -> Array:
        """Return the covariance, (a, b), of two sets of points, or the variances, (a,), of one."""
        total = np.zeros(len(first) if second is None else (len(first), len(second)))
        for weight, compute_candidate in zip(self.weights, self.build_candidates(first, second)):
            if weight:
                total += weight * compute_candidate()
        return total

    def build_candidates(self, first: Array, second: Array | None) -> list[Callable[[], Array]]:
        """Return a function for each candidate, which evaluates it with the shapes of `__call__`.

        Evaluation is deferred, so that a candidate with zero weight costs nothing.
        """
        is_diagonal = second is None
        u = first / LENGTH_SCALE
        v = (first if second is None else second) / LENGTH_SCALE
        y = u @ self.parameter_axes
        z = v @ self.parameter_axes

        def compute_dot_products(a: Array, b: Array) -> Array:
            return np.einsum("ka,ka->k", a, b) if is_diagonal else a @ b.T

        whitened_dot = compute_dot_products(u, v)
        parameter_dot = compute_dot_products(y, z)

        def compute_squared_exponential(metric: Array) -> Array:
            a = u @ metric
            b = v @ metric
            # Expanding the square is faster, but its rounding errors at distant points make the
            # covariance indefinite.
            squares = compute_squared_norm(a - b) if is_diagonal else cdist(a, b, "sqeuclidean")
            return np.exp(-0.5 * squares.clip(max=200, out=squares), out=squares)

        candidates: list[Callable[[], Array]] = [
            *(partial(compute_squared_exponential, metric) for metric in self.metrics),
            lambda: whitened_dot * whitened_dot,
            lambda: parameter_dot * parameter_dot,
            lambda: whitened_dot * whitened_dot * whitened_dot,
            lambda: parameter_dot * parameter_dot * parameter_dot,
            lambda: (whitened_dot * whitened_dot) ** 2,
        ]
        for axis in range(len(self.parameter_axes)):
            a = y[:, axis] if is_diagonal else y[:, axis, None]
            b = z[:, axis]
            candidates += [partial(kernel, a, b, parameter_dot) for kernel in _AXIS_KERNELS]
        return candidates


def _compute_matern(a: Array, b: Array) -> Array:
    """Return the Matern 5/2 kernel of two coordinates."""
    distance = np.abs(a - b)
    return (1 + 3 * distance + 3 * distance * distance) * np.exp(-3 * distance.clip(max=30))


def _compute_gaussian(a: Array, b: Array) -> Array:
    """Return the squared exponential kernel of two coordinates."""
    return np.exp(-(np.abs(a - b).clip(max=14) ** 2) / 2)


# The candidates for each single parameter, whose values at the two points are a and b. A factor
# of `dot`, the dot product over all parameters, lets every slope depend on that parameter.
_AXIS_KERNELS: tuple[Callable[[Array, Array, Array], Array], ...] = (
    lambda a, b, dot: a * b * dot,
    lambda a, b, dot: a * b * (a * b),
    lambda a, b, dot: a * b * (a * b) ** 2,
    lambda a, b, dot: _compute_matern(a, b),
    lambda a, b, dot: _compute_gaussian(a, b),
    lambda a, b, dot: _compute_gaussian(a, b) * dot,
)


class KrigingSolver:
    """Universal kriging with a linear trend, for `points`, (N, s), with `covariance`, (N, N).

    Attributes
    ----------
    contrasts : (N, N) array
        G, such that G^T G is the inverse covariance with the trend projected out.
    """

    def __init__(self, points: Array, covariance: Array) -> None:
        scale = (np.diag(covariance) + 1e-300) ** -0.5
        correlation = covariance * np.outer(scale, scale) + JITTER * np.eye(len(scale))
        factor = cholesky(correlation, lower=True, check_finite=False)
        self._whitening = solve_triangular(factor, np.diag(scale), lower=True, check_finite=False)
        self._trend_design = self._whitening @ compute_linear_features(points)
        self._trend_pseudoinverse = np.linalg.pinv(self._trend_design, rcond=1e-13)
        trend_estimator = self._trend_pseudoinverse @ self._whitening
        self.contrasts = self._whitening - self._trend_design @ trend_estimator

    @classmethod
    def from_kernel(
        cls, kernel: EmulatorKernel, points: Array, noise_variances: Array
    ) -> KrigingSolver:
        """Build the solver for whitened `points`, (N, s), with `noise_variances`, (N,)."""
        return cls(points, kernel(points, points) + np.diag(noise_variances))

    def solve_coefficients(self, outputs: Array) -> Array:
        """Return the kernel coefficients, followed by the trend's: (N, m) -> (N + 1 + s, m)."""
        whitened = self._whitening @ outputs
        trend = self._trend_pseudoinverse @ whitened
        return np.vstack([self._whitening.T @ (whitened - self._trend_design @ trend), trend])

    def compute_covariance_factors(
        self, points: Array, cross_covariance: Array
    ) -> tuple[Array, Array]:
        """Return A and B, such that the predictive covariance is K - A A^T + B B^T.

        K is the prior covariance of `points`, (k, s), and `cross_covariance`, (k, N), is their
        covariance with the training points. B accounts for the uncertainty of the trend.
        """
        explained = cross_covariance @ self._whitening.T
        trend_residuals = compute_linear_features(points) - explained @ self._trend_design
        return explained, trend_residuals @ self._trend_pseudoinverse


def compute_linear_features(points: Array) -> Array:
    """Prepend a column of ones: (k, s) -> (k, 1 + s)."""
    return np.hstack([np.ones((len(points), 1)), points])


def fit_kernel(
    points: Array,
    targets: Array,
    unscaled_targets: Array,
    max_nuggets: Array,
    parameter_axes: Array,
    initial_metrics: Array,
) -> tuple[EmulatorKernel, Array]:
    """Return the kernel and the noise variances, (N,), that maximize the marginal likelihood.

    Each variance follows the multiplicative update for variance components (Zhou et al. 2019).
    That multiplies it by a power of the ratio of an observed statistic to its expectation.

    Parameters
    ----------
    points : (N, s) array
        The whitened training points.
    targets : (N, t) array
        Outputs in units of their noise.
    unscaled_targets : (N, l) array
        Outputs whose noise is unknown.
    max_nuggets : (N,) array
        The limit on each point's own noise variance, which is added to a shared one.
    parameter_axes, initial_metrics : (s, s) and (2, s, s) arrays
        See `EmulatorKernel`.
    """
    point_count, dimension = points.shape
    kernel = EmulatorKernel(parameter_axes, initial_metrics, np.empty(0))
    residuals, unscaled_count = _remove_linear_trend(points, targets, unscaled_targets)
    unscaled_columns = slice(residuals.shape[1] - unscaled_count, None)
    candidates = np.array([compute() for compute in kernel.build_candidates(points, points)])

    typical_variance = np.median(compute_squared_norm(residuals) + 1e-16)
    candidate_variances = np.diagonal(candidates, axis1=1, axis2=2).mean(axis=1) + 1e-300
    multiplicities = np.where(np.arange(len(candidates)) < JOINT_CANDIDATE_COUNT, 1, dimension)
    weights = typical_variance / candidate_variances / multiplicities
    shared_noise = 1e-6 * typical_variance
    nuggets = 1e-6 * max_nuggets
    if point_count <= dimension + 1:
        # The linear trend leaves no degrees of freedom.
        return replace(kernel, weights=weights), shared_noise + nuggets

    iteration_count = int(
        np.clip(FIT_OPERATION_BUDGET / point_count**3, MIN_FIT_ITERATIONS, MAX_FIT_ITERATIONS)
    )
    for step_size in np.geomspace(FIRST_METRIC_STEP, LAST_METRIC_STEP, iteration_count):
        covariance = np.tensordot(weights, candidates, 1) + np.diag(shared_noise + nuggets)
        contrasts = KrigingSolver(points, covariance).contrasts
        whitened = contrasts @ residuals
        if unscaled_count:
            # Each such output gets its own amplitude, so that a few noisy ones cannot dominate.
            squared_norms = compute_squared_norm(whitened[:, unscaled_columns].T) + 1e-300
            factors = np.sqrt(np.exp(np.log(squared_norms).mean()) / squared_norms)
            residuals[:, unscaled_columns] *= factors
            whitened[:, unscaled_columns] *= factors
        coefficients = contrasts.T @ whitened
        observed = coefficients @ coefficients.T
        expected = contrasts.T @ contrasts
        observed_traces = np.tensordot(candidates, observed, 2)
        expected_traces = np.tensordot(candidates, expected, 2)

        metrics = kernel.metrics.copy()
        for i in range(2):
            normalization = _compute_clipped_ratio(expected_traces[i], observed_traces[i])
            gradient = weights[i] * candidates[i] * (observed * normalization - expected)
            metrics[i] = _update_metric(metrics[i], points, gradient, step_size, is_diagonal=i == 1)
        weights = weights * _compute_update_factor(observed_traces, expected_traces)
        noise_factor = _compute_update_factor(np.trace(observed), np.trace(expected))
        shared_noise = max(shared_noise * noise_factor, 1e-18)
        nugget_factors = _compute_update_factor(np.diag(observed), np.diag(expected))
        nuggets = np.minimum(nuggets * nugget_factors, max_nuggets)
        kernel = replace(kernel, metrics=metrics)
        candidates[:2] = [compute() for compute in kernel.build_candidates(points, points)[:2]]

    # The two squared exponentials are always kept.
    weights[2:] *= weights[2:] * expected_traces[2:] > MIN_DEGREES_OF_FREEDOM
    return replace(kernel, weights=weights), shared_noise + nuggets


def _remove_linear_trend(
    points: Array, targets: Array, unscaled_targets: Array
) -> tuple[Array, int]:
    """Return the residuals of linear fits, and how many of the last columns are unscaled.

    A linear unscaled target is dropped. Its residual is rounding error, which its own amplitude
    would scale up to a signal.
    """
    design = compute_linear_features(points)
    residuals = targets - design @ np.linalg.lstsq(design, targets, 1e-10)[0]
    unscaled = unscaled_targets - design @ np.linalg.lstsq(design, unscaled_targets, 1e-10)[0]
    thresholds = LINEARITY_TOLERANCE**2 * compute_squared_norm(unscaled_targets.T)
    nonlinear = unscaled[:, compute_squared_norm(unscaled.T) > thresholds]
    return np.hstack([residuals, nonlinear]), nonlinear.shape[1]


def _compute_clipped_ratio(numerator: Array, denominator: Array) -> Array:
    """Return numerator / denominator, limited to the range [0.1, 4]."""
    return (numerator / np.maximum(denominator, np.abs(numerator) / 4 + 1e-300)).clip(0.1)


def _compute_update_factor(observed: Array, expected: Array) -> Array:
    return _compute_clipped_ratio(observed, expected) ** UPDATE_EXPONENT


def _update_metric(
    metric: Array, points: Array, exponent_gradient: Array, step_size: float, is_diagonal: bool
) -> Array:
    """Return `metric`, (s, s), after one bounded step of gradient ascent.

    `exponent_gradient`, (N, N), is the gradient of the log marginal likelihood with respect to
    the exponent of the squared exponential. If `is_diagonal`, the columns are only rescaled.
    """
    x = points @ metric / LENGTH_SCALE
    gradient = x.T @ exponent_gradient @ x - (x.T * exponent_gradient.sum(axis=1)) @ x
    if is_diagonal:
        return metric * np.exp(step_size * np.tanh(np.diag(gradient)))
    eigenvalues, eigenvectors = np.linalg.eigh((gradient + gradient.T) / 2)
    return metric @ (eigenvectors * np.exp(step_size * np.tanh(eigenvalues))) @ eigenvectors.T
