"""Noise models, which compare predicted observables with data."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.linalg import lapack

from cobaya_dali import options
from cobaya_dali.errors import InputError
from cobaya_dali.numerics.arrays import (
    SINGULAR_EIGENVALUE,
    Array,
    compute_squared_norm,
    symmetrize_matrix,
)


class Measurement(ABC):
    """Data and their noise model. A subclass must implement `whiten` and `chi2`.

    Both take one vector of m observables, or a batch with shape (k, m).
    """

    #: Whether chi-square is exactly quadratic in the observables.
    is_quadratic = False
    #: The observables that minimize chi-square, (m,), if known.
    data: Array | None = None

    @abstractmethod
    def whiten(self, difference: Array) -> Array:
        """Divide a difference of observables by the fiducial noise: (..., m) -> (..., w)."""

    @abstractmethod
    def chi2(self, observables: Array) -> Array:
        """Return the exact -2 ln L: (..., m) -> (...)."""

    def with_noise_at(self, observables: Array) -> Measurement:
        """Return a measurement that whitens by the noise at `observables`, (m,).

        This is the measurement itself if its noise is constant.
        """
        return self

    def compute_inner_products(self, directions: Array) -> Array:
        """Return u M v for all pairs of `directions`, with M the precision: (k, m) -> (k, k)."""
        whitened = self.whiten(directions)
        return whitened @ whitened.T

    def compute_slopes(self, observables: Array, directions: Array) -> Array:
        """Return the derivative of -ln L at `observables`, (m,), along `directions`, (k, m).

        This default uses central differences, with steps of 0.001 sigma.
        """
        if self.data is not None and np.array_equal(observables, self.data):
            return np.zeros(len(directions))
        norms = np.sqrt(compute_squared_norm(self.whiten(directions)))
        steps = 1e-3 / np.where(norms > 0, norms, 1e-3)
        shifts = directions * steps[:, None]
        return (self.chi2(observables + shifts) - self.chi2(observables - shifts)) / (4 * steps)


class Gaussian(Measurement):
    """Gaussian noise: chi-square = (mu - data)^T C^-1 (mu - data), for observables mu.

    Parameters
    ----------
    data : (m,) array
    errors : number or (m,) array, optional
        Independent standard deviations.
    covariance : (m, m) array, optional
        The matrix C, as an alternative to `errors`.
    overwrite : bool
        Whether to factorize `covariance` in place. It must then be a float array.
    """

    is_quadratic = True
    data: Array
    # The standard deviations if 1-D, or else a (w, m) matrix R with R^T R = C^-1.
    _root: Array

    def __init__(
        self, data: Any, errors: Any = None, covariance: Any = None, *, overwrite: bool = False
    ) -> None:
        self.data = options.parse_array(data, "data")
        observable_count = len(self.data)
        if self.data.ndim != 1:
            raise InputError(f"data must be a vector, but has shape {self.data.shape}.")
        if (errors is None) == (covariance is None):
            raise InputError("Give either errors or covariance, and not both.")
        if errors is not None:
            self._root = _parse_errors(errors, observable_count)
        elif overwrite:
            self._root = _invert_cholesky_factor(np.asarray(covariance), observable_count)
        else:
            matrix = options.parse_array(covariance, "covariance")
            self._root = _invert_cholesky_factor(matrix, observable_count)

    def with_data(self, data: Array) -> Gaussian:
        """Return a copy with the same noise and different `data`, (m,)."""
        measurement = copy.copy(self)
        measurement.data = data
        return measurement

    def whiten(self, difference: Array) -> Array:
        return difference / self._root if self._root.ndim == 1 else difference @ self._root.T

    def chi2(self, observables: Array) -> Array:
        return compute_squared_norm(self.whiten(observables - self.data))

    def compute_slopes(self, observables: Array, directions: Array) -> Array:
        residual = self.whiten(observables - self.data)
        gradient = residual / self._root if self._root.ndim == 1 else residual @ self._root
        return directions @ gradient


class ProjectedGaussian(Gaussian):
    """A Gaussian whose `precision`, (m, m), may be singular, as when an offset is marginalized."""

    def __init__(self, data: Array, precision: Array) -> None:
        eigenvalues, eigenvectors = np.linalg.eigh((precision + precision.T) / 2)
        nonzero = eigenvalues > 1e-11 * eigenvalues[-1]
        self.data = data
        self._root = (eigenvectors[:, nonzero] * np.sqrt(eigenvalues[nonzero])).T


class IndependentMeasurements(Measurement):
    """Independent measurements with known data, whose observables are concatenated."""

    def __init__(self, parts: Sequence[Measurement]) -> None:
        data_vectors = [np.asarray(part.data) for part in parts]
        self.parts = parts
        self.data = np.concatenate(data_vectors)
        self.sizes = [len(vector) for vector in data_vectors]

    def _split_by_part(self, values: Array) -> Iterator[tuple[Measurement, Array]]:
        return zip(self.parts, np.split(values, np.cumsum(self.sizes)[:-1], axis=-1))

    def whiten(self, difference: Array) -> Array:
        whitened = [part.whiten(segment) for part, segment in self._split_by_part(difference)]
        return np.concatenate(whitened, axis=-1)

    def chi2(self, observables: Array) -> Array:
        part_chi2 = [part.chi2(segment) for part, segment in self._split_by_part(observables)]
        return np.sum(part_chi2, axis=0)


class SumOfSquares(Measurement):
    """chi-square = sum_i signs_i x_i^2 + y, for observables (x, y) that are already whitened."""

    is_quadratic = True

    def __init__(self, signs: Array) -> None:
        self.signs = np.append(signs, 0.0)

    def whiten(self, difference: Array) -> Array:
        return difference[..., :-1]

    def compute_inner_products(self, directions: Array) -> Array:
        return (directions * self.signs) @ directions.T

    def chi2(self, observables: Array) -> Array:
        return (observables * observables).dot(self.signs) + observables.T[-1]

    def compute_slopes(self, observables: Array, directions: Array) -> Array:
        return directions @ (observables * self.signs) + directions[:, -1] / 2


class LogpOnly(Measurement):
    """A likelihood that provides no residuals. Its single observable is chi-square itself."""

    is_quadratic = True

    def whiten(self, difference: Array) -> Array:
        return difference[..., :0]

    def chi2(self, observables: Array) -> Array:
        return observables[..., 0]

    def compute_slopes(self, observables: Array, directions: Array) -> Array:
        return directions[:, 0] / 2


def _parse_errors(errors: Any, observable_count: int) -> Array:
    """Return positive standard deviations, with shape (1,) or (observable_count,)."""
    std = options.parse_array(errors, "errors")
    if std.shape not in {(1,), (observable_count,)}:
        raise InputError(
            f"errors has {std.size} entries, but there are {observable_count} observables."
        )
    if (std <= 0).any():
        raise InputError(f"errors must be positive, but entry {(std <= 0).argmax() + 1} is not.")
    return std


def _invert_cholesky_factor(covariance: Array, observable_count: int) -> Array:
    """Validate `covariance` = L L^T, and return L^-1, which overwrites it."""
    symmetrize_matrix(covariance, "covariance")
    if len(covariance) != observable_count:
        raise InputError(
            f"covariance has {len(covariance)} rows, but there are {observable_count} observables."
        )
    covariance.flat[:: observable_count + 1] *= 1 + SINGULAR_EIGENVALUE
    # LAPACK works in place on the transpose, whose columns are contiguous.
    cholesky_factor, error_code = lapack.dpotrf(covariance.T, overwrite_a=True)
    if error_code:
        raise InputError(
            "covariance is not positive definite. Look for repeated observables, a correlation "
            "beyond one, or entries rounded too far."
        )
    return lapack.dtrtri(cholesky_factor, overwrite_c=True)[0].T
