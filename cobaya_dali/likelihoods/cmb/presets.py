"""MockCMB's presets, and the resolution of a user's options into those of each patch.

The options of a patch are those of MockCMB.yaml, and these internal ones:

    is_tau_error_from_preset   Whether the user left `tau_error` unset.
    map_ranges                 The instrument's `ell_ranges`, before their division into patches.
    galaxy_fsky                The sky fraction for `galaxy_scale: fsky`, if it is not `fsky`.
    notes                      Labels that distinguish the patch in the report.
"""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from cobaya_dali import options
from cobaya_dali.errors import InputError
from cobaya_dali.likelihoods.cmb.experiment import parse_ell_ranges
from cobaya_dali.likelihoods.common.package_data import load_package_yaml
from cobaya_dali.physics.bands import EllRanges
from cobaya_dali.physics.cmb.spectra import CORRELATED_SPECTRA

type PatchOptions = dict[str, Any]

# These describe the sky or the analysis, so a satellite inherits them from the ground experiment.
INHERITED_OPTIONS = (
    "foregrounds",
    "python_path",
    "lensed",
    "lensing_covariance",
    "bb_lensing_residual",
)
# Options that hold mappings, whose entries a sweep may change individually.
NESTED_OPTIONS = ("ell_ranges", "knees", "reconstruction", "satellite")
# Empirical: a satellite's sky outside the ground experiment's is dropped below this fraction.
MIN_REMAINING_FSKY = 0.01
# `tau_error` represents the polarization below this multipole.
REIONIZATION_MULTIPOLE = 30
TEMPERATURE_NOISE = "noise_uk_arcmin"
POLARIZATION_NOISE = "polarisation_noise_uk_arcmin"


def get_cmb_preset(name: Any) -> PatchOptions:
    """Return a copy of the options that preset `name` sets. It is empty if `name` is None."""
    if name is None:
        return {}
    presets = load_package_yaml("cmb_presets.yaml")
    return copy.deepcopy(presets[options.parse_choice(name, presets, "preset")])


def get_nuisance_priors(spectrum_names: Iterable[str]) -> dict[str, Any]:
    """Return the priors of the parameters that a preset marginalizes for `spectrum_names`."""
    used_names = set(spectrum_names)
    priors: dict[str, Any] = {}
    for name, spectrum_priors in load_package_yaml("cmb_nuisance.yaml").items():
        if name in used_names:
            priors |= spectrum_priors
    return priors


def has_reionization_multipoles(ell_ranges: EllRanges) -> bool:
    """Return whether `ell_ranges` include the low multipoles of EE, which measure tau."""
    return "ee" in ell_ranges and ell_ranges["ee"][0] < REIONIZATION_MULTIPOLE


def resolve_patch_options(user_options: Mapping[str, Any]) -> list[PatchOptions]:
    """Return the options of each patch: the main experiment's first, then any satellite's."""
    ground = _apply_preset(user_options)
    if not ground["satellite"]:
        return _split_b_mode_patch(ground)
    satellite = _resolve_satellite(user_options, ground["satellite"])
    satellite_patches = []
    for patch in _split_b_mode_patch(satellite):
        satellite_patches += _exclude_ground_modes(patch, ground)
    if not satellite_patches:
        raise InputError("satellite: the ground experiment leaves it no sky and no multipoles.")
    return [*_split_b_mode_patch(ground), *satellite_patches]


def _resolve_satellite(user_options: Mapping[str, Any], satellite_option: Any) -> PatchOptions:
    """Return the complete options of the satellite that `satellite_option` specifies."""
    allowed_names = [name for name in user_options if name not in ("fiducial", "satellite")]
    overrides = options.parse_mapping(satellite_option, allowed_names, "satellite")
    preset_overrides = get_cmb_preset(user_options["preset"]).get("satellite", {})
    overrides = options.merge_nested(preset_overrides, overrides)
    if user_options["tau_error"] is not None and overrides.get("tau_error") is None:
        # There is one measurement of tau, so the user's replaces that of the satellite's preset.
        overrides["tau_error"] = False
    inherited = {name: user_options[name] for name in INHERITED_OPTIONS}
    satellite = _apply_preset(dict.fromkeys(user_options) | inherited | overrides)
    if satellite["satellite"]:
        raise InputError(f"satellite: {overrides['preset']} has a satellite itself. Name that one.")
    if satellite["channel_prefix"] is None:
        instrument_name = overrides.get("preset", "satellite").split("_")[0]
        satellite["channel_prefix"] = f"{instrument_name}_"
    return satellite


def _split_b_mode_patch(experiment: PatchOptions) -> list[PatchOptions]:
    """Return one patch, or two if `bb_fsky` gives the B modes a separate sky fraction."""
    if experiment["bb_fsky"] is None:
        return [experiment]
    fsky = options.parse_number(experiment["fsky"], "fsky", above=0, maximum=1)
    bb_fsky = options.parse_number(experiment["bb_fsky"], "bb_fsky", above=0, maximum=fsky)
    ell_ranges = parse_ell_ranges(experiment["ell_ranges"])
    if "bb" not in ell_ranges:
        return [experiment]
    bb_range = ell_ranges.pop("bb")
    b_mode_patch = experiment | {"fsky": bb_fsky, "ell_ranges": {"bb": bb_range}}
    if not ell_ranges:
        return [b_mode_patch]
    main_patch = experiment | {"ell_ranges": ell_ranges}
    return [main_patch, _add_note(b_mode_patch, "B modes") | {"tau_error": None}]


def _add_note(patch: PatchOptions, note: str) -> PatchOptions:
    """Return a copy of `patch` with `note` appended to its labels."""
    return patch | {"notes": [*patch.get("notes", ()), note]}


def _apply_preset(user_options: Mapping[str, Any]) -> PatchOptions:
    """Fill the unset options from the preset, and keep related options consistent."""
    preset = get_cmb_preset(user_options["preset"])
    explicit = {name: value for name, value in user_options.items() if value is not None}
    resolved = {**user_options, **preset, **explicit}
    resolved["is_tau_error_from_preset"] = "tau_error" not in explicit
    resolved["map_ranges"] = resolved["ell_ranges"]
    if "fsky" in explicit:
        resolved["bb_fsky"] = user_options["bb_fsky"]
    if POLARIZATION_NOISE in preset:
        if TEMPERATURE_NOISE not in preset and TEMPERATURE_NOISE not in explicit:
            levels = options.parse_array(resolved[POLARIZATION_NOISE], POLARIZATION_NOISE)
            resolved[TEMPERATURE_NOISE] = levels / np.sqrt(2)
        if TEMPERATURE_NOISE in explicit and POLARIZATION_NOISE not in explicit:
            resolved[POLARIZATION_NOISE] = _scale_polarization_noise(preset, explicit)
    if resolved["tau_error"] and has_reionization_multipoles(
        parse_ell_ranges(resolved["ell_ranges"])
    ):
        if "tau_error" in explicit:
            raise InputError(
                f"tau_error stands for EE below l = {REIONIZATION_MULTIPOLE}, so that would count "
                "twice. Start ell_ranges.ee there, or leave tau_error out."
            )
        resolved["tau_error"] = None
    return resolved


def _scale_polarization_noise(preset: PatchOptions, explicit: PatchOptions) -> Any:
    """Return the `explicit` temperature noise times the preset's polarization-to-temperature ratio.

    The result is None, which selects the default ratio, if the preset has no ratio for those
    channels.
    """
    levels = options.parse_array(explicit[TEMPERATURE_NOISE], TEMPERATURE_NOISE)
    if "frequencies_ghz" in explicit or TEMPERATURE_NOISE not in preset:
        return None
    if levels.shape not in {(1,), np.shape(preset[TEMPERATURE_NOISE])}:
        return None
    return levels * preset[POLARIZATION_NOISE] / preset[TEMPERATURE_NOISE]


def _exclude_ground_modes(satellite: PatchOptions, ground: PatchOptions) -> list[PatchOptions]:
    """Return the patches of `satellite` that share no mode with `ground`.

    The satellite's whole sky keeps the multipoles below the ground experiment's first, and the
    spectra that the ground experiment does not use. The others are kept on the remaining sky.
    """
    whole_sky_ranges, remaining_sky_ranges = _split_satellite_ranges(satellite, ground)
    fsky = options.parse_number(satellite["fsky"], "satellite.fsky")
    remaining_fsky = fsky - options.parse_number(ground["fsky"], "fsky")
    patches = []
    if whole_sky_ranges:
        patch = _add_note(satellite, "its whole sky") | {"ell_ranges": whole_sky_ranges}
        lmax = max(last for _, last in whole_sky_ranges.values())
        if lmax < REIONIZATION_MULTIPOLE and "bb" not in whole_sky_ranges:
            # At the lowest multipoles, lensing correlates only B modes.
            patch["lensing_covariance"] = False
        patches.append(patch)
    if remaining_sky_ranges and remaining_fsky >= MIN_REMAINING_FSKY:
        patch = _add_note(satellite, "the rest of its sky") | {
            "ell_ranges": remaining_sky_ranges,
            "fsky": remaining_fsky,
            "sky": "north",
            # The ground experiment has the cleanest sky, so the Galaxy here is as bright as on the
            # satellite's whole sky.
            "galaxy_fsky": fsky,
        }
        if patches:
            # Only the first patch measures tau.
            patch["tau_error"] = None
        patches.append(patch)
    return patches


def _split_satellite_ranges(
    satellite: PatchOptions, ground: PatchOptions
) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
    """Return the satellite's multipole ranges on its whole sky, and on the remaining sky."""
    ground_ranges = parse_ell_ranges(ground["ell_ranges"])
    whole_sky_ranges = {}
    remaining_sky_ranges = {}
    for name, (first, last) in parse_ell_ranges(satellite["ell_ranges"]).items():
        if name == "pp" and name in ground_ranges:
            # A lensing map is made from high multipoles, which the ground experiment uses.
            split_ell = first
        else:
            related_names = CORRELATED_SPECTRA if name in CORRELATED_SPECTRA else (name,)
            ground_starts = [ground_ranges[key][0] for key in related_names if key in ground_ranges]
            split_ell = min(ground_starts, default=last + 1)
        if first < split_ell:
            whole_sky_ranges[name] = [first, min(last, split_ell - 1)]
        if last >= split_ell:
            remaining_sky_ranges[name] = [max(first, split_ell), last]
    return whole_sky_ranges, remaining_sky_ranges
