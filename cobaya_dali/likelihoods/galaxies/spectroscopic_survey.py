"""Parsing of the options of a spectroscopic survey."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from cobaya_dali.errors import InputError
from cobaya_dali.io.tables.spectroscopic_bins import MAX_GALAXY_REDSHIFT, read_spectroscopic_bins
from cobaya_dali.likelihoods.galaxies.presets import apply_galaxy_preset, parse_nuisance_priors
from cobaya_dali.likelihoods.galaxies.samples import MAX_BIAS, MAX_BIN_COUNT, parse_bin_values
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.options import parse_array, parse_number

# The area of the full sky.
FULL_SKY_SQUARE_DEGREES = 4 * np.pi * np.degrees(1) ** 2
# For the options that neither the user nor a preset sets.
SPECTROSCOPIC_DEFAULTS = {"k_min": 0.001, "k_max": 0.2, "redshift_error": 0.001, "prefix": "spec_"}
# The proposal width of each family of nuisance parameters. P_shot is in Mpc^3.
SPECTROSCOPIC_PROPOSALS = {"b": 0.003, "P_shot": 20.0}
# The lower input limit on `k_min` and `k_max`, in h/Mpc.
MIN_WAVENUMBER = 5e-4
# The upper one. The model applies to quasi-linear scales only.
MAX_WAVENUMBER = 1.0
# Detects wrong units: every density in (h/Mpc)^3 is below this, and no survey's dN/dz per deg^2 is.
MIN_SURFACE_DENSITY = 0.5


class SpectroscopicSurvey:
    """The b redshift bins of a survey, and their nuisance parameters.

    Attributes
    ----------
    options : dict
        The likelihood's options, with the preset and the defaults applied.
    z_min, z_max, k_min, k_max : (b,) arrays
        The limits of each bin. Wavenumbers are in h/Mpc.
    galaxy_counts : (b,) array
        The number of galaxies that each bin would have on the full sky.
    nuisance_defaults, nuisance_priors : dict
        The value of each nuisance parameter when it is absent from `params`, and the priors of
        those that are sampled.
    """

    def __init__(self, user_options: Mapping[str, Any]) -> None:
        options = apply_galaxy_preset(user_options, "spectroscopic")
        for name, default in SPECTROSCOPIC_DEFAULTS.items():
            if options[name] is None:
                options[name] = default
        self.options = options
        self.fsky = parse_number(options["fsky"], "fsky", above=0, maximum=1)
        self.z_min, self.z_max, self._surface_densities, biases = _parse_bins(options["bins"]).T
        bin_count = len(biases)
        bin_widths = self.z_max - self.z_min
        self.galaxy_counts = self._surface_densities * bin_widths * FULL_SKY_SQUARE_DEGREES
        k_limits = MIN_WAVENUMBER, MAX_WAVENUMBER
        self.k_min = parse_bin_values(options["k_min"], bin_count, "k_min", *k_limits)
        self.k_max = parse_bin_values(options["k_max"], bin_count, "k_max", *k_limits)
        if (self.k_min >= self.k_max).any():
            raise InputError("k_max must be above k_min in every bin.")
        self.redshift_error = parse_number(
            options["redshift_error"], "redshift_error", minimum=0, maximum=0.1
        )

        self._family_names = {
            family: [f"{options['prefix']}{family}_{index + 1}" for index in range(bin_count)]
            for family in SPECTROSCOPIC_PROPOSALS
        }
        self.nuisance_defaults = dict(zip(self._family_names["b"], biases.tolist()))
        self.nuisance_defaults |= dict.fromkeys(self._family_names["P_shot"], 0.0)
        families = {
            family: dict.fromkeys(names, 1.0) for family, names in self._family_names.items()
        }
        self.nuisance_priors = parse_nuisance_priors(
            options["nuisance"], families, SPECTROSCOPIC_PROPOSALS
        )

    def get_nuisance_values(self, params: Mapping[str, float]) -> Array:
        """Return each bin's bias and additional shot noise in Mpc^3, with shape (2, b)."""
        values = {**self.nuisance_defaults, **params}
        return np.array([[values[name] for name in names] for names in self._family_names.values()])

    def get_report_settings(self) -> dict[str, Any]:
        """Return the resolved options that the report page lists."""
        return {
            "fsky": self.fsky,
            "redshifts": [f"{low:g} to {high:g}" for low, high in zip(self.z_min, self.z_max)],
            "dN/dz per deg^2": self._surface_densities.tolist(),
            "k_min": self.k_min.tolist(),
            "k_max": self.k_max.tolist(),
            "redshift_error": self.redshift_error,
        }


def _parse_bins(value: Any) -> Array:
    """Return rows of (z_min, z_max, dN/dz per deg^2, bias), from a file path or a nested list."""
    if value is None:
        raise InputError("Give bins, or a preset.")
    is_path = isinstance(value, str | os.PathLike)
    rows = read_spectroscopic_bins(value) if is_path else parse_array(value, "bins")
    if rows.ndim != 2 or rows.shape[1] != 4 or len(rows) > MAX_BIN_COUNT:
        raise InputError(
            f"bins must be up to {MAX_BIN_COUNT} rows of [z_min, z_max, dN/dz per deg^2, bias]."
        )
    for number, (z_min, z_max, surface_density, bias) in enumerate(rows.tolist(), start=1):
        parse_number(z_min, f"bins: z_min of bin {number}", minimum=0)
        parse_number(
            z_max, f"bins: z_max of bin {number}", above=z_min, maximum=MAX_GALAXY_REDSHIFT
        )
        parse_number(surface_density, f"bins: dN/dz of bin {number}", above=0)
        parse_number(bias, f"bins: the bias of bin {number}", above=0, maximum=MAX_BIAS)
    if rows[:, 2].max() < MIN_SURFACE_DENSITY:
        raise InputError(
            f"bins: the values in column 3 are all below {MIN_SURFACE_DENSITY}, so they look like "
            "densities in space. Give dN/dz per deg^2."
        )
    sorted_rows = rows[np.argsort(rows[:, 0])]
    overlaps_previous = sorted_rows[1:, 0] < sorted_rows[:-1, 1] - 1e-9
    if overlaps_previous.any():
        overlap_z = sorted_rows[overlaps_previous.argmax() + 1, 0]
        raise InputError(
            f"bins overlap at z = {overlap_z:g}, so that volume would count twice. Join the "
            "tracers that share it into one row."
        )
    return rows
