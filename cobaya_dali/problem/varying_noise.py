"""Measurements with parameter-dependent noise: Poisson counts, and varying covariances."""

import copy
from typing import Any

import numpy as np
from scipy.special import kl_div

from cobaya_dali import options
from cobaya_dali.errors import InputError
from cobaya_dali.numerics.arrays import Array, compute_squared_norm
from cobaya_dali.problem.measurements import Gaussian, Measurement


class Poisson(Measurement):
    """Poisson noise: chi-square = 2 sum [mu - n + n ln(n / mu)], for expected counts mu.

    Parameters
    ----------
    data : (m,) array
        The counts n. Mock counts need not be integers.
    """

    data: Array

    def __init__(self, data: Any) -> None:
        self.data = options.parse_array(data, "data")
        if self.data.ndim != 1 or (self.data < 0).any():
            raise InputError("Poisson data must be a vector of counts, none of them negative.")
        self._variance = self.data

    def with_noise_at(self, observables: Array) -> Poisson:
        measurement = copy.copy(self)
        measurement._variance = observables
        return measurement

    def whiten(self, difference: Array) -> Array:
        # A bin with zero expected count carries no information about small changes.
        return difference / np.sqrt(np.where(self._variance > 0, self._variance, np.inf))

    def chi2(self, observables: Array) -> Array:
        return 2 * kl_div(self.data, observables).sum(axis=-1)

    def compute_slopes(self, observables: Array, directions: Array) -> Array:
        return directions @ (1 - self.data / np.where(observables > 0, observables, np.inf))


class VaryingGaussian(Measurement):
    """Gaussian noise whose covariance C is predicted together with the mean.

    The observables are m means, followed by either m variances or the flattened m x m matrix C.
    For measured data with residual r, chi-square = r^T C^-1 r + ln det C. For a mock, it is the
    expectation of that over data with the fiducial covariance C0, which adds tr(C^-1 C0), minus
    its value at the fiducial.

    Parameters
    ----------
    mean_count : int
        The number m.
    measured : (m,) array or None
        The measured data.
    mock : array or None
        The fiducial observables, as an alternative to `measured`.
    """

    def __init__(self, mean_count: int, measured: Array | None, mock: Array | None) -> None:
        self._mean_count = mean_count
        self.data = mock
        self._data_vector = measured if mock is None else mock[:mean_count]
        if mock is not None:
            self._set_noise(mock)
            self._mock_cholesky = self._compute_cholesky_factors(mock)

    def _split_observables(self, observables: Array) -> tuple[Array, Array]:
        """Return the means, (..., m), and the diagonal blocks of C, (..., b, k, k).

        A full covariance is one block with k = m. Variances are m blocks with k = 1.
        """
        mean_count = self._mean_count
        noise = observables[..., mean_count:]
        block_size = 1 if noise.shape[-1] == mean_count else mean_count
        blocks = noise.reshape(*noise.shape[:-1], mean_count // block_size, block_size, block_size)
        return observables[..., :mean_count], blocks

    def _compute_cholesky_factors(self, observables: Array) -> Array:
        return np.linalg.cholesky(self._split_observables(observables)[1])

    def _set_noise(self, observables: Array) -> None:
        """Validate the covariance in `observables`, and use it for whitening."""
        means, blocks = self._split_observables(observables)
        # These are constructed only for their validation and its error messages.
        if blocks.shape[-1] == 1:
            Gaussian(means, errors=np.sqrt(blocks.ravel()))
        else:
            Gaussian(means, covariance=blocks[0])
        self._inverse_cholesky = np.linalg.inv(self._compute_cholesky_factors(observables))

    def with_noise_at(self, observables: Array) -> VaryingGaussian:
        measurement = copy.copy(self)
        measurement._set_noise(observables)
        return measurement

    def whiten(self, difference: Array) -> Array:
        """Whiten the changes of both the mean and the covariance.

        The inner product of two results A and B is
        mu_A^T C^-1 mu_B + tr(C^-1 C_A C^-1 C_B) / 2 (Sellentin 2015).
        """
        means, blocks = self._split_observables(difference)
        inverse = self._inverse_cholesky
        rows, columns = np.tril_indices(inverse.shape[-1])
        whitened_blocks = (inverse @ blocks @ inverse.swapaxes(-1, -2))[..., rows, columns]
        whitened_blocks /= np.sqrt(1 + (rows == columns))
        whitened_means = inverse @ means.reshape(*blocks.shape[:-1], 1)
        parts = [part.reshape(*means.shape[:-1], -1) for part in (whitened_means, whitened_blocks)]
        return np.concatenate(parts, axis=-1)

    def chi2(self, observables: Array) -> Array:
        try:
            # A variance that is not finite becomes -1, so that the factorization fails.
            finite_observables = np.where(np.isfinite(observables), observables, -1.0)
            cholesky = self._compute_cholesky_factors(finite_observables)
        except np.linalg.LinAlgError:
            if observables.ndim == 1:
                return np.array(np.inf)
            return np.array([self.chi2(row) for row in observables])
        batch_shape = observables.shape[:-1]
        pivots = np.diagonal(cholesky, axis1=-2, axis2=-1)
        residuals = observables[..., : self._mean_count] - self._data_vector
        columns = residuals.reshape(*cholesky.shape[:-1], 1)
        if self.data is not None:
            # With C0 = L0 L0^T, the squares of the whitened columns of L0 sum to tr(C^-1 C0).
            mock_columns = np.broadcast_to(self._mock_cholesky, cholesky.shape)
            columns = np.concatenate([columns, mock_columns], -1)
            pivots = pivots / np.diagonal(self._mock_cholesky, axis1=-2, axis2=-1) / np.sqrt(np.e)
        whitened = np.linalg.solve(cholesky, columns).reshape(*batch_shape, -1)
        log_determinant = 2 * np.log(pivots).reshape(*batch_shape, -1).sum(axis=-1)
        return compute_squared_norm(whitened) + log_determinant
