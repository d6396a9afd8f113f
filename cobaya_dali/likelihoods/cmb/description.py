"""The description of one patch of a mock CMB experiment, for the report and its figure."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cobaya_dali.io.formats.curves_file import Curves
from cobaya_dali.likelihoods.cmb.patch import Patch
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.physics.bands import Bands, select_nodes
from cobaya_dali.physics.cmb.instrument import LENSING_CONVENTIONS
from cobaya_dali.physics.cmb.lensed_likelihood import LensedSpectra
from cobaya_dali.physics.cmb.spectra import CMBSpectra
from cobaya_dali.problem.measurements import Measurement
from cobaya_dali.report.figures.experiment import ExperimentPart

# The option that holds the white-noise level of each spectrum.
NOISE_LEVEL_OPTIONS = {"tt": "noise_uk_arcmin", "ee": "polarisation_noise_uk_arcmin"}
# Options that are reported unchanged, and only if they are set.
VERBATIM_OPTIONS = ("tau_error", "delensed", "lensing_covariance", "knees", "noise_files")


def describe_patch(
    likelihood_name: str, patch: Patch, measurement: Measurement, fiducial: Mapping[str, float]
) -> ExperimentPart:
    """Return the resolved options of `patch`, and curves of its signal and noise.

    CMB curves are D_l = l (l + 1) C_l / 2 pi in uK^2. The lensing curve is the convergence's C_L.
    """
    spectra = (
        measurement.gaussian_spectra if isinstance(measurement, LensedSpectra) else measurement
    )
    assert isinstance(spectra, CMBSpectra)
    preset_name = patch.options["preset"]
    notes = [] if preset_name in (None, likelihood_name) else [preset_name]
    notes += patch.options.get("notes", [])
    title = f"{likelihood_name} ({', '.join(notes)})" if notes else likelihood_name
    curves = []
    for name, ell_range in patch.ell_ranges.items():
        if name == "te":
            continue
        ell = select_nodes(*ell_range)
        if name == "pp":
            factor = LENSING_CONVENTIONS["convergence"](1.0 * ell)
        else:
            factor = ell * (ell + 1) / (2 * np.pi)
        components = _compute_components(patch, spectra, name, ell, fiducial)
        scaled_components = {label: factor * values for label, values in components.items()}
        curves.append(Curves(title, name, ell, scaled_components))
    return ExperimentPart(title, _collect_settings(patch), curves)


def _compute_components(
    patch: Patch, spectra: CMBSpectra, name: str, ell: Array, fiducial: Mapping[str, float]
) -> dict[str, Array]:
    """Return C_l at `ell` of the signal, the noise and any foregrounds of spectrum `name`.

    The foregrounds are those of the channel with the lowest median noise.
    """
    lmax = spectra.layout.lmax
    noise = spectra.noise[name] if name == "pp" else patch.instrument.compute_noise(name, lmax)
    signal = spectra.get_signal(spectra.data, name, 0, lmax)
    components = {"signal": signal[ell], "noise": noise[ell]}
    channels = patch.channels
    if name != "pp" and channels is not None and patch.options["foregrounds"]:
        channel_index = np.median(channels.compute_noise(name, lmax)[:, ell], axis=1).argmin()
        values = {**patch.nuisance_defaults, **fiducial}
        foregrounds = channels.compute_foregrounds(Bands.from_multipoles(ell), (name,), values)
        components["foregrounds"] = foregrounds[0, :, channel_index, channel_index]
        components["cleaned_noise"] = spectra.noise[name][ell]
    return components


def _collect_settings(patch: Patch) -> dict[str, Any]:
    """Return the resolved options that the summary records."""
    multipoles = {name: f"{first} to {last}" for name, (first, last) in patch.ell_ranges.items()}
    settings: dict[str, Any] = {"fsky": patch.fsky, "multipoles": multipoles}
    for name, option in NOISE_LEVEL_OPTIONS.items():
        if name in patch.instrument.channels:
            channels = patch.instrument.channels[name]
            settings["beam_arcmin"] = [float(channel.beam_arcmin) for channel in channels]
            settings[option] = [float(channel.noise_uk_arcmin) for channel in channels]
    if patch.channels is not None:
        settings["frequencies_ghz"] = patch.channels.frequencies_ghz.tolist()
        if patch.options["foregrounds"]:
            settings["foregrounds"] = patch.options["foregrounds"]
            settings["galaxy_scale"] = patch.channels.galaxy_scales
    if "pp" in patch.ell_ranges or patch.options["delensed"]:
        lensing_noise = patch.options["lensing_noise"]
        settings["lensing_noise"] = "iterative" if lensing_noise is None else lensing_noise
    for option in VERBATIM_OPTIONS:
        if patch.options[option]:
            settings[option] = patch.options[option]
    return settings
