"""The sparse Gaussian process of the likelihood surrogate, for many points and parameters.

With u a point whitened by the posterior, and y the point standardized by the marginal widths,

    k = sum_d a_d (u.u' / n)^d + (b + c u.u' / n) exp(-|l (y - y')|^2 / 2).

The polynomials follow the posterior's degeneracies, and the inverse lengths l select the few
parameters in which the likelihoods are strongly nonlinear (Rasmussen & Williams 2006, chapter 5).
The term in c models a chi-square, in which that nonlinearity multiplies a linear residual.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve, lapack, solve_triangular
from scipy.optimize import minimize

from cobaya_dali.numerics.arrays import Array, compute_squared_norm

# The degree of the polynomial kernel: that of a chi-square whose residuals are quadratic.
POLYNOMIAL_DEGREE = 4
# The log hyperparameters start with the ln a_d. This is the index of ln b.
LOCAL_AMPLITUDE_INDEX = POLYNOMIAL_DEGREE + 1
# The index of ln c.
CROSS_AMPLITUDE_INDEX = POLYNOMIAL_DEGREE + 2
# The index of the log noise variance.
NOISE_INDEX = POLYNOMIAL_DEGREE + 3
# The index of the first ln l.
FIRST_LENGTH_INDEX = POLYNOMIAL_DEGREE + 4
# Empirical: the minimum size of the subset on which the hyperparameters are tuned. A subset is
# used since each iteration is O(N^3).
MIN_TUNING_POINTS = 260
# Empirical: the size of that subset per polynomial term that the targets are known to have.
TUNING_POINTS_PER_TERM = 3
# Cost limit on the size of that subset.
MAX_TUNING_POINTS = 900
# Cost limit on the iterations and function evaluations of the tuning.
MAX_TUNING_ITERATIONS = 20
# Cost limit on the kernel centers, to which the time of a prediction is proportional.
MAX_CENTERS = 1200
# Empirical: a point is no center if its variance given the centers is below this fraction of its
# noise variance.
REDUNDANT_VARIANCE_FRACTION = 0.3
# Rounding makes a covariance matrix indefinite at about this fraction of its diagonal.
JITTER = 1e-12
# The bounds of ln a_d, ln b, ln c and the log noise variance, for targets of unit variance.
LOG_AMPLITUDE_BOUNDS = (-30.0, 12.0)
# The bounds of each ln l.
LOG_INVERSE_LENGTH_BOUNDS = (-7.0, 1.5)


@dataclass(frozen=True)
class SparseGaussianProcess:
    """A regression of t targets on kernels centered at M of the training points.

    Attributes
    ----------
    whitened_centers, standardized_centers : (M, n) arrays
        The centers, as u and as y.
    log_hyperparameters : (FIRST_LENGTH_INDEX + n,) array
        The logarithms of the a_d, b, c, the noise variance and l.
    offset : (t,) array
        The constant prior mean.
    coefficients : (M, t) array
    """

    whitened_centers: Array
    standardized_centers: Array
    log_hyperparameters: Array
    offset: Array
    coefficients: Array

    @classmethod
    def from_training_data(
        cls,
        whitened: Array,
        standardized: Array,
        targets: Array,
        nuggets: Array,
        previous_hyperparameters: Array | None,
        term_count: int,
    ) -> SparseGaussianProcess:
        """Tune the kernel, select the centers and fit their coefficients.

        Parameters
        ----------
        whitened, standardized : (N, n) arrays
            The training points, as u and as y.
        targets : (N, t) array
            In units in which the errors of all columns matter equally.
        nuggets : (N,) array
            The additional noise variance of each point.
        previous_hyperparameters : array or None
            The `log_hyperparameters` of an earlier fit, near which the tuning starts.
        term_count : int
            The number of polynomial terms that the targets are known to have.
        """
        offset = np.median(targets, axis=0)
        centered = targets - offset
        variance = max(float(np.median(compute_squared_norm(centered))), 1e-12)
        nuggets = nuggets / variance
        log_hyperparameters = _tune_hyperparameters(
            whitened,
            standardized,
            centered / np.sqrt(variance),
            nuggets,
            previous_hyperparameters,
            term_count,
        )
        covariance = _compute_kernel(
            log_hyperparameters, whitened, standardized, whitened, standardized
        )
        scale = _compute_noise_variances(log_hyperparameters, covariance, nuggets) ** -0.5
        covariance *= np.outer(scale, scale)

        # Pivoted Cholesky selects the points of largest variance relative to their noise. The
        # kernels at those centers are then fitted to all points (the subset of regressors).
        factor, pivots, rank, _ = lapack.dpstrf(
            covariance.T, REDUNDANT_VARIANCE_FRACTION, overwrite_a=True
        )
        order = pivots - 1
        center_count = min(max(rank, 1), MAX_CENTERS)
        centers = order[:center_count]
        features = np.triu(factor[:center_count])
        normal_factor = cho_factor(features @ features.T + np.eye(center_count), check_finite=False)
        weights = cho_solve(normal_factor, features @ (scale[:, None] * centered)[order])
        coefficients = scale[centers, None] * solve_triangular(features[:, :center_count], weights)
        return cls(
            whitened[centers], standardized[centers], log_hyperparameters, offset, coefficients
        )

    def __call__(self, whitened: Array, standardized: Array) -> Array:
        """Predict the targets, (k, t), at points that are given as both u and y, each (k, n)."""
        cross_covariance = _compute_kernel(
            self.log_hyperparameters,
            whitened,
            standardized,
            self.whitened_centers,
            self.standardized_centers,
        )
        return self.offset + cross_covariance @ self.coefficients


def _tune_hyperparameters(
    whitened: Array,
    standardized: Array,
    targets: Array,
    nuggets: Array,
    previous_hyperparameters: Array | None,
    term_count: int,
) -> Array:
    """Maximize the marginal likelihood of a subset of `targets`, normalized to unit variance."""
    point_count, dimension = whitened.shape
    subset_size = int(
        np.clip(TUNING_POINTS_PER_TERM * term_count, MIN_TUNING_POINTS, MAX_TUNING_POINTS)
    )
    rows = np.random.default_rng(0).permutation(point_count)[:subset_size]
    initial = _get_initial_hyperparameters(dimension)
    if previous_hyperparameters is not None:
        initial = (3 * previous_hyperparameters + initial) / 4
    scatter = targets[rows] @ targets[rows].T
    bounds = [LOG_AMPLITUDE_BOUNDS] * FIRST_LENGTH_INDEX + [LOG_INVERSE_LENGTH_BOUNDS] * dimension
    solution = minimize(
        _compute_fit_objective,
        initial,
        (whitened[rows], standardized[rows], scatter, nuggets[rows]),
        method="L-BFGS-B",
        jac=True,
        bounds=bounds,
        options={"maxfun": MAX_TUNING_ITERATIONS, "maxiter": MAX_TUNING_ITERATIONS},
    )
    return solution.x


def _get_initial_hyperparameters(dimension: int) -> Array:
    log_amplitudes = np.log([1, 1, 0.1, 1e-3, 1e-5, 0.1, 0.03, 1e-5])
    log_inverse_lengths = np.full(dimension, np.log(0.3 / np.sqrt(dimension)))
    return np.concatenate([log_amplitudes, log_inverse_lengths])


def _compute_noise_variances(
    log_hyperparameters: Array, covariance: Array, nuggets: Array
) -> Array:
    """Return the sum of the shared noise, the nugget and the jitter at each point, (N,)."""
    jitter = JITTER * len(nuggets) ** 0.5 * np.diag(covariance)
    return np.exp(log_hyperparameters[NOISE_INDEX]) + nuggets + jitter


def _compute_squared_exponential(log_hyperparameters: Array, y: Array, other_y: Array) -> Array:
    """Return exp(-|l (y - y')|^2 / 2), with shape (len(y), len(other_y))."""
    inverse_lengths = np.exp(log_hyperparameters[FIRST_LENGTH_INDEX:])
    first = y * inverse_lengths
    second = other_y * inverse_lengths
    exponent = first @ second.T
    exponent -= compute_squared_norm(first)[:, None] / 2
    exponent -= compute_squared_norm(second) / 2
    # The floor avoids underflow, which is slow.
    return np.exp(exponent.clip(-100, out=exponent), out=exponent)


def _compute_kernel(
    log_hyperparameters: Array, u: Array, y: Array, other_u: Array, other_y: Array
) -> Array:
    """Return the kernel of the module docstring, with shape (len(u), len(other_u))."""
    amplitudes = np.exp(log_hyperparameters[: POLYNOMIAL_DEGREE + 1])
    dot_products = u @ (other_u.T / u.shape[1])
    # Horner's scheme, in place.
    covariance = amplitudes[-1] * dot_products
    for amplitude in amplitudes[-2:0:-1]:
        covariance += amplitude
        covariance *= dot_products
    covariance += amplitudes[0]
    # The local term reuses the memory of the dot products.
    local_term = dot_products
    local_term *= np.exp(log_hyperparameters[CROSS_AMPLITUDE_INDEX])
    local_term += np.exp(log_hyperparameters[LOCAL_AMPLITUDE_INDEX])
    local_term *= _compute_squared_exponential(log_hyperparameters, y, other_y)
    covariance += local_term
    return covariance


def _compute_fit_objective(
    log_hyperparameters: Array, u: Array, y: Array, scatter: Array, nuggets: Array
) -> tuple[float, Array]:
    """Return -2 ln marginal likelihood per point, and its gradient in `log_hyperparameters`.

    With covariance K and `scatter` S = targets @ targets.T, it is (ln det K + tr K^-1 S) / N.
    """
    point_count, dimension = u.shape
    covariance = _compute_kernel(log_hyperparameters, u, y, u, y)
    noise_variances = _compute_noise_variances(log_hyperparameters, covariance, nuggets)
    covariance.flat[:: point_count + 1] += noise_variances
    cholesky_factor, error_code = lapack.dpotrf(covariance, lower=True)
    if error_code:
        return 1e10, np.zeros(len(log_hyperparameters))
    inverse_factor = lapack.dtrtri(cholesky_factor, lower=True)[0]
    precision = inverse_factor.T @ inverse_factor
    weighted_scatter = precision @ scatter
    objective = 2 * np.log(np.diag(cholesky_factor)).sum() + np.trace(weighted_scatter)

    # Each derivative is the sum of covariance_gradient * dK / d(log hyperparameter).
    covariance_gradient = precision - weighted_scatter @ precision
    dot_products = u @ u.T / dimension
    polynomial_terms = covariance_gradient.copy()
    derivatives = []
    for log_amplitude in log_hyperparameters[: POLYNOMIAL_DEGREE + 1]:
        derivatives.append(np.exp(log_amplitude) * polynomial_terms.sum())
        polynomial_terms *= dot_products
    log_b = log_hyperparameters[LOCAL_AMPLITUDE_INDEX]
    log_c = log_hyperparameters[CROSS_AMPLITUDE_INDEX]
    b_terms = (
        np.exp(log_b)
        * covariance_gradient
        * _compute_squared_exponential(log_hyperparameters, y, y)
    )
    c_terms = np.exp(log_c - log_b) * b_terms * dot_products
    noise_derivative = np.exp(log_hyperparameters[NOISE_INDEX]) * np.trace(covariance_gradient)
    derivatives += [b_terms.sum(), c_terms.sum(), noise_derivative]
    local_terms = b_terms + c_terms
    x = y * np.exp(log_hyperparameters[FIRST_LENGTH_INDEX:])
    weighted_offsets = local_terms @ x - local_terms.sum(axis=1)[:, None] * x
    length_derivatives = 2 * np.einsum("ka,ka->a", x, weighted_offsets)
    return objective / point_count, np.concatenate([derivatives, length_derivatives]) / point_count
