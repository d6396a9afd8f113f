"""The Wishart likelihood of the spectra of several maps, shared by the CMB and galaxy mocks.

With D the data's covariance of k maps and C the model's, each mode adds

    tr(D C^-1) - ln det(D C^-1) - k

to chi-square. These functions work in the whitened basis, in which D is the identity.
"""

from dataclasses import dataclass

import numpy as np

from cobaya_dali.numerics.arrays import Array, compute_squared_norm

# Below this Frobenius norm of C - 1, the fourth-order series has a relative error of 10^-5.
MAX_SERIES_NORM = 0.02
# Empirical: rounding errors cannot make chi-square more negative than this.
MIN_VALID_CHI2 = -1e-6


def compute_whitening_matrix(covariance: Array) -> Array:
    """Return the lower-triangular W with W D W^T = 1, for each matrix D of shape (..., k, k).

    Raises LinAlgError if any D is not positive definite.
    """
    inverse_std = np.diagonal(covariance, axis1=-2, axis2=-1).clip(1e-300) ** -0.5
    correlation = covariance * inverse_std[..., None, :] * inverse_std[..., None]
    return np.linalg.inv(np.linalg.cholesky(correlation)) * inverse_std[..., None, :]


def compute_entry_weights(mode_counts: Array, rows: Array, columns: Array) -> Array:
    """Return the inverse standard deviations of entries of a whitened sample covariance.

    Entry (i, j) has the variance (1 + delta_ij) / mode_count. `mode_counts` has shape
    (band_count,), `rows` and `columns` (entry_count,), and the result (band_count, entry_count).
    """
    return np.sqrt(mode_counts[:, None] / (1 + (rows == columns)))


def compute_chi2_per_mode(deviation: Array) -> Array:
    """Return one mode's chi-square for C = 1 + `deviation`.

    The shapes are (..., band_count, k, k) -> (..., band_count). The result is NaN where C is not
    positive definite. A small deviation X uses tr(X^2 / 2 - 2 X^3 / 3 + 3 X^4 / 4).
    """
    square = deviation @ deviation
    second_trace = np.einsum("...ab,...ab->...", deviation, deviation)
    third_trace = np.einsum("...ab,...ab->...", deviation, square)
    fourth_trace = np.einsum("...ab,...ab->...", square, square)
    chi2 = second_trace / 2 - 2 * third_trace / 3 + 3 * fourth_trace / 4
    is_large = second_trace > MAX_SERIES_NORM**2
    if is_large.any():
        eigenvalues = np.linalg.eigvalsh(deviation[is_large].clip(-1e100, 1e100))
        chi2[is_large] = (np.log1p(eigenvalues) - eigenvalues / (1 + eigenvalues)).sum(axis=-1)
    return chi2


def replace_invalid_chi2(chi2: Array | float) -> Array:
    """Replace NaN and negative values, which mean that C is not positive definite, by infinity."""
    return np.where(chi2 > MIN_VALID_CHI2, chi2, np.inf)


@dataclass(frozen=True)
class CorrelatedModes:
    """A low-rank, non-Gaussian correction to the covariance of whitened spectra.

    Chi-square is multiplied by the factor by which the correction changes its quadratic form. It
    then has the full covariance near the fiducial, and keeps its exact shape at low multipoles.

    Attributes
    ----------
    directions : (rank, whitened_size) array
        Orthonormal directions in the space that is white under the Gaussian covariance.
    variances : (rank,) array
        The variance along each direction. It is 1 along all others.
    """

    directions: Array
    variances: Array

    def whiten(self, whitened: Array) -> Array:
        """Apply the correction to vectors, (..., whitened_size), that are white without it."""
        corrections = whitened @ self.directions.T * (self.variances**-0.5 - 1)
        return whitened + corrections @ self.directions

    def compute_chi2_factor(self, whitened: Array, projections: Array) -> Array:
        """Return the ratio of the corrected to the Gaussian quadratic form of `whitened`.

        `projections`, (..., rank), are the components of `whitened` along `directions`.
        """
        correction = projections**2 @ (1 / self.variances - 1)
        return 1 + correction / (compute_squared_norm(whitened) + 1e-300)
