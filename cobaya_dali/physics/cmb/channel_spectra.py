"""The Wishart likelihood of all auto- and cross-spectra of several channels, in bands.

In the shapes below, n is the number of channels. A map is one field (T, E, B or the lensing
potential) in one channel.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from cobaya_dali.errors import InputError
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.physics import wishart
from cobaya_dali.physics.bands import Bands, EllRanges
from cobaya_dali.physics.cmb.instrument import LENSING_CONVENTIONS
from cobaya_dali.physics.cmb.spectra import (
    CORRELATED_SPECTRA,
    SPECTRUM_NAMES,
    CMBSpectra,
    SpectrumLayout,
)


def group_bands(bands: Bands, ell_ranges: EllRanges) -> list[tuple[tuple[str, ...], Array]]:
    """Return (spectrum names, band indices) for each set of spectra that share a covariance.

    Raises InputError if a spectrum has no band, or if a band has TE without TT or EE.
    """
    band_masks = {
        name: bands.is_within(*ell_ranges[name]) for name in SPECTRUM_NAMES if name in ell_ranges
    }
    for name, mask in band_masks.items():
        if not mask.any():
            raise InputError(f"bin_edges: no band lies wholly inside ell_ranges.{name}.")
    correlated_names = [name for name in CORRELATED_SPECTRA if name in band_masks]
    names_by_band = [
        tuple(name for name in correlated_names if band_masks[name][index])
        for index in range(len(bands))
    ]
    if ("te",) in names_by_band:
        raise InputError("ell_ranges: with channels or bands, te needs tt or ee at the same l.")
    groups = [
        (names, np.flatnonzero([band_names == names for band_names in names_by_band]))
        for names in dict.fromkeys(filter(None, names_by_band))
    ]
    for name in ("bb", "pp"):
        if name in band_masks:
            groups.append(((name,), np.flatnonzero(band_masks[name])))
    return groups


def _compute_band_weight(name: str, ell: Array) -> Array | float:
    """Return the factor that multiplies C_l before it is averaged over a band.

    The potential falls too steeply for a flat average, so it is converted to the convergence.
    """
    return LENSING_CONVENTIONS["convergence"](1.0 * ell) if name == "pp" else 1.0


class ChannelSpectra(CMBSpectra):
    """Mock spectra of n channels, in bands.

    The observables are the spectra of `layout`, followed by the channel terms: what each pair of
    channels measures in excess of the CMB, with shape (len(channel_term_names), band_count, n, n).

    Parameters
    ----------
    channel_noise : mapping
        N_l of each auto-spectrum, with shape (n, lmax + 1).
    channel_term_names : tuple
        The spectra that have channel terms.
    compute_foregrounds : callable or None
        Maps a spectrum's name and multipoles to the fiducial foregrounds, (ell_count, n, n).

    The other parameters are those of `CMBSpectra`.
    """

    def __init__(
        self,
        mock: Array,
        layout: SpectrumLayout,
        source_names: Mapping[str, str],
        noise: Mapping[str, Array],
        ell_ranges: EllRanges,
        fsky: float,
        bands: Bands,
        channel_noise: Mapping[str, Array],
        channel_term_names: tuple[str, ...],
        compute_foregrounds: Callable[[str, Array], Array] | None,
    ) -> None:
        self.bands = bands
        self.channel_noise = channel_noise
        self.channel_term_names = channel_term_names
        self._compute_foregrounds = compute_foregrounds
        super().__init__(mock, layout, source_names, noise, ell_ranges, fsky)
        # Only the constructor needs it, and a user's class may not be picklable for MPI.
        self._compute_foregrounds = None

    def _build_blocks(self) -> list[_BandBlock]:
        return [_BandBlock(self, *group) for group in group_bands(self.bands, self.ell_ranges)]

    def whiten(self, difference: Array) -> Array:
        whitened = [
            block.whiten_entries(block.compute_deviation(difference)) for block in self._blocks
        ]
        return np.concatenate(whitened, axis=-1)

    def chi2(self, observables: Array) -> Array:
        difference = observables - self.data
        return self._sum_over_modes(
            block.compute_chi2_per_mode(block.compute_deviation(difference))
            for block in self._blocks
        )

    def compute_chi2_and_whitened(self, difference: Array) -> tuple[Array, Array]:
        deviations = [(block, block.compute_deviation(difference)) for block in self._blocks]
        whitened = [block.whiten_entries(deviation) for block, deviation in deviations]
        chi2 = self._sum_over_modes(
            block.compute_chi2_per_mode(deviation) for block, deviation in deviations
        )
        return chi2, np.concatenate(whitened, axis=-1)

    def project_onto_cmb(self, whitened: Array) -> Array:
        return (self._cmb_axes @ whitened.T).T

    @cached_property
    def _cmb_axes(self) -> Any:
        """A sparse matrix of orthonormal axes, with a row for each spectrum in each band."""
        band_axes = []
        for block in self._blocks:
            unit_shifts = np.zeros((len(block.names), len(self.data)))
            for shift, name in zip(unit_shifts, block.names):
                shift[self.layout.get_slice(self.source_names[name])] = 1
            whitened = block.whiten_entries(block.compute_deviation(unit_shifts))
            whitened = whitened.reshape(len(unit_shifts), len(block.bands), -1)
            orthonormal_columns = np.linalg.qr(whitened.transpose(1, 2, 0))[0]
            band_axes += list(orthonormal_columns.swapaxes(1, 2))
        return sparse.block_diag([sparse.coo_array(axes) for axes in band_axes], format="csr")

    def compute_unbinned_signal(self, name: str, ell: Array) -> Array:
        """Return the fiducial spectrum `name` of each channel pair, without noise.

        The result broadcasts to (ell_count, n, n).
        """
        cmb = self.get_signal(self.data, name, 0, self.layout.lmax)[ell]
        cmb = (cmb * _compute_band_weight(name, ell))[:, None, None]
        if self._compute_foregrounds is None or name not in self.channel_term_names:
            return cmb
        return cmb + self._compute_foregrounds(name, ell)

    def compute_binned_signal(
        self, observables: Array, name: str, bands: Bands, band_indices: Array
    ) -> Array:
        """Return the band powers of spectrum `name` for each channel pair, without noise.

        `bands` equals `self.bands[band_indices]`. The result broadcasts to (..., len(bands), n, n).
        """
        ell = bands.multipoles
        cmb = self.get_signal(observables, name, 0, self.layout.lmax)[..., ell]
        cmb = bands.average_values(cmb * _compute_band_weight(name, ell))[..., None, None]
        if name not in self.channel_term_names:
            return cmb
        n = len(self.channel_noise["tt"])
        shape = (*observables.shape[:-1], len(self.channel_term_names), len(self.bands), n, n)
        all_terms = observables[..., self.layout.size :].reshape(shape)
        channel_terms = all_terms[..., self.channel_term_names.index(name), :, :, :]
        return cmb + channel_terms[..., band_indices, :, :]


class _BandBlock:
    """Bands that use the same spectra, in the basis in which the data's covariance is the identity.

    The primary maps, whose auto-spectra are used, come first. If a field enters only through TE,
    its covariance conditional on the primary maps is profiled out.
    """

    def __init__(
        self, spectra: ChannelSpectra, names: tuple[str, ...], band_indices: Array
    ) -> None:
        self._spectra = spectra
        self._band_indices = band_indices
        self.names = names
        self.bands = spectra.bands[band_indices]
        self.mode_counts = spectra.fsky * self.bands.mode_counts

        primary_names = [name for name in names if name != "te"]
        profiled_names = [name for name in ("tt", "ee") if "te" in names and name not in names]
        self._auto_names = primary_names + profiled_names
        ell = self.bands.multipoles
        noise = np.concatenate([spectra.channel_noise[name] for name in self._auto_names])[:, ell]
        noise = noise * _compute_band_weight(names[0], ell)
        map_count = len(noise)
        self._primary_count = map_count // len(self._auto_names) * len(primary_names)
        self._whitening_matrix = self._compute_whitening_matrix(noise)

        rows, columns = np.tril_indices(map_count)
        is_used = columns < self._primary_count
        rows = rows[is_used]
        columns = columns[is_used]
        self._entry_indices = rows * map_count + columns
        self._entry_weights = wishart.compute_entry_weights(self.mode_counts, rows, columns)
        self._efficiencies = None
        if len(ell) > len(self.bands):
            signal = self._assemble_matrix(lambda name: spectra.compute_unbinned_signal(name, ell))
            unbinned_covariance = signal + noise.T[:, None] * np.eye(map_count)
            efficiencies = self._rotate_and_compute_efficiencies(unbinned_covariance)
            self._efficiencies = efficiencies[:, rows, columns]
            self._entry_weights *= np.sqrt(self._efficiencies)
        self._whitening_transpose = self._whitening_matrix.transpose(0, 2, 1).copy()

    def _compute_whitening_matrix(self, noise: Array) -> Array:
        """Return W with W D W^T = 1 in each band. `noise` has shape (map_count, ell_count)."""
        signal = self._compute_signal_matrix(self._spectra.data)
        covariance = signal + self.bands.average_values(noise).T[:, None] * np.eye(len(noise))
        try:
            return wishart.compute_whitening_matrix(covariance)
        except np.linalg.LinAlgError as error:
            raise InputError(
                f"The channels' covariance in {', '.join(self.names)} is not positive definite. "
                "Give every channel some noise, and check the foregrounds' fiducial values."
            ) from error

    def _rotate_and_compute_efficiencies(self, unbinned_covariance: Array) -> Array:
        """Return the effective fraction of a band's modes for each entry, and rotate the basis.

        A flat average is less efficient for a component that slopes across the band. Each
        whitening matrix is therefore rotated in place to the eigenvectors of that slope, in which
        the entries stay nearly independent.

        The shapes are (ell_count, map_count, map_count) -> (band_count, map_count, map_count).
        """
        split_indices = np.cumsum(self.bands.widths)[:-1]
        band_covariances = np.split(unbinned_covariance, split_indices)
        band_multipoles = np.split(self.bands.multipoles, split_indices)
        effective_counts = []
        for matrix, covariance, ell in zip(
            self._whitening_matrix, band_covariances, band_multipoles
        ):
            slope = matrix @ np.tensordot(ell - ell.mean(), covariance, 1) @ matrix.T
            for maps in (slice(self._primary_count), slice(self._primary_count, None)):
                eigenvectors = np.linalg.eigh(slope[maps, maps])[1]
                matrix[maps] = eigenvectors.T @ matrix[maps]
            whitened = matrix @ covariance @ matrix.T
            power = np.diagonal(whitened, axis1=1, axis2=2)
            power = power / power.mean(axis=0)
            off_diagonal = 1 - np.eye(len(matrix))
            variance = power[:, None] * power[..., None] + whitened**2 * off_diagonal
            effective_counts.append(len(ell) ** 2 / np.tensordot(1 / (2 * ell + 1), variance, 1))
        return np.array(effective_counts) / self.bands.mode_counts[:, None, None]

    def _compute_signal_matrix(self, observables: Array) -> Array:
        """Return the band powers of all pairs of maps, (..., band_count, map_count, map_count)."""
        return self._assemble_matrix(
            lambda name: self._spectra.compute_binned_signal(
                observables, name, self.bands, self._band_indices
            )
        )

    def _assemble_matrix(self, compute_spectrum: Callable[[str], Array]) -> Array:
        """Join the (..., n, n) matrices that `compute_spectrum` returns into one over all maps."""
        auto_spectra = [compute_spectrum(name) for name in self._auto_names]
        if len(auto_spectra) == 1:
            return auto_spectra[0]
        cross_spectrum = compute_spectrum("te") if "te" in self.names else np.zeros((1, 1))
        if self._auto_names[0] != "tt":
            cross_spectrum = cross_spectrum.swapaxes(-1, -2)
        n = auto_spectra[0].shape[-1]
        matrix = np.empty((*auto_spectra[0].shape[:-2], 2 * n, 2 * n))
        matrix[..., :n, :n] = auto_spectra[0]
        matrix[..., n:, n:] = auto_spectra[1]
        matrix[..., :n, n:] = cross_spectrum
        matrix[..., n:, :n] = cross_spectrum.swapaxes(-1, -2)
        return matrix

    def compute_deviation(self, difference: Array) -> Array:
        """Return W (C - D) W^T, (..., band_count, map_count, map_count), for a `difference`."""
        signal_difference = self._compute_signal_matrix(difference)
        return self._whitening_matrix @ signal_difference @ self._whitening_transpose

    def whiten_entries(self, deviation: Array) -> Array:
        """Return the distinct entries of `deviation` over their standard deviations, flattened."""
        entries = deviation.reshape(*deviation.shape[:-2], -1).take(self._entry_indices, axis=-1)
        whitened = entries * self._entry_weights
        return whitened.reshape(*whitened.shape[:-2], -1)

    def compute_chi2_per_mode(self, deviation: Array) -> Array:
        """Return tr(D C^-1) - ln det(D C^-1) - k by band; NaN if C is not positive definite."""
        k = self._primary_count
        primary_deviation = deviation[..., :k, :k]
        chi2 = wishart.compute_chi2_per_mode(primary_deviation)
        if k < deviation.shape[-1]:
            # Profiling the other field leaves the slopes of its regression on the primary maps.
            is_valid = np.isfinite(chi2)[..., None, None]
            primary_covariance = np.where(is_valid, primary_deviation, 0) + np.eye(k)
            slopes = np.linalg.solve(primary_covariance, deviation[..., :k, k:])
            chi2 += np.linalg.slogdet(np.eye(k) + slopes.swapaxes(-1, -2) @ slopes)[1]
        if self._efficiencies is not None:
            # Scale by the factor by which the efficiencies change the quadratic form.
            squares = self.whiten_entries(deviation).reshape(*chi2.shape, -1) ** 2
            unweighted_sum = (squares / self._efficiencies).sum(axis=-1)
            chi2 *= squares.sum(axis=-1) / (unweighted_sum + 1e-300)
        return chi2
