"""The frequency-dependent parts of a mock CMB experiment: foregrounds, calibrations and beams.

In the shapes below, n is the number of channels.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cobaya_dali import options
from cobaya_dali.errors import InputError
from cobaya_dali.likelihoods.cmb.experiment import Instrument
from cobaya_dali.likelihoods.common.user_functions import import_object
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.physics.bands import Bands, select_nodes
from cobaya_dali.physics.cmb.foregrounds import (
    CORRELATED_FOREGROUNDS,
    DECORRELATED_COMPONENTS,
    FOREGROUND_CLASSES,
    GALACTIC_AMPLITUDES,
    Foreground,
    compute_galaxy_scales,
)
from cobaya_dali.physics.cmb.instrument import RADIANS_PER_ARCMINUTE, UNMEASURED_NOISE
from cobaya_dali.physics.cmb.spectra import AUTO_SPECTRA


class FrequencyChannels:
    """The channels of one patch, built from the options of MockCMB.yaml.

    Attributes
    ----------
    frequencies_ghz : (n,) array
    galaxy_scales : dict
        The factors on the power of dust and synchrotron.
    nuisance_defaults : dict
        The value of each nuisance parameter unless it is in `params`.
    """

    def __init__(self, patch_options: Mapping[str, Any], instrument: Instrument) -> None:
        frequencies = options.parse_array(patch_options["frequencies_ghz"], "frequencies_ghz")
        self.frequencies_ghz = frequencies
        self._instrument = instrument
        if instrument.noise_curves:
            raise InputError("noise_files are for one cleaned map: leave frequencies_ghz out.")
        n = len(frequencies)
        channel_counts = {len(channels) for channels in instrument.channels.values()}
        if frequencies.ndim != 1 or frequencies.min() < 1 or not channel_counts <= {1, n}:
            raise InputError(
                f"frequencies_ghz has {frequencies.size} entries: it needs one in GHz for each "
                "entry of the noise and beam lists."
            )
        classes = _parse_foregrounds(patch_options["foregrounds"], patch_options["python_path"])
        self.galaxy_scales = _parse_galaxy_scales(patch_options)
        self._foregrounds = [foreground_class() for foreground_class in classes]

        prefix = patch_options["channel_prefix"] or ""
        self._calibration_names = [f"{prefix}calibration_{index + 1}" for index in range(n)]
        self._beam_error_names = [f"{prefix}beam_error_{index + 1}" for index in range(n)]
        self.nuisance_defaults: dict[str, float] = {}
        for foreground in self._foregrounds:
            self.nuisance_defaults |= foreground.defaults
        self.nuisance_defaults |= dict.fromkeys(self._calibration_names, 1.0)
        self.nuisance_defaults |= dict.fromkeys(self._beam_error_names, 0.0)

        # Temperature and polarization have the same beams.
        channels = next(iter(instrument.channels.values()))
        beams = np.array([channel.beam_arcmin for channel in channels]) * RADIANS_PER_ARCMINUTE
        self._beam_variances = beams**2 / (8 * np.log(2))

    def find_ambiguous_parameters(self, other: FrequencyChannels) -> set[str]:
        """Return the per-channel parameter names shared with `other`, if its channels differ."""
        has_same_frequencies = np.array_equal(self.frequencies_ghz, other.frequencies_ghz)
        if has_same_frequencies and np.array_equal(self._beam_variances, other._beam_variances):
            return set()
        names = {*self._calibration_names, *self._beam_error_names}
        return names & other.nuisance_defaults.keys()

    def compute_noise(self, name: str, lmax: int) -> Array:
        """Return each channel's N_l of auto-spectrum `name` in uK^2, with shape (n, lmax + 1)."""
        noise = [channel.compute_noise(lmax) for channel in self._instrument.channels.get(name, ())]
        return np.broadcast_to(noise or UNMEASURED_NOISE, (len(self.frequencies_ghz), lmax + 1))

    def compute_foregrounds(
        self, bands: Bands, names: tuple[str, ...], values: Mapping[str, float]
    ) -> Array:
        """Return the foregrounds' C_l in uK^2, with shape (len(names), band_count, n, n).

        `names` are the spectra, and `values` holds every nuisance parameter.
        """
        ell = bands.multipoles
        n = len(self.frequencies_ghz)
        scaled_values = dict(values)
        for component, scale in self.galaxy_scales.items():
            for parameter in GALACTIC_AMPLITUDES[component]:
                if parameter in self.nuisance_defaults:
                    scaled_values[parameter] = scale * values[parameter]
        terms = [
            term
            for foreground in self._foregrounds
            for term in foreground.terms(ell, self.frequencies_ghz, scaled_values)
        ]
        power = np.zeros((len(names), len(bands), n * n))
        for total, name in zip(power, names):
            matching_terms = [term for term in terms if term[0] == name]
            if matching_terms:
                d_ell = np.array([spectrum for _, spectrum, _ in matching_terms])
                c_ell = d_ell * (2 * np.pi / (ell * (ell + 1.0)))
                matrices = [matrix.ravel() for _, _, matrix in matching_terms]
                np.matmul(bands.average_values(c_ell).T, matrices, out=total)
        return power.reshape(len(names), len(bands), n, n)

    def compute_channel_terms(
        self, bands: Bands, cmb_spectra: Mapping[str, Array], values: Mapping[str, float]
    ) -> Array:
        """Return what each channel pair measures in excess of `cmb_spectra`, which start at l = 0.

        That is g_i g_j (CMB + foregrounds) - CMB in uK^2, with shape
        (len(cmb_spectra), band_count, n, n). For a beam of variance sigma^2 whose width has the
        fractional error e, the gain is g = calibration * exp[-l (l + 1) sigma^2 e (1 + e / 2)].
        """
        terms = self.compute_foregrounds(bands, tuple(cmb_spectra), values)
        calibrations = np.array([values[name] for name in self._calibration_names])
        beam_errors = np.array([values[name] for name in self._beam_error_names])
        if (calibrations != 1).any() or beam_errors.any():
            ell = (bands.first + bands.last)[:, None] / 2
            exponent = -ell * (ell + 1) * self._beam_variances * beam_errors * (1 + beam_errors / 2)
            gains = calibrations * np.exp(exponent)
            pair_gains = gains[:, None] * gains[..., None]
            cmb = np.array([spectrum[bands.multipoles] for spectrum in cmb_spectra.values()])
            terms *= pair_gains
            terms += (pair_gains - 1) * bands.average_values(cmb)[..., None, None]
        return terms

    def compute_cleaned_noise(self, lmax: int, values: Mapping[str, float]) -> dict[str, Array]:
        """Return the noise plus foregrounds of the minimum-variance CMB map, by auto-spectrum.

        With M the channels' covariance without the CMB, N_l = 1 / sum_ij (M^-1)_ij. It is in uK^2,
        has shape (lmax + 1,), and is interpolated logarithmically between nodes.
        """
        ell = select_nodes(2, lmax)
        foregrounds = self.compute_foregrounds(Bands.from_multipoles(ell), AUTO_SPECTRA, values)
        cleaned_noise = {}
        for name, foreground in zip(AUTO_SPECTRA, foregrounds):
            noise = self.compute_noise(name, lmax)[:, ell].T
            covariance = foreground + noise[:, None] * np.eye(len(self.frequencies_ghz))
            inverse_std = (noise + np.diagonal(foreground, axis1=1, axis2=2)) ** -0.5
            correlation = covariance * inverse_std[:, None] * inverse_std[..., None]
            solution = np.linalg.solve(correlation, inverse_std[..., None])[..., 0]
            log_precision = np.log((inverse_std * solution).sum(axis=1))
            cleaned_noise[name] = np.exp(-np.interp(np.arange(lmax + 1), ell, log_precision))
        return cleaned_noise


def _parse_galaxy_scales(patch_options: Mapping[str, Any]) -> dict[str, float]:
    """Return the factor on each Galactic component, from the `galaxy_scale` option."""
    value = patch_options["galaxy_scale"]
    if isinstance(value, Mapping):
        return options.parse_number_mapping(value, GALACTIC_AMPLITUDES, "galaxy_scale", above=0)
    if value == "fsky":
        return compute_galaxy_scales(float(patch_options.get("galaxy_fsky", patch_options["fsky"])))
    scale = 1.0
    if value is not None:
        scale = options.parse_number(value, "galaxy_scale (unless fsky)", above=0)
    return dict.fromkeys(GALACTIC_AMPLITUDES, scale)


def _parse_foregrounds(value: Any, python_path: str | None) -> list[type[Foreground]]:
    """Return the classes of the `foregrounds` option, followed by their cross-correlations."""
    entries = value if isinstance(value, list | tuple) else [value]
    classes = [_resolve_foreground(entry, python_path) for entry in entries if entry is not None]
    classes = list(dict.fromkeys(classes))
    for decorrelation, component in DECORRELATED_COMPONENTS.items():
        if decorrelation in classes and FOREGROUND_CLASSES[component] not in classes:
            raise InputError(f"foregrounds: {component}_decorrelation requires {component} too.")
    for correlation, components in CORRELATED_FOREGROUNDS.items():
        if components <= set(classes):
            classes.append(correlation)
    return classes


def _resolve_foreground(entry: Any, python_path: str | None) -> type[Foreground]:
    """Return the class for a built-in name, for "module.Class", or for the class itself."""
    if isinstance(entry, str) and "." not in entry:
        return FOREGROUND_CLASSES[options.parse_choice(entry, FOREGROUND_CLASSES, "foregrounds")]
    if isinstance(entry, str):
        entry = import_object(entry, "foregrounds", python_path)
    if not (isinstance(entry, type) and issubclass(entry, Foreground)):
        raise InputError(f"foregrounds: {entry!r} is not a subclass of cobaya_dali.Foreground.")
    return entry
