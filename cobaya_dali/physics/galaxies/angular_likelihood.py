"""The likelihood of the angular spectra of n fields, on l nodes of a sum over multipoles.

The m = l p observables are the p = n (n + 1) / 2 entries in the lower triangle of the fields'
spectra at each node, without noise. If there is a CMB lensing map, it is the first field. Its
auto-spectrum is then counted by the CMB likelihood, and this one is conditional on it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cobaya_dali.numerics.arrays import Array, compute_squared_norm
from cobaya_dali.physics.wishart import (
    CorrelatedModes,
    compute_chi2_per_mode,
    compute_entry_weights,
    compute_whitening_matrix,
    replace_invalid_chi2,
)
from cobaya_dali.problem.measurements import Measurement

# The super-sample covariance is ignored in directions whose variance it raises by a smaller
# fraction than this, which changes an error by under 0.5%.
MIN_EXCESS_VARIANCE = 0.01


def pack_spectra(spectra: Array) -> Array:
    """Convert symmetric matrices of spectra, (..., l, n, n), to observables, (..., m)."""
    *batch_shape, _, field_count, _ = spectra.shape
    triangle_indices = np.flatnonzero(np.tri(field_count, dtype=bool))
    flat_matrices = spectra.reshape(*spectra.shape[:-2], -1)
    return flat_matrices.take(triangle_indices, axis=-1).reshape(*batch_shape, -1)


def unpack_spectra(observables: Array, field_count: int) -> Array:
    """Convert observables, (..., m), to symmetric matrices of spectra, (..., l, n, n)."""
    pair_count = field_count * (field_count + 1) // 2
    triangles = observables.reshape(*observables.shape[:-1], -1, pair_count)
    return triangles.take(_build_packed_indices(field_count), -1)


def _build_packed_indices(size: int) -> Array:
    """Return the index of each entry of a symmetric matrix in its packed lower triangle."""
    indices = np.zeros((size, size), dtype=int)
    indices[np.tril_indices(size)] = np.arange(size * (size + 1) // 2)
    return np.maximum(indices, indices.T)


def _compute_masked_whitening_matrix(covariance: Array, mask: Array) -> Array:
    """Whiten the rows in `mask`, (l, n), of each covariance. Other rows and columns are zero."""
    pair_mask = mask[:, None] & mask[..., None]
    masked_covariance = np.where(pair_mask, covariance, np.eye(mask.shape[1]))
    return compute_whitening_matrix(masked_covariance) * pair_mask


@dataclass(frozen=True)
class Footprint:
    """A region of the sky on which one set of fields is observed.

    Attributes
    ----------
    mode_counts : (l,) array
        The number of modes in the region that each node represents.
    field_mask : (l, n) bool array
        The fields that are measured at each node.
    is_conditional : bool
        Whether another likelihood counts the first field's auto-spectrum.
    """

    mode_counts: Array
    field_mask: Array
    is_conditional: bool


class WishartTerm:
    """The exact likelihood of all spectra on one footprint.

    `total_spectra`, (l, n, n), are the fiducial spectra with noise.
    """

    def __init__(self, total_spectra: Array, footprint: Footprint) -> None:
        node_count, _, field_count = total_spectra.shape
        self._footprint = footprint
        self._whitening = _compute_masked_whitening_matrix(total_spectra, footprint.field_mask)
        self._whitening_transpose = self._whitening.swapaxes(1, 2).copy()
        self._packed_indices = _build_packed_indices(field_count)
        rows, columns = np.tril_indices(field_count)
        is_counted = footprint.field_mask[:, rows] & footprint.field_mask[:, columns]
        is_counted[:, 0] &= not footprint.is_conditional
        node_offsets = field_count * field_count * np.arange(node_count)[:, None]
        self._flat_indices = (node_offsets + field_count * rows + columns)[is_counted]
        self._weights = compute_entry_weights(footprint.mode_counts, rows, columns)[is_counted]

    def _compute_relative_change(self, difference: Array) -> Array:
        """Return W dC W^T, (..., l, n, n), where W whitens the fiducial spectra."""
        matrices = difference.take(self._packed_indices, axis=-1)
        return self._whitening @ matrices @ self._whitening_transpose

    def _select_weighted_entries(self, relative_change: Array) -> Array:
        flattened = relative_change.reshape(*relative_change.shape[:-3], -1)
        return flattened.take(self._flat_indices, axis=-1) * self._weights

    def whiten(self, difference: Array) -> Array:
        """Convert differences of spectra, (..., l, p), to standard deviations, (..., w)."""
        return self._select_weighted_entries(self._compute_relative_change(difference))

    def compute_chi2_and_residuals(self, difference: Array) -> tuple[Array, Array]:
        """Return the exact chi-square of a `difference` from the data, and its whitened form."""
        relative_change = self._compute_relative_change(difference)
        chi2_per_mode = compute_chi2_per_mode(relative_change)
        if self._footprint.is_conditional:
            chi2_per_mode -= compute_chi2_per_mode(relative_change[..., :1, :1])
        chi2 = chi2_per_mode @ self._footprint.mode_counts
        return chi2, self._select_weighted_entries(relative_change)


class GaussianTerm:
    """The Gaussian likelihood of the spectra in `spectrum_mask`, (n, n), on one footprint.

    By Wick's theorem, Cov(C_ab, C_cd) = (C_ac C_bd + C_ad C_bc) / modes, where C is
    `total_spectra`, (l, n, n), the fiducial spectra with noise.
    """

    def __init__(self, total_spectra: Array, footprint: Footprint, spectrum_mask: Array) -> None:
        rows, columns = np.nonzero(np.tril(spectrum_mask))
        self._packed_indices = _build_packed_indices(len(spectrum_mask))[rows, columns]
        a = rows[:, None]
        b = columns[:, None]
        direct_term = total_spectra[:, a, rows] * total_spectra[:, b, columns]
        exchange_term = total_spectra[:, a, columns] * total_spectra[:, b, rows]
        covariance = (direct_term + exchange_term) / footprint.mode_counts[:, None, None]
        self._is_counted = footprint.field_mask[:, rows] & footprint.field_mask[:, columns]
        self._whitening = _compute_masked_whitening_matrix(covariance, self._is_counted)
        # The whitening is triangular, so dropping the first residual conditions on that spectrum.
        self._is_counted[:, 0] &= not footprint.is_conditional

    def whiten(self, difference: Array) -> Array:
        """Convert differences of spectra, (..., l, p), to standard deviations, (..., w)."""
        whitened = self._whitening @ difference.take(self._packed_indices, axis=-1)[..., None]
        return whitened[..., self._is_counted, 0]

    def compute_chi2_and_residuals(self, difference: Array) -> tuple[Array, Array]:
        """Return the chi-square of a `difference` from the data, and its whitened form."""
        residuals = self.whiten(difference)
        return compute_squared_norm(residuals), residuals


class AngularSpectra(Measurement):
    """Mock angular spectra on one or two footprints.

    Parameters
    ----------
    mock : (m,) array
        The fiducial observables, which are the data.
    noise : (l, n) array
        The noise spectrum of each field at each node.
    spectrum_mask : (n, n) bool array or None
        The spectra of a Gaussian likelihood. None selects the exact likelihood of all spectra.
    super_sample_shifts : (c, m) array or None
        Independent one-sigma changes of the observables, whose covariance is added.
    """

    data: Array

    def __init__(
        self,
        mock: Array,
        noise: Array,
        footprints: Sequence[Footprint],
        spectrum_mask: Array | None,
        super_sample_shifts: Array | None,
    ) -> None:
        self.data = mock
        self.noise = noise
        self.is_quadratic = spectrum_mask is not None
        field_count = noise.shape[1]
        total_spectra = unpack_spectra(mock, field_count) + noise[:, None] * np.eye(field_count)
        self._terms = [
            WishartTerm(total_spectra, footprint)
            if spectrum_mask is None
            else GaussianTerm(total_spectra, footprint, spectrum_mask)
            for footprint in footprints
        ]
        self._correlated_modes: CorrelatedModes | None = None
        if super_sample_shifts is not None:
            self._correlated_modes = _find_correlated_modes(self.whiten(super_sample_shifts))

    def _split_by_node(self, difference: Array) -> Array:
        """Reshape (..., m) to (..., l, p)."""
        return difference.reshape(*difference.shape[:-1], len(self.noise), -1)

    def whiten(self, difference: Array) -> Array:
        node_differences = self._split_by_node(difference)
        whitened = np.concatenate([term.whiten(node_differences) for term in self._terms], -1)
        if self._correlated_modes is None:
            return whitened
        return self._correlated_modes.whiten(whitened)

    def chi2(self, observables: Array) -> Array:
        node_differences = self._split_by_node(observables - self.data)
        with np.errstate(invalid="ignore", divide="ignore"):
            results = [term.compute_chi2_and_residuals(node_differences) for term in self._terms]
        term_chi2, term_residuals = zip(*results)
        total_chi2 = replace_invalid_chi2(sum(term_chi2))
        if self._correlated_modes is None:
            return total_chi2
        residuals = np.concatenate(term_residuals, axis=-1)
        components = residuals @ self._correlated_modes.directions.T
        return total_chi2 * self._correlated_modes.compute_chi2_factor(residuals, components)


def _find_correlated_modes(whitened_shifts: Array) -> CorrelatedModes:
    """Diagonalize the covariance 1 + S^T S, where S is `whitened_shifts`, (c, w)."""
    excess_variances, eigenvectors = np.linalg.eigh(whitened_shifts @ whitened_shifts.T)
    is_kept = excess_variances > MIN_EXCESS_VARIANCE
    coefficients = eigenvectors[:, is_kept] / np.sqrt(excess_variances[is_kept])
    return CorrelatedModes(coefficients.T @ whitened_shifts, 1 + excess_variances[is_kept])
