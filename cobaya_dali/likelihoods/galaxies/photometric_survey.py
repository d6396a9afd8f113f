"""A photometric survey: its fields, their windows, and the spectra that it uses."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from cobaya_dali.errors import InputError
from cobaya_dali.io.tables.table import read_numeric_table
from cobaya_dali.likelihoods.common.package_data import PACKAGE_DATA_DIRECTORY
from cobaya_dali.likelihoods.galaxies.samples import (
    FORMULA_KEYS,
    MAX_BIAS,
    GalaxySample,
    parse_bin_edges,
    parse_bin_values,
)
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.options import (
    parse_array,
    parse_choice,
    parse_integer,
    parse_mapping,
    parse_number,
    parse_number_mapping,
)
from cobaya_dali.physics.galaxies.limber import LimberProjection
from cobaya_dali.physics.galaxies.redshift_grid import RedshiftGrid

# The allowed keys of the `sources` option.
SOURCE_KEYS = ("file", "density", "ell_max", *FORMULA_KEYS)
# The allowed keys of the `lenses` option.
LENS_KEYS = (*SOURCE_KEYS, "bias", "bias_edges")
# The amplitude of intrinsic alignments, and its exponents in 1 + z and in luminosity.
ALIGNMENT_PARAMETERS = ("A_IA", "eta_IA", "beta_IA")
# The proposal width of each family of nuisance parameters: about its error with the others fixed.
PHOTOMETRIC_PROPOSALS = {
    "b": 0.002,
    "m": 0.002,
    "dz_source": 0.001,
    "dz_lens": 0.001,
    **dict.fromkeys(ALIGNMENT_PARAMETERS, 0.05),
}


class PhotometricSurvey:
    """The n fields of a survey: the shear of each source bin, then the counts of each lens bin.

    Attributes
    ----------
    options : mapping
        The likelihood's options, with the preset and the defaults applied.
    ell_max, noise : (n,) arrays
        The last multipole and the white noise spectrum of each field.
    nuisance_defaults : dict
        The value of each nuisance parameter when it is absent from `params`.
    nuisance_families : dict
        {family: {parameter name: factor on the width of its Gaussian prior}}.
    spectrum_mask : (n, n) bool array or None
        The spectra of a Gaussian likelihood, or None for the exact likelihood of all spectra.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options
        self.fsky = parse_number(options["fsky"], "fsky", above=0, maximum=1)
        self.ell_min = parse_integer(options["ell_min"], "ell_min", minimum=2)
        self.sources = self._parse_sample("sources", SOURCE_KEYS)
        self.lenses = self._parse_sample("lenses", LENS_KEYS)
        candidates = {"sources": self.sources, "lenses": self.lenses}
        samples = {option: sample for option, sample in candidates.items() if sample}
        if not samples:
            raise InputError("Give sources, lenses or both, or a preset.")
        self.grid = RedshiftGrid.from_distributions(
            {option: sample.distributions for option, sample in samples.items()}
        )
        self.lens_count = len(self.lenses) if self.lenses else 0
        self.ell_max = np.concatenate([sample.ell_max for sample in samples.values()])
        self.noise = np.concatenate([sample.shot_noise for sample in samples.values()])

        self.nuisance_defaults: dict[str, float] = {}
        self.nuisance_families: dict[str, dict[str, float]] = {
            family: {} for family in PHOTOMETRIC_PROPOSALS
        }
        # The latest shifts of each family, and the slice fractions for them.
        self._fraction_cache: dict[str, tuple[list[float], Array]] = {}
        # With `bias_edges`, the index of the bias parameter that applies to each slice.
        self._bias_indices: Array | None = None
        if self.lenses:
            self._configure_lenses(self.lenses)
        if self.sources:
            self._configure_sources(self.sources)
        uses_all_spectra = options["spectra"] in (None, "all")
        self.spectrum_mask = None if uses_all_spectra else self._parse_spectrum_mask()

    def _parse_sample(self, option: str, allowed_keys: tuple[str, ...]) -> GalaxySample | None:
        if self.options[option] in (None, False):
            return None
        entries = parse_mapping(self.options[option], allowed_keys, option)
        entries = {key: value for key, value in entries.items() if value is not None}
        return GalaxySample.from_option(entries, option, self.ell_min)

    def _add_bin_parameters(
        self, family: str, defaults: Array, width_factors: Array | float = 1.0
    ) -> None:
        """Add the nuisance parameters `family`_1, `family`_2, ..., one for each of `defaults`."""
        prefix = self.options["prefix"] or ""
        names = [f"{prefix}{family}_{index + 1}" for index in range(len(defaults))]
        factors = np.broadcast_to(width_factors, len(names)).tolist()
        self.nuisance_defaults |= dict(zip(names, defaults.tolist()))
        self.nuisance_families[family] = dict(zip(names, factors))

    def _configure_lenses(self, lenses: GalaxySample) -> None:
        """Add the bias and the redshift shift parameters."""
        entries = self.options["lenses"]
        bias_count = len(lenses)
        if entries.get("bias_edges") not in (None, False):
            edges = parse_bin_edges(entries["bias_edges"], "lenses.bias_edges")
            self._bias_indices = np.digitize(self.grid.z, edges[1:-1])
            bias_count = len(edges) - 1
        biases = parse_bin_values(entries.get("bias", 1), bias_count, "lenses.bias", 0, MAX_BIAS)
        self._add_bin_parameters("b", biases)
        self._add_bin_parameters("dz_lens", np.zeros(len(lenses)), 1 + lenses.distributions.means)

    def _configure_sources(self, sources: GalaxySample) -> None:
        """Apply the shape noise, and add the alignment, calibration and shift parameters."""
        options = self.options
        shape_noise = parse_number(options["shape_noise"], "shape_noise", above=0)
        self.noise[: len(sources)] *= shape_noise**2

        pivot = parse_number(options["alignment_pivot"], "alignment_pivot", minimum=0)
        z = self.grid.z
        # The logarithms, (2, s), of the factors whose exponents are eta_IA and beta_IA.
        self._log_alignment_factors = np.log([(1 + z) / (1 + pivot), _interpolate_luminosity(z)])
        values = parse_number_mapping(options["alignment"] or {}, ALIGNMENT_PARAMETERS, "alignment")
        for family in ALIGNMENT_PARAMETERS:
            name = f"{options['prefix'] or ''}{family}"
            self.nuisance_defaults[name] = values.get(family, 0.0)
            self.nuisance_families[family] = {name: 1.0}

        zeros = np.zeros(len(sources))
        self._add_bin_parameters("m", zeros)
        self._add_bin_parameters("dz_source", zeros, 1 + sources.distributions.means)

    def _parse_spectrum_mask(self) -> Array:
        """Return the symmetric mask, (n, n), of the spectra that the `spectra` option selects."""
        source_count = len(self.sources) if self.sources else 0
        field_count = source_count + self.lens_count
        shear = slice(source_count)
        galaxies = slice(source_count, None)
        block_slices = {
            "shear": (shear, shear),
            "clustering": (galaxies, galaxies),
            "galaxy_shear": (galaxies, shear),
        }
        mask = np.zeros((field_count, field_count), dtype=bool)
        for kind, pairs in parse_mapping(self.options["spectra"], block_slices, "spectra").items():
            block = mask[block_slices[kind]]
            if pairs and block.size:
                block |= _parse_bin_pairs(pairs, block.shape, f"spectra.{kind}")
        if not mask.any():
            raise InputError("The option spectra chooses none of the spectra of this survey.")
        return mask | mask.T

    def _get_family_values(self, family: str, params: Mapping[str, float]) -> list[float]:
        names = self.nuisance_families[family]
        return [params.get(name, self.nuisance_defaults[name]) for name in names]

    def _compute_slice_fractions(
        self, shift_family: str, sample: GalaxySample, params: Mapping[str, float]
    ) -> Array:
        """Return each shifted bin's fraction in each slice. It is cached until a shift changes."""
        shifts = self._get_family_values(shift_family, params)
        cached = self._fraction_cache.get(shift_family)
        if cached is not None and cached[0] == shifts:
            return cached[1]
        fractions = sample.distributions.compute_slice_fractions(self.grid.edges, shifts)
        self._fraction_cache[shift_family] = shifts, fractions
        return fractions

    def compute_biases(self, params: Mapping[str, float]) -> Array:
        """Return each field's bias on the grid's slices, (n, s), with zero for shear."""
        biases = np.zeros((len(self.noise), len(self.grid.z)))
        if self.lenses:
            values = np.array(self._get_family_values("b", params))
            indices = self._bias_indices
            biases[-self.lens_count :] = values[:, None] if indices is None else values[indices]
        return biases

    def compute_windows(self, projection: LimberProjection, params: Mapping[str, float]) -> Array:
        """Return each field's window on the grid's slices, (n, s)."""
        windows = self.compute_biases(params)
        if self.lenses:
            fractions = self._compute_slice_fractions("dz_lens", self.lenses, params)
            windows[-self.lens_count :] *= projection.compute_density_window(fractions)
        if self.sources:
            fractions = self._compute_slice_fractions("dz_source", self.sources, params)
            amplitude, *exponents = (
                self._get_family_values(family, params)[0] for family in ALIGNMENT_PARAMETERS
            )
            evolution = np.exp(exponents @ self._log_alignment_factors)
            alignment = projection.compute_alignment_window(fractions, amplitude * evolution)
            shear = projection.compute_shear_window(fractions)
            calibrations = 1 + np.array(self._get_family_values("m", params))[:, None]
            windows[: len(self.sources)] = calibrations * (shear + alignment)
        return windows


def _parse_bin_pairs(value: Any, shape: tuple[int, ...], option: str) -> Array:
    """Convert "all", "auto" or a list of pairs of one-based bin numbers to a mask of `shape`."""
    if isinstance(value, str):
        choices = ("all",) if option.endswith("galaxy_shear") else ("all", "auto")
        if parse_choice(value, choices, option) == "all":
            return np.ones(shape, dtype=bool)
        return np.eye(shape[0], dtype=bool)
    pairs = parse_array(value, option)
    if pairs.ndim != 2 or pairs.shape[1] != 2:
        raise InputError(f"{option} must be all, auto, false or a list of pairs of bins.")
    mask = np.zeros(shape, dtype=bool)
    for first, second in pairs.tolist():
        row = parse_integer(first, f"A bin in {option}", minimum=1, maximum=shape[0])
        column = parse_integer(second, f"A bin in {option}", minimum=1, maximum=shape[1])
        mask[row - 1, column - 1] = True
    return mask


@cache
def _load_luminosity_table() -> Array:
    return read_numeric_table(PACKAGE_DATA_DIRECTORY / "mean_luminosity.txt")


def _interpolate_luminosity(z: Array) -> Array:
    """Return the mean luminosity of Euclid's sources over the characteristic luminosity."""
    return np.interp(z, *_load_luminosity_table().T)
