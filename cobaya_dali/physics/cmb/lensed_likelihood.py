"""A CMB likelihood with delensed spectra, or with the covariance that lensing induces.

`residual_fraction`, with shape (lmax + 1,), is the fraction of the lensing potential's power that
delensing leaves at each multipole: N / (C + N), or 1 without delensing.
"""

import functools

import numpy as np

from cobaya_dali.numerics.arrays import Array
from cobaya_dali.physics.bands import build_spline_basis, select_nodes
from cobaya_dali.physics.cmb.lensing_response import LensingResponse
from cobaya_dali.physics.cmb.spectra import CMB_SPECTRA, UNLENSED_PREFIX, CMBSpectra, SpectrumLayout
from cobaya_dali.physics.wishart import CorrelatedModes
from cobaya_dali.problem.measurements import Measurement

# Empirical: modes whose variance lensing changes by a smaller fraction are left Gaussian.
MIN_VARIANCE_CHANGE = 0.004
# Empirical: the covariance is approximate, so it may lower a variance by at most this fraction.
MAX_VARIANCE_REDUCTION = 0.9
# Empirical: eigenvalues of a Gram matrix below this fraction of the largest are rounding errors.
RANK_TOLERANCE = 1e-11


def build_lensing_response(
    mock: Array, layout: SpectrumLayout, residual_fraction: Array
) -> LensingResponse:
    """Return the response of the fiducial spectra to the residual lensing potential."""
    spectra = layout.split_spectra(mock)
    unlensed = {name: spectra[UNLENSED_PREFIX + name] for name in CMB_SPECTRA}
    return LensingResponse(unlensed, residual_fraction * spectra["pp"])


class _SplineBasis:
    """Represents a spectrum from l = 2 to `last` by a spline of its ratio to a positive `scale`.

    Attributes
    ----------
    splines : (knot_count, ell_count) array
        The cardinal spline of each knot, from l = 0.
    functions : (knot_count, ell_count) array
        The basis functions, `splines * scale`.
    knot_windows : (knot_count, ell_count) array
        The windows that extract a spectrum's ratio to `scale` at the knots.
    """

    def __init__(self, scale: Array, last: int) -> None:
        self.knots = select_nodes(2, last)
        self.scale = scale
        self.splines = np.zeros((len(self.knots), len(scale)))
        self.splines[:, 2 : last + 1] = build_spline_basis(self.knots).T
        self.functions = self.splines * scale
        self.knot_windows = np.zeros_like(self.splines)
        self.knot_windows[np.arange(len(self.knots)), self.knots] = 1 / scale[self.knots]

    def compute_fit_windows(self) -> Array:
        """Return the windows, (knot_count, ell_count), that give the least-squares coefficients."""
        return np.linalg.solve(self.splines @ self.splines.T, self.splines) / self.scale


def _compute_scales(mock: Array, layout: SpectrumLayout) -> dict[str, Array]:
    """Return a positive scale for each spectrum: |C_l|, or sqrt(TT EE) for TE."""
    magnitudes = {
        name: np.abs(spectrum).clip(1e-100) for name, spectrum in layout.split_spectra(mock).items()
    }
    te_scale = np.sqrt(magnitudes["tt"] * magnitudes["ee"])
    return {"te": te_scale} | {name: magnitudes[name] for name in ("tt", "ee", "bb", "pp")}


class Delensing:
    """Replaces the lensed spectra by the unlensed ones, lensed by the residual potential.

    The residual lensing is linearized about the fiducial in the unlensed spectra and the
    potential, because the data constrain both to about one per cent.

    Attributes
    ----------
    delensed_mock : (observable_count,) array
        The fiducial observables after delensing.
    """

    def __init__(
        self,
        mock: Array,
        layout: SpectrumLayout,
        response: LensingResponse,
        residual_fraction: Array,
    ) -> None:
        self._layout = layout
        scales = _compute_scales(mock, layout)
        bases = {name: _SplineBasis(scale, layout.lmax) for name, scale in scales.items()}
        # All bases have the same knots and splines.
        knots = bases["pp"].knots
        self._splines = bases["pp"].splines
        self._scales = np.array([scales[name] for name in CMB_SPECTRA])
        input_slices = {
            name: layout.get_slice(name if name == "pp" else UNLENSED_PREFIX + name)
            for name in bases
        }
        self._input_indices = np.concatenate(
            [input_slice.start + knots for input_slice in input_slices.values()]
        )

        self.delensed_mock = mock.copy()
        jacobian_blocks = []
        for name in CMB_SPECTRA:
            windows = bases[name].knot_windows
            derivatives = response.compute_derivatives(name, windows)
            # The residual potential is C N / (C + N), whose derivative by C is [N / (C + N)]^2.
            derivatives["pp"] *= residual_fraction**2
            zeros = np.zeros_like(windows)
            jacobian_row = [
                derivatives.get(source, zeros) @ basis.functions.T / basis.scale[knots]
                for source, basis in bases.items()
            ]
            jacobian_blocks.append(jacobian_row)
            lensing_change = response.compute_change(name, windows) @ bases[name].functions
            self.delensed_mock[layout.get_slice(name)] = mock[input_slices[name]] + lensing_change
        self._jacobian_transpose = np.block(jacobian_blocks).T

    def transform_difference(self, difference: Array) -> Array:
        """Return the change of the delensed observables for a `difference` from the fiducial.

        Both have shape (..., observable_count).
        """
        delensed = difference.copy()
        coefficients = difference[..., self._input_indices] @ self._jacobian_transpose
        ratios = coefficients.reshape(-1, len(self._splines)) @ self._splines
        changes = ratios.reshape(*difference.shape[:-1], len(CMB_SPECTRA), -1) * self._scales
        for index, name in enumerate(CMB_SPECTRA):
            unlensed = difference[..., self._layout.get_slice(UNLENSED_PREFIX + name)]
            delensed[..., self._layout.get_slice(name)] = unlensed + changes[..., index, :]
        return delensed


def compute_lensing_modes(
    spectra: CMBSpectra, response: LensingResponse, residual_fraction: Array, bb_fraction: float
) -> CorrelatedModes:
    """Return the whitened directions of `spectra` whose variance lensing changes.

    The non-Gaussian covariance is the cosmic variance of the potential and of the unlensed spectra,
    propagated through `response` (Benoit-Levy et al. 2012; Hotinli et al. 2022). The lensing B
    modes are multiplied by `bb_fraction`.
    """
    layout = spectra.layout
    scales = _compute_scales(spectra.data, layout)
    bases = {
        name: _SplineBasis(scales[name], max(last, 3))
        for name, (_, last) in spectra.ell_ranges.items()
    }
    residual_potential = residual_fraction * scales["pp"]
    covariance = _compute_lensing_covariance(bases, response, residual_potential) / spectra.fsky
    whitened_blocks = []
    for name, basis in bases.items():
        shifts = np.zeros((len(basis.knots), len(spectra.data)))
        shifts[:, layout.get_slice(name)] = basis.functions * (bb_fraction if name == "bb" else 1)
        whitened_blocks.append(spectra.whiten(shifts))
    whitened_basis = np.vstack(whitened_blocks)

    # Diagonalize the covariance in an orthonormal basis for the span of the whitened functions.
    gram_values, gram_vectors = np.linalg.eigh(whitened_basis @ whitened_basis.T)
    is_nonzero = gram_values > RANK_TOLERANCE * gram_values[-1]
    gram_factor = gram_vectors[:, is_nonzero] * np.sqrt(gram_values[is_nonzero])
    variance_changes, eigenvectors = np.linalg.eigh(gram_factor.T @ covariance @ gram_factor)
    is_significant = np.abs(variance_changes) > MIN_VARIANCE_CHANGE
    coefficients = (gram_factor / gram_values[is_nonzero]) @ eigenvectors[:, is_significant]
    variances = 1 + variance_changes[is_significant].clip(-MAX_VARIANCE_REDUCTION)
    return CorrelatedModes(coefficients.T @ whitened_basis, variances)


def _compute_lensing_covariance(
    bases: dict[str, _SplineBasis], response: LensingResponse, potential: Array
) -> Array:
    """Return the non-Gaussian, full-sky covariance of the coefficients of all `bases`."""
    mode_counts = 2 * np.arange(len(potential)) + 1.0
    windows = {name: basis.compute_fit_windows() for name, basis in bases.items()}
    derivatives = {
        name: {"pp": window} if name == "pp" else response.compute_derivatives(name, window)
        for name, window in windows.items()
    }
    power = response.unlensed | {"et": response.unlensed["te"]}

    def list_contractions(x: str, y: str) -> list[tuple[str, str]]:
        """Return the pairs (p, q) in Wick's theorem, Cov(x, y) = sum C^p C^q / (2l + 1)."""
        contractions = [(x[0] + y[0], x[1] + y[1]), (x[0] + y[1], x[1] + y[0])]
        return [pair for pair in contractions if set(pair) <= power.keys()]

    def compute_gaussian_covariance(x: str, y: str) -> Array:
        products = (power[p] * power[q] for p, q in list_contractions(x, y))
        return sum(products, 0 * mode_counts) / mode_counts

    @functools.cache
    def compute_weighted_derivative(name: str, weight_name: str) -> Array:
        return response.compute_derivatives(name, windows[name] * power[weight_name])[name]

    def compute_transfer_term(x: str, y: str) -> Array:
        """Return the covariance from the power that lensing moves from modes of y into x."""
        source_terms = [
            derivative * compute_gaussian_covariance(source, y)
            for source, derivative in derivatives[x].items()
            if source != "pp"
        ]
        transfer = np.sum(source_terms, axis=0)
        # An exchange between two modes of equal power has no effect. This term of the
        # trispectrum enforces that, and makes the sum vanish at equal multipoles.
        for p, q in list_contractions(x, y):
            exchange = (
                compute_weighted_derivative(x, p) * power[q]
                + compute_weighted_derivative(x, q) * power[p]
            )
            transfer -= exchange / (2 * mode_counts)
        return transfer @ windows[y].T

    def compute_half_block(x: str, y: str) -> Array:
        """Return block (x, y) of a matrix H such that the covariance is H + H^T."""
        block = (derivatives[x]["pp"] * potential**2 / mode_counts) @ derivatives[y]["pp"].T
        if "pp" in (x, y):
            # The Gaussian covariance already has the potential's own variance.
            return block * (x != y)
        if x == y == "bb":
            ee_variance = compute_gaussian_covariance("ee", "ee")
            block += (derivatives[x]["ee"] * ee_variance / 2) @ derivatives[y]["ee"].T
        return block + compute_transfer_term(x, y)

    half_covariance = np.block([[compute_half_block(x, y) for y in bases] for x in bases])
    return half_covariance + half_covariance.T


class LensedSpectra(Measurement):
    """A CMB likelihood with optional delensing and an optional lensing covariance.

    Parameters
    ----------
    mock : (observable_count,) array
        The fiducial observables before delensing.
    gaussian_spectra
        The likelihood of the observables after any delensing, for Gaussian fields.
    """

    data: Array

    def __init__(
        self,
        mock: Array,
        gaussian_spectra: CMBSpectra,
        delensing: Delensing | None,
        modes: CorrelatedModes | None,
    ) -> None:
        self.data = mock
        self.gaussian_spectra = gaussian_spectra
        self._delensing = delensing
        self._modes = modes
        if modes is not None:
            cmb_directions = gaussian_spectra.project_onto_cmb(modes.directions)
            self._cmb_directions = np.ascontiguousarray(cmb_directions)

    def delens_difference(self, difference: Array) -> Array:
        """Convert a `difference` from the mock to one from the data of `gaussian_spectra`."""
        if self._delensing is None:
            return difference
        return self._delensing.transform_difference(difference)

    def whiten(self, difference: Array) -> Array:
        whitened = self.gaussian_spectra.whiten(self.delens_difference(difference))
        return whitened if self._modes is None else self._modes.whiten(whitened)

    def chi2(self, observables: Array) -> Array:
        spectra = self.gaussian_spectra
        difference = self.delens_difference(observables - self.data)
        if self._modes is None:
            return spectra.chi2(spectra.data + difference)
        chi2, whitened = spectra.compute_chi2_and_whitened(difference)
        projections = spectra.project_onto_cmb(whitened) @ self._cmb_directions.T
        return chi2 * self._modes.compute_chi2_factor(whitened, projections)
