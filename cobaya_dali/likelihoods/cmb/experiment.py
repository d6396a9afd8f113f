"""Parsing of MockCMB's options for multipoles, map noise and lensing noise."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cobaya_dali import options
from cobaya_dali.errors import InputError
from cobaya_dali.io.tables.noise_curves import NoiseCurve, read_noise_curve
from cobaya_dali.io.tables.table import read_numeric_table
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.physics.bands import Bands, EllRanges
from cobaya_dali.physics.cmb.instrument import UNMEASURED_NOISE, Channel, combine_noise_spectra
from cobaya_dali.physics.cmb.lensing_reconstruction import (
    ESTIMATORS,
    RECONSTRUCTION_METHODS,
    Reconstruction,
)
from cobaya_dali.physics.cmb.spectra import AUTO_SPECTRA, SPECTRUM_NAMES

# The highest multipole that an option may specify.
MAX_MULTIPOLE = 20_000
# Above this multipole, foregrounds prevent the use of temperature in lensing reconstruction.
DEFAULT_RECONSTRUCTION_TEMPERATURE_LMAX = 3000


def parse_bin_edges(value: Any) -> Bands:
    """Parse the `bin_edges` option: a list, or the path of a table with one column."""
    if isinstance(value, str):
        edges = read_numeric_table(value).ravel()
    else:
        edges = options.parse_array(value, "bin_edges")
    if edges.ndim != 1 or len(edges) < 2 or (np.diff(edges) <= 0).any():
        raise InputError("bin_edges must be at least two increasing multipoles.")
    return Bands.from_edges([options.parse_integer(edge, "bin_edges") for edge in edges])


def _parse_ell_range(value: Any, option: str) -> tuple[int, int]:
    """Parse an inclusive pair of multipoles, [first, last]."""
    if not isinstance(value, list | tuple | np.ndarray) or len(value) != 2:
        raise InputError(f"{option} must be a pair, [first, last], not {value!r}.")
    first = options.parse_integer(value[0], f"{option}'s first multipole", minimum=2)
    last = options.parse_integer(
        value[1], f"{option}'s last multipole", minimum=first, maximum=MAX_MULTIPOLE
    )
    return first, last


def parse_ell_ranges(value: Any) -> dict[str, tuple[int, int]]:
    """Parse the `ell_ranges` option. A spectrum that is set to null is omitted."""
    entries = options.parse_mapping(value, SPECTRUM_NAMES, "ell_ranges")
    ell_ranges = {
        name: _parse_ell_range(entries[name], f"ell_ranges.{name}")
        for name in SPECTRUM_NAMES
        if entries.get(name) is not None
    }
    if not ell_ranges:
        raise InputError(f"ell_ranges must list at least one of {', '.join(SPECTRUM_NAMES)}.")
    return ell_ranges


class Instrument:
    """The temperature and polarization noise of one patch. Tables take precedence over formulae.

    Attributes
    ----------
    noise_scale : float
        The factor on the noise of the maps, which both of the following include.
    noise_curves : dict
        The tabulated noise, by auto-spectrum.
    channels : dict
        The noise model of each channel, by auto-spectrum.
    """

    def __init__(self, patch_options: Mapping[str, Any]) -> None:
        self.noise_scale = 1.0
        if patch_options["noise_scale"] is not None:
            self.noise_scale = options.parse_number(
                patch_options["noise_scale"], "noise_scale", above=0
            )
        self.noise_curves = _read_noise_files(patch_options["noise_files"], self.noise_scale)
        self.channels = _parse_channels(patch_options, self.noise_scale)

    def require_noise(self, name: str, first: int, last: int, option: str) -> None:
        """Raise an InputError for `option` unless `name` has noise from `first` to `last`."""
        if name in self.noise_curves:
            self.noise_curves[name].require_multipole_range(first, last, option)
        elif name not in self.channels:
            raise InputError(
                f"{option} needs {name} noise: give noise_uk_arcmin and beam_arcmin, "
                f"noise_files.{name}, or a preset."
            )

    def get_noise_range(self, name: str, lmax: int) -> tuple[int, int]:
        """Return the inclusive multipole range, up to `lmax`, in which `name` has noise."""
        if name not in self.noise_curves:
            return 2, lmax
        ell = self.noise_curves[name].ell
        return int(np.ceil(ell[0])), min(lmax, int(ell[-1]))

    def compute_noise(self, name: str, lmax: int) -> Array:
        """Return N_l in uK^2, (lmax + 1,), with the channels combined by inverse variance."""
        if name in self.noise_curves:
            return self.noise_curves[name].interpolate_noise(lmax)
        if name not in self.channels:
            return np.full(lmax + 1, UNMEASURED_NOISE)
        channel_noise = [channel.compute_noise(lmax) for channel in self.channels[name]]
        return combine_noise_spectra(channel_noise)


def _read_noise_files(value: Any, noise_scale: float) -> dict[str, NoiseCurve]:
    """Read the tables of the `noise_files` option. That of bb defaults to that of ee."""
    entries = options.parse_mapping(options.default_to_empty(value), AUTO_SPECTRA, "noise_files")
    curves = {}
    for name, entry in entries.items():
        if entry is not None:
            curve = read_noise_curve(entry, f"noise_files.{name}", lensing=False)
            curves[name] = replace(curve, noise=noise_scale**2 * curve.noise)
    if "ee" in curves:
        curves.setdefault("bb", curves["ee"])
    return curves


def _parse_channels(
    patch_options: Mapping[str, Any], noise_scale: float
) -> dict[str, list[Channel]]:
    """Return the channels of each auto-spectrum that has a white-noise level."""
    beam = patch_options["beam_arcmin"]
    knees = options.parse_mapping(
        options.default_to_empty(patch_options["knees"]), ("t", "p"), "knees"
    )
    polarization_noise = patch_options["polarisation_noise_uk_arcmin"]
    channels = {}
    if patch_options["noise_uk_arcmin"] is not None:
        levels = _parse_channel_values(patch_options["noise_uk_arcmin"], "noise_uk_arcmin")
        channels["tt"] = _build_channels(noise_scale * levels, beam, knees.get("t"), "knees.t")
        if polarization_noise is None:
            polarization_noise = np.sqrt(2) * levels
    if polarization_noise is not None:
        levels = _parse_channel_values(polarization_noise, "polarisation_noise_uk_arcmin")
        channels["ee"] = _build_channels(noise_scale * levels, beam, knees.get("p"), "knees.p")
        channels["bb"] = channels["ee"]
    return channels


def _parse_channel_values(value: Any, option: str) -> Array:
    """Parse one non-negative number for all channels, or one for each."""
    values = options.parse_array(value, option)
    if values.ndim != 1 or (values < 0).any():
        raise InputError(f"{option} must be a number or a list of them, none negative.")
    return values


def _build_channels(noise_levels: Array, beam: Any, knee: Any, knee_option: str) -> list[Channel]:
    """Broadcast `noise_levels` in uK arcmin against the values of the beam and knee options."""
    if beam is None and noise_levels.any():
        raise InputError("beam_arcmin is missing: give the beam's full width at half maximum.")
    columns = [noise_levels, _parse_channel_values(0 if beam is None else beam, "beam_arcmin")]
    if knee is not None:
        knee = options.parse_mapping(knee, ("ell", "slope"), knee_option, required=("ell", "slope"))
        slopes = options.parse_array(knee["slope"], f"{knee_option}.slope")
        if (slopes >= 0).any():
            raise InputError(f"{knee_option}.slope must be negative: N_l gains (l / ell)^slope.")
        columns += [_parse_channel_values(knee["ell"], f"{knee_option}.ell"), slopes]
    lengths = [len(column) for column in columns]
    if len(set(lengths) - {1}) > 1:
        labels = ("the noise", "beam_arcmin", f"{knee_option}.ell", f"{knee_option}.slope")
        details = ", ".join(f"{label} has {length}" for label, length in zip(labels, lengths))
        raise InputError(f"Each option needs one entry, or one for each channel, but {details}.")
    return [Channel(*row) for row in zip(*np.broadcast_arrays(*columns))]


def parse_lensing_noise(
    lensing_noise: Any, reconstruction: Any, ell_ranges: EllRanges, instrument: Instrument
) -> NoiseCurve | Reconstruction | None:
    """Parse the `lensing_noise` and `reconstruction` options.

    Return a table of the noise, the settings with which to compute it, or None if it is zero or
    is not needed.
    """
    settings = options.parse_mapping(
        options.default_to_empty(reconstruction), ("estimators", "t", "p"), "reconstruction"
    )
    if isinstance(lensing_noise, Mapping):
        curve = read_noise_curve(lensing_noise, "lensing_noise", lensing=True)
        if instrument.noise_scale != 1:
            raise InputError(
                "noise_scale cannot change a table of lensing noise. Leave lensing_noise out, so "
                "that it is computed from the scaled maps."
            )
        if "pp" in ell_ranges:
            curve.require_multipole_range(*ell_ranges["pp"], "ell_ranges.pp")
        return curve
    if lensing_noise == 0:
        return None
    if isinstance(lensing_noise, str) and ("." in lensing_noise or "/" in lensing_noise):
        raise InputError(
            f"lensing_noise: say how to read the file, as in {{file: {lensing_noise}, column: 2, "
            "convention: deflection}. The convention is potential, deflection or convergence."
        )
    method = "iterative" if lensing_noise is None else lensing_noise
    method = options.parse_choice(method, RECONSTRUCTION_METHODS, "lensing_noise")
    if "pp" not in ell_ranges:
        return None
    return _build_reconstruction(method, settings, ell_ranges, instrument)


def _build_reconstruction(
    method: str, settings: Mapping[str, Any], ell_ranges: EllRanges, instrument: Instrument
) -> Reconstruction:
    """Complete the `reconstruction` option's `settings`, and check that their maps have noise."""
    spectra_with_noise = {*instrument.noise_curves, *instrument.channels}
    available_estimators = [
        name for name in ESTIMATORS if {2 * field for field in name} <= spectra_with_noise
    ]
    requested_estimators = settings.get("estimators", available_estimators or ESTIMATORS)
    estimators = tuple(
        options.parse_choice(name.lower(), ESTIMATORS, "reconstruction.estimators")
        for name in options.parse_names(requested_estimators, "estimators")
    )
    if not estimators:
        raise InputError("reconstruction.estimators must name at least one estimator.")

    lmax = max(last for _, last in ell_ranges.values())
    default_temperature_lmax = min(lmax, DEFAULT_RECONSTRUCTION_TEMPERATURE_LMAX)
    temperature_lmax = ell_ranges["tt"][1] if "tt" in ell_ranges else default_temperature_lmax
    polarization_lmax = ell_ranges["ee"][1] if "ee" in ell_ranges else lmax
    default_ranges = {
        "t": instrument.get_noise_range("tt", temperature_lmax),
        "p": instrument.get_noise_range("ee", polarization_lmax),
    }
    map_ranges = {
        key: _parse_ell_range(settings.get(key, default_range), f"reconstruction.{key}")
        for key, default_range in default_ranges.items()
    }
    for field in sorted(set("".join(estimators))):
        key = "t" if field == "t" else "p"
        instrument.require_noise(2 * field, *map_ranges[key], f"reconstruction.{key}")
    return Reconstruction(estimators, map_ranges["t"], map_ranges["p"], method)
