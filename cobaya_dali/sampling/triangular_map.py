"""A quadratic triangular map that makes thin, curved degeneracies nearly Gaussian."""

import numpy as np

from cobaya_dali.numerics.arrays import Array
from cobaya_dali.numerics.monomials import get_monomial_basis

# Cost limit on the leading coordinates that may enter the quadratics.
MAX_PREDICTORS = 20


class TriangularMap:
    """The map v_i = y_i - q_i(y_1, ..., y_{i-1}), whose Jacobian is constant.

    Parameters
    ----------
    points : (k, n) array
        The points u to which the quadratics q_i are fitted by least squares.
    directions : (n, n) array
        The coordinates y are the projections of u on these rows, whitened in this order.

    Attributes
    ----------
    log_volume : float
        ln sqrt(det covariance) of the transformed points, in the units of u.
    log_jacobian : float
        ln |dv / du|.
    """

    def __init__(self, points: Array, directions: Array) -> None:
        self._predictor_count = min(points.shape[1] - 1, MAX_PREDICTORS)
        self._mean = points.mean(axis=0)
        cholesky_factor = _compute_covariance_factor(points @ directions.T)
        self._matrix = np.linalg.solve(cholesky_factor, directions)
        self._inverse_matrix = np.linalg.inv(self._matrix)
        self.log_jacobian = np.linalg.slogdet(self._matrix)[1]
        self._linear, self._quadratic = self._fit_quadratics((points - self._mean) @ self._matrix.T)
        transformed_factor = _compute_covariance_factor(self.transform(points))
        self.log_volume = np.linalg.slogdet(self._inverse_matrix @ transformed_factor)[1]

    @classmethod
    def from_best_ordering(cls, points: Array, parameter_axes: Array) -> TriangularMap:
        """Fit three orderings of the coordinates, and return the map of smallest `log_volume`.

        `points`, (k, n), are whitened at the mode. `points @ parameter_axes.T` are the parameters,
        each in its standard deviation at the mode.
        """
        dimension = len(parameter_axes)
        width_inflation = (points @ parameter_axes.T).std(axis=0)
        whitening = np.linalg.inv(_compute_covariance_factor(points))
        whitened = (points - points.mean(axis=0)) @ whitening.T
        squares = get_monomial_basis(dimension, 2).compute_products(whitened)[:, dimension:]
        squares = squares - squares.mean(axis=0)
        cross_products = squares.T @ whitened
        coefficients = np.linalg.solve(_add_ridge(squares.T @ squares), cross_products)
        explained_scatter = cross_products.T @ coefficients
        orderings = [
            # The parameters, starting with the narrowest relative to its width at the mode.
            parameter_axes[np.argsort(width_inflation)],
            # The principal axes of the correlation matrix at the mode, longest first.
            _compute_eigenvectors(parameter_axes @ parameter_axes.T)[::-1] @ parameter_axes,
            # The directions that quadratic terms explain least come first.
            _compute_eigenvectors(explained_scatter) @ whitening,
        ]
        candidates = (cls(points, directions) for directions in orderings)
        return min(candidates, key=lambda candidate: candidate.log_volume)

    def _fit_quadratics(self, y: Array) -> tuple[Array, Array]:
        """Return the coefficients of all q_i, from `y`, (k, n).

        In q_i, linear[j, i] multiplies y_j and quadratic[j, i, a] multiplies y_a y_j, for a <= j.
        """
        dimension = y.shape[1]
        predictor_count = self._predictor_count
        basis = get_monomial_basis(predictor_count, 2)
        design = np.hstack([np.ones((len(y), 1)), basis.compute_products(y[:, :predictor_count])])
        gram = _add_ridge(design.T @ design)
        cross_products = design.T @ y
        highest_factors = np.array([-1] + [max(term) for term in basis.terms])
        coefficients = np.zeros((len(gram), dimension))
        for i in range(1, dimension):
            terms = np.flatnonzero(highest_factors < i)
            coefficients[terms, i] = np.linalg.solve(
                gram[np.ix_(terms, terms)], cross_products[terms, i]
            )
        quadratic = np.zeros((predictor_count, dimension, predictor_count))
        for (a, j), row in zip(basis.terms[predictor_count:], coefficients[1 + predictor_count :]):
            quadratic[j, :, a] = row
        return coefficients[1 : 1 + predictor_count], quadratic

    def transform(self, points: Array) -> Array:
        """Map u to v: (k, n) -> (k, n)."""
        y = self._matrix @ (points - self._mean).T
        v = y.copy()
        for j in range(self._predictor_count):
            v[j + 1 :] -= self._sum_terms(y, j)
        return v.T

    def inverse_transform(self, points: Array) -> Array:
        """Map v to u: (k, n) -> (k, n)."""
        y = points.T.copy()
        for j in range(self._predictor_count):
            y[j + 1 :] += self._sum_terms(y, j)
        return self._mean + y.T @ self._inverse_matrix.T

    def _sum_terms(self, y: Array, j: int) -> Array:
        """Sum the terms of each q_i, i > j, whose last factor is y_j: (n, k) -> (n - j - 1, k)."""
        quadratic = self._quadratic[j, j + 1 :, : j + 1]
        linear = self._linear[j, j + 1 :, None]
        return (quadratic @ y[: j + 1] + linear) * y[j]


def _compute_covariance_factor(points: Array) -> Array:
    """Return the lower Cholesky factor of the covariance of `points`, (k, n)."""
    return np.linalg.cholesky(_add_ridge(np.cov(points.T)))


def _compute_eigenvectors(matrix: Array) -> Array:
    """Return the eigenvectors as rows, by increasing eigenvalue.

    Their signs are fixed, so that rounding errors cannot flip them and change the draws.
    """
    eigenvectors = np.linalg.eigh(matrix)[1]
    reference_direction = np.sqrt(np.arange(1, len(matrix) + 1))
    return (eigenvectors * np.sign(reference_direction @ eigenvectors)).T


def _add_ridge(gram: Array) -> Array:
    return gram + np.diag(1e-10 * np.diag(gram) + 1e-12)
