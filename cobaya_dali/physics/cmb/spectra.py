"""The full-sky likelihood of CMB power spectra, with a multipole range for each.

Ryan et al. (2022), Eq. 24:

    chi2 = sum_l (2l + 1) fsky [tr(D C^-1) - ln det(D C^-1) - k]

D is the data's covariance of k fields and C the theory's, both with noise. Where only some of TT,
TE and EE are used, the other entries of C are profiled out, so that they carry no information.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cobaya_dali.errors import InputError
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.physics.bands import EllRanges, list_range_edges
from cobaya_dali.physics.wishart import replace_invalid_chi2
from cobaya_dali.problem.measurements import Measurement

# All spectra that can be measured; pp is that of the lensing potential.
SPECTRUM_NAMES = ("tt", "te", "ee", "bb", "pp")
# The spectra that share one covariance matrix.
CORRELATED_SPECTRA = ("tt", "te", "ee")
# The spectra of temperature and polarization.
CMB_SPECTRA = (*CORRELATED_SPECTRA, "bb")
# The spectra of temperature and polarization that have noise.
AUTO_SPECTRA = ("tt", "ee", "bb")
# Distinguishes unlensed spectra in a `SpectrumLayout`.
UNLENSED_PREFIX = "unlensed_"

# Empirical: a safeguard for the root search, which normally stops at the tolerance.
MAX_NEWTON_ITERATIONS = 50
# The profiled chi-square is stationary at the root, so its error is the square of this.
NEWTON_TOLERANCE = 1e-7


@dataclass(frozen=True)
class SpectrumLayout:
    """The positions of spectra in a vector of observables: concatenated, each from 0 to `lmax`.

    `names` are those of `SPECTRUM_NAMES`, with `UNLENSED_PREFIX` where it applies.
    """

    names: tuple[str, ...]
    lmax: int

    @property
    def size(self) -> int:
        """The total length of the spectra."""
        return len(self.names) * (self.lmax + 1)

    def get_slice(self, name: str, first: int = 0, last: int | None = None) -> slice:
        """Return the slice of spectrum `name` from multipole `first` to `last`, inclusive."""
        offset = self.names.index(name) * (self.lmax + 1)
        return slice(offset + first, offset + 1 + (self.lmax if last is None else last))

    def split_spectra(self, observables: Array) -> dict[str, Array]:
        """Return a view of each spectrum in `observables`, with shape (..., lmax + 1)."""
        return {name: observables[..., self.get_slice(name)] for name in self.names}


class CMBSpectra(Measurement):
    """Mock spectra of one set of maps, with their noise and cosmic variance.

    Parameters
    ----------
    mock : (observable_count,) array
        The fiducial observables in `layout`: C_l in uK^2, and dimensionless for pp.
    source_names : mapping
        The name in `layout` of each observed spectrum, such as {"tt": "unlensed_tt"}.
    noise : mapping
        N_l from l = 0, in the units of the spectra. TE has none.
    ell_ranges : mapping
        The inclusive multipole range of each spectrum that is used.
    """

    data: Array

    def __init__(
        self,
        mock: Array,
        layout: SpectrumLayout,
        source_names: Mapping[str, str],
        noise: Mapping[str, Array],
        ell_ranges: EllRanges,
        fsky: float,
    ) -> None:
        self.data = mock
        self.layout = layout
        self.source_names = source_names
        self.noise = noise
        self.ell_ranges = ell_ranges
        self.fsky = fsky
        self._blocks = self._build_blocks()

    def _build_blocks(self) -> Sequence[Any]:
        """Return the statistically independent parts of the likelihood."""
        groups = [[name for name in CORRELATED_SPECTRA if name in self.ell_ranges]]
        groups += [[name] for name in ("bb", "pp") if name in self.ell_ranges]
        return [
            _MultipoleBlock(self, names, first, last)
            for group in groups
            for names, first, last in _split_into_segments(group, self.ell_ranges)
        ]

    def get_signal(self, observables: Array, name: str, first: int, last: int) -> Array:
        """Return observed spectrum `name` without noise, from `first` to `last` inclusive."""
        return observables[..., self.layout.get_slice(self.source_names[name], first, last)]

    def whiten(self, difference: Array) -> Array:
        return np.concatenate([block.whiten(difference) for block in self._blocks], axis=-1)

    def chi2(self, observables: Array) -> Array:
        return self._sum_over_modes(
            block.compute_chi2_per_mode(observables) for block in self._blocks
        )

    def project_onto_cmb(self, whitened: Array) -> Array:
        """Project whitened vectors onto orthonormal axes that span changes of the CMB spectra.

        With one set of maps, those axes span the whole space.
        """
        return whitened

    def compute_chi2_and_whitened(self, difference: Array) -> tuple[Array, Array]:
        """Return chi-square and the whitened vector for a `difference` from the data.

        A subclass can share work between the two.
        """
        return self.chi2(self.data + difference), self.whiten(difference)

    def _sum_over_modes(self, chi2_per_mode: Iterable[Array]) -> Array:
        """Sum one array for each block. Pass a generator, so that it runs under `errstate`."""
        with np.errstate(invalid="ignore", divide="ignore"):
            total = sum(
                values @ block.mode_counts for values, block in zip(chi2_per_mode, self._blocks)
            )
        return replace_invalid_chi2(total)


def _split_into_segments(
    names: Sequence[str], ell_ranges: EllRanges
) -> list[tuple[tuple[str, ...], int, int]]:
    """Return (spectra, first, last) for each interval over which the same spectra are used."""
    ranges = {name: ell_ranges[name] for name in names}
    segments = []
    for start, stop in itertools.pairwise(list_range_edges(ranges)):
        used_names = tuple(name for name, (first, last) in ranges.items() if first <= start <= last)
        if used_names:
            segments.append((used_names, start, stop - 1))
    return segments


class _MultipoleBlock:
    """The multipoles from `first` to `last`, at all of which the spectra `names` are used.

    Spectra are normalized so that each field of the data has unit variance. The data's covariance
    of T and E is then [[1, r], [r, 1]], with r their correlation coefficient.
    """

    def __init__(self, spectra: CMBSpectra, names: tuple[str, ...], first: int, last: int) -> None:
        self._spectra = spectra
        self._names = names
        self._first = first
        self._last = last
        self.mode_counts = spectra.fsky * (2.0 * np.arange(first, last + 1) + 1)
        is_single_field = len(names) == 1 and names != ("te",)
        required_names = names if is_single_field else CORRELATED_SPECTRA
        self._signal = {name: self._get_signal(spectra.data, name) for name in required_names}
        self._normalization = {
            name: self._compute_inverse_variance(name) for name in required_names if name != "te"
        }
        self._correlation = np.zeros(len(self.mode_counts))
        if "te" in required_names:
            normalization = self._normalization
            normalization["te"] = np.sqrt(normalization["tt"]) * np.sqrt(normalization["ee"])
            self._correlation = self._signal["te"] * normalization["te"]
        self._data_determinant = 1 - self._correlation**2
        self._whitening_matrix = self._compute_whitening_matrix()

    def _get_signal(self, observables: Array, name: str) -> Array:
        return self._spectra.get_signal(observables, name, self._first, self._last)

    def _compute_inverse_variance(self, name: str) -> Array:
        """Return 1 / (C_l + N_l) of the data's auto-spectrum `name`."""
        variance = self._signal[name] + self._spectra.noise[name][self._first : self._last + 1]
        is_positive = variance > 0
        if not is_positive.all():
            raise InputError(
                f"ell_ranges.{name}: signal and noise are both zero at "
                f"l = {self._first + is_positive.argmin()}. Add noise, or leave {name} out."
            )
        return 1 / variance

    def _compute_whitening_matrix(self) -> Array:
        """Return the inverse Cholesky factor of the spectra's covariance.

        Its shape is (spectrum_count, spectrum_count, ell_count). By Wick's theorem,
        Cov(C^ab, C^cd) = (C^ac C^bd + C^ad C^bc) / mode_count.
        """

        def get_power(a: str, b: str) -> Array:
            return np.ones(len(self.mode_counts)) if a == b else self._correlation

        def compute_covariance(a: str, b: str, c: str, d: str) -> Array:
            return get_power(a, c) * get_power(b, d) + get_power(a, d) * get_power(b, c)

        covariance = np.array(
            [[compute_covariance(*row, *column) for column in self._names] for row in self._names]
        )
        cholesky_factor = np.linalg.cholesky(np.moveaxis(covariance / self.mode_counts, -1, 0))
        normalization = np.array([self._normalization[name] for name in self._names])
        return np.moveaxis(np.linalg.inv(cholesky_factor), 0, -1) * normalization

    def whiten(self, difference: Array) -> Array:
        """Whiten a `difference` of observables, to shape (..., spectrum_count * ell_count)."""
        signals = [self._get_signal(difference, name) for name in self._names]
        whitened = [
            sum(row[j] * signals[j] for j in range(i + 1))
            for i, row in enumerate(self._whitening_matrix)
        ]
        return np.concatenate(whitened, axis=-1)

    def compute_chi2_per_mode(self, observables: Array) -> Array:
        """Return tr(D C^-1) - ln det(D C^-1) - k, with shape (..., ell_count)."""
        theory = {}
        for name in self._names:
            normalized = self._get_signal(observables, name) - self._signal[name]
            normalized *= self._normalization[name]
            normalized += self._correlation if name == "te" else 1.0
            theory[name] = normalized
        r = self._correlation
        determinant = self._data_determinant
        match self._names:
            case ("tt", "te", "ee"):
                return _compute_pair_chi2(theory["tt"], theory["te"], theory["ee"], r, determinant)
            case ("tt", "ee"):
                te = _profile_cross_spectrum(theory["tt"], theory["ee"], r)
                return _compute_pair_chi2(theory["tt"], te, theory["ee"], r, determinant)
            case ("te",):
                auto = _profile_auto_spectra(theory["te"], r)
                return _compute_pair_chi2(auto, theory["te"], auto, r, determinant)
            case (_, _):
                # TE with one auto-spectrum. The other field's conditional variance is profiled
                # in closed form, which leaves the error of its regression slope.
                auto = theory["tt" if "tt" in theory else "ee"]
                slope_error = theory["te"] / auto - r
                return _compute_single_chi2(
                    auto, auto * (1 + slope_error * slope_error / determinant)
                )
        auto = theory[self._names[0]]
        return _compute_single_chi2(auto, auto)


def _profile_cross_spectrum(tt: Array, ee: Array, r: Array) -> Array:
    """Return the normalized TE that minimizes chi-square at fixed `tt` and `ee`."""
    geometric_mean = np.sqrt(tt * ee)
    scaled_r = np.abs(r) / geometric_mean
    correlation = _find_largest_root(-scaled_r, 1 / tt + 1 / ee - 1, -scaled_r, np.ones_like(tt))
    return np.copysign(correlation, r) * geometric_mean


def _profile_auto_spectra(te: Array, r: Array) -> Array:
    """Return the normalized TT = EE that minimizes chi-square at fixed `te`."""
    return _find_largest_root(-1.0, te * (2 * r - te), -te * te, 2 + 2 * np.abs(te))


def _compute_single_chi2(variance: Array, determinant: Array) -> Array:
    """Return 1 / variance - 1 + ln(determinant), and overwrite `determinant`.

    The operations are in place because temporary arrays are much of the cost.
    """
    chi2 = np.reciprocal(variance)
    chi2 -= 1
    chi2 += np.log(determinant, out=determinant)
    return chi2


def _compute_pair_chi2(tt: Array, te: Array, ee: Array, r: Array, data_determinant: Array) -> Array:
    """Return one mode's chi-square for D = [[1, r], [r, 1]] and C = [[tt, te], [te, ee]].

    `data_determinant` is 1 - r^2. The result is exactly zero for C = D.
    """
    determinant = tt * ee - te * te
    chi2 = tt + ee
    chi2 -= 2 * r * te
    chi2 /= determinant
    chi2 -= 2
    determinant /= data_determinant
    chi2 += np.log(determinant, out=determinant)
    return chi2


def _find_largest_root(b: Array | float, c: Array, d: Array, upper_bound: Array) -> Array:
    """Return the largest root of x^3 + b x^2 + c x + d, by Newton's method from `upper_bound`."""
    x = upper_bound
    for _ in range(MAX_NEWTON_ITERATIONS):
        value = ((x + b) * x + c) * x + d
        derivative = (3 * x + 2 * b) * x + c
        step = value / derivative
        x = x - step
        if not (np.abs(step) > NEWTON_TOLERANCE).any():
            break
    return x
