"""The presets of the galaxy surveys, and the priors of their nuisance parameters."""

import copy
from collections.abc import Mapping
from typing import Any

from cobaya_dali.errors import InputError
from cobaya_dali.likelihoods.common.package_data import load_package_yaml
from cobaya_dali.likelihoods.galaxies.samples import EXCLUSIVE_SAMPLE_KEYS
from cobaya_dali.options import merge_nested, parse_array, parse_choice, parse_mapping, parse_number

# The user's entries in these options are merged with the preset's. Other options are replaced.
MERGED_OPTIONS = ("sources", "lenses", "nuisance")


def apply_galaxy_preset(user_options: Mapping[str, Any], survey_kind: str) -> dict[str, Any]:
    """Return `user_options` with its None values filled from the preset that it names.

    `survey_kind` is "photometric" or "spectroscopic".
    """
    presets = load_package_yaml("galaxy_presets.yaml")[survey_kind]
    preset = {}
    if user_options["preset"] is not None:
        preset = copy.deepcopy(presets[parse_choice(user_options["preset"], presets, "preset")])
    explicit_options = {name: value for name, value in user_options.items() if value is not None}
    resolved = {**user_options, **preset, **explicit_options}
    for name in MERGED_OPTIONS:
        if name in preset and isinstance(user_options[name], Mapping):
            resolved[name] = merge_nested(preset[name], user_options[name], EXCLUSIVE_SAMPLE_KEYS)
    return resolved


def parse_nuisance_priors(
    value: Any, families: Mapping[str, Mapping[str, float]], proposals: Mapping[str, float]
) -> dict[str, Any]:
    """Convert the `nuisance` option to the priors that `build_nuisance_entries` takes.

    Parameters
    ----------
    value
        {family: Gaussian width, [min, max] or false}, or None.
    families
        {family: {parameter name: factor on the Gaussian width}}.
    proposals
        The proposal width of each family.
    """
    priors: dict[str, Any] = {}
    for family, prior in parse_mapping(value or {}, families, "nuisance").items():
        if not prior:
            continue
        option = f"nuisance.{family}"
        for name, width_factor in families[family].items():
            if isinstance(prior, list | tuple):
                bounds = parse_array(prior, option).tolist()
                if len(bounds) != 2 or not bounds[0] < bounds[1]:
                    raise InputError(f"{option} must be a Gaussian's width, [min, max] or false.")
                priors[name] = {"range": bounds, "proposal": proposals[family]}
            else:
                sigma = width_factor * parse_number(prior, option, above=0)
                priors[name] = {"sigma": sigma, "proposal": min(sigma, proposals[family])}
    return priors
