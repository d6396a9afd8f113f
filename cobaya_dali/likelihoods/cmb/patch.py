"""One instrument on one patch of sky: the spectra that it requires, and their likelihood."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cobaya_dali import options
from cobaya_dali.errors import InputError
from cobaya_dali.io.cache.disk_cache import load_or_compute
from cobaya_dali.io.tables.noise_curves import NoiseCurve
from cobaya_dali.likelihoods.cmb.channels import FrequencyChannels
from cobaya_dali.likelihoods.cmb.experiment import (
    Instrument,
    parse_bin_edges,
    parse_ell_ranges,
    parse_lensing_noise,
)
from cobaya_dali.likelihoods.common.footprints import is_overlap_unavoidable
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.physics.bands import Bands
from cobaya_dali.physics.cmb.channel_spectra import ChannelSpectra, group_bands
from cobaya_dali.physics.cmb.lensed_likelihood import (
    Delensing,
    LensedSpectra,
    build_lensing_response,
    compute_lensing_modes,
)
from cobaya_dali.physics.cmb.lensing_reconstruction import Reconstruction
from cobaya_dali.physics.cmb.spectra import (
    AUTO_SPECTRA,
    CMB_SPECTRA,
    CORRELATED_SPECTRA,
    UNLENSED_PREFIX,
    CMBSpectra,
    SpectrumLayout,
)
from cobaya_dali.problem.measurements import Measurement

log = logging.getLogger("cobaya_dali.mockcmb")

# The option, and nuisance parameter, for the fraction of the lensing B modes that remains.
BB_RESIDUAL = "bb_lensing_residual"
# Lensing moves power down from high multipoles, so the theory must extend beyond the multipoles
# that are used: at least to this lmax, and by this margin. Empirical: lensed spectra are then
# accurate to 0.1% for CAMB and 0.8% for CLASS.
MIN_LENSED_LMAX = 2500
LENSING_ELL_MARGIN = 1000


class Patch:
    """One instrument on one patch of sky, built from the options of MockCMB.yaml.

    Attributes
    ----------
    options : mapping
        The resolved options, from `resolve_patch_options`.
    nuisance_defaults : dict
        The value of each nuisance parameter unless it is in `params`.
    channels : FrequencyChannels or None
        None if the channels are combined by inverse variance.
    layout : SpectrumLayout
        The layout of the theory spectra, with which the observables begin.
    """

    def __init__(self, patch_options: Mapping[str, Any]) -> None:
        self.options = patch_options
        self.fsky = options.parse_number(patch_options["fsky"], "fsky", above=0, maximum=1)
        self.ell_ranges = parse_ell_ranges(patch_options["ell_ranges"])
        self.instrument = Instrument(patch_options)
        self.tau_error = None
        if patch_options["tau_error"]:
            self.tau_error = options.parse_number(patch_options["tau_error"], "tau_error", above=0)
        for name, (first, last) in self.ell_ranges.items():
            for field in sorted(set(name) - {"p"}):
                self.instrument.require_noise(2 * field, first, last, f"ell_ranges.{name}")
        # TT, TE and EE share a covariance matrix, so any one of them requires all three.
        observed_names = set(self.ell_ranges)
        if observed_names.intersection(CORRELATED_SPECTRA):
            observed_names.update(CORRELATED_SPECTRA)
        self._cmb_names = tuple(name for name in CMB_SPECTRA if name in observed_names)

        self._is_delensed = self._parse_flag("delensed")
        self._has_lensing_covariance = self._parse_flag("lensing_covariance")
        is_lensed = self._parse_flag("lensed")
        self.nuisance_defaults = self._parse_bb_residual(is_lensed)
        prefix = "" if is_lensed else UNLENSED_PREFIX
        self._source_names = {name: prefix + name for name in CMB_SPECTRA} | {"pp": "pp"}
        # A patch with only some of an instrument's multipoles has the lensing map made from all.
        map_ranges = parse_ell_ranges(patch_options.get("map_ranges", patch_options["ell_ranges"]))
        self._lensing_map_range = map_ranges.get("pp")
        self._lensing_noise = self._parse_lensing_noise(map_ranges)

        self.channels = None
        if patch_options["frequencies_ghz"] is not None:
            self.channels = FrequencyChannels(patch_options, self.instrument)
            self.nuisance_defaults |= self.channels.nuisance_defaults
        elif patch_options["foregrounds"]:
            raise InputError("foregrounds need frequencies_ghz: one for each channel.")
        self._bands = self._build_bands()
        self.layout = self._build_layout()

    @property
    def _has_lensing_response(self) -> bool:
        return self._is_delensed or self._has_lensing_covariance

    def _parse_flag(self, option: str) -> bool:
        return options.parse_boolean(self.options[option] or False, option)

    def _parse_bb_residual(self, is_lensed: bool) -> dict[str, float]:
        """Check that the lensing options agree; return `BB_RESIDUAL`'s default if it applies."""
        residual = options.parse_number(
            self.options[BB_RESIDUAL], BB_RESIDUAL, minimum=0, maximum=1
        )
        if self._has_lensing_response and not is_lensed:
            raise InputError("With lensed: false, set delensed and lensing_covariance false too.")
        if self._is_delensed and residual < 1 and "bb" in self.ell_ranges:
            raise InputError("Give either delensed or bb_lensing_residual, and not both.")
        if "bb" in self.ell_ranges and is_lensed and not self._is_delensed:
            return {BB_RESIDUAL: residual}
        return {}

    def _parse_lensing_noise(
        self, map_ranges: Mapping[str, tuple[int, int]]
    ) -> NoiseCurve | Reconstruction | None:
        """Return the source of the lensing noise, for maps with the multipoles `map_ranges`."""
        lensing_noise = self.options["lensing_noise"]
        ell_ranges = dict(map_ranges)
        if not self._is_delensed and "pp" not in self.ell_ranges:
            ell_ranges.pop("pp", None)
        elif not isinstance(lensing_noise, Mapping):
            # Delensing uses all multipoles of the reconstruction unless ell_ranges.pp cuts them.
            ell_ranges.setdefault("pp", (2, max(last for _, last in map_ranges.values())))
        return parse_lensing_noise(
            lensing_noise, self.options["reconstruction"], ell_ranges, self.instrument
        )

    def _build_bands(self) -> Bands | None:
        """Return the bands of the likelihood, or None if it uses every multipole."""
        if self.options["bin_edges"] is not None:
            bands = parse_bin_edges(self.options["bin_edges"])
            masks = [bands.is_within(*ell_range) for ell_range in self.ell_ranges.values()]
            bands = bands[np.any(masks, axis=0)]
        elif self.channels is not None:
            bands = Bands.from_ranges(self.ell_ranges)
        else:
            return None
        # This raises an InputError for invalid ranges before any theory call.
        group_bands(bands, self.ell_ranges)
        return bands

    def _build_layout(self) -> SpectrumLayout:
        """Return the layout of the theory spectra that the likelihood and its noise require."""
        names = {self._source_names[name] for name in (*self._cmb_names, *self.ell_ranges)}
        if BB_RESIDUAL in self.nuisance_defaults:
            names.add(UNLENSED_PREFIX + "bb")
        all_names = {"pp", *CMB_SPECTRA, *(UNLENSED_PREFIX + name for name in CMB_SPECTRA)}
        observed_lmax = max(last for _, last in self.ell_ranges.values())
        lmax = observed_lmax
        if isinstance(self._lensing_noise, Reconstruction):
            names = all_names
            lmax = max(lmax, self._lensing_noise.lmax)
        if self._has_lensing_response:
            names = all_names
            lmax = max(lmax, observed_lmax + LENSING_ELL_MARGIN, MIN_LENSED_LMAX)
        return SpectrumLayout(tuple(sorted(names)), lmax)

    def get_required_lmax(self) -> dict[str, int]:
        """Return the multipole up to which the theory must compute each spectrum of `layout`."""
        bb_lmax = self.ell_ranges["bb"][1] if "bb" in self.ell_ranges else 0
        lensed_lmax = max(self.layout.lmax, MIN_LENSED_LMAX, bb_lmax + LENSING_ELL_MARGIN)
        return {
            name: lensed_lmax if name in CMB_SPECTRA else self.layout.lmax
            for name in self.layout.names
        }

    @property
    def observable_count(self) -> int:
        """The total length of the arrays that `compute_observables` returns."""
        if self.channels is None or self._bands is None:
            return self.layout.size
        pair_count = len(self.channels.frequencies_ghz) ** 2
        return self.layout.size + len(self._cmb_names) * len(self._bands) * pair_count

    def describe_overlap(self, other: Patch) -> str:
        """Return a description of modes that this patch and `other` must share, or ""."""
        if self.tau_error and other.tau_error:
            return "the polarisation that tau_error stands for"
        for name, ell_range in self.ell_ranges.items():
            if name not in other.ell_ranges:
                continue
            first = max(ell_range[0], other.ell_ranges[name][0])
            last = min(ell_range[1], other.ell_ranges[name][1])
            if first <= last and is_overlap_unavoidable(self.options, other.options):
                return f"{name} at l = {first} to {last}"
        return ""

    def compute_observables(
        self, theory_spectra: Mapping[str, Array], params: Mapping[str, float]
    ) -> list[Array]:
        """Return the spectra of `layout`, followed by any flattened channel terms."""
        spectra = {name: theory_spectra[name][: self.layout.lmax + 1] for name in self.layout.names}
        values = {**self.nuisance_defaults, **params}
        if BB_RESIDUAL in self.nuisance_defaults:
            primordial_bb = spectra[UNLENSED_PREFIX + "bb"]
            spectra["bb"] = primordial_bb + values[BB_RESIDUAL] * (spectra["bb"] - primordial_bb)
        if self.channels is None or self._bands is None:
            return list(spectra.values())
        cmb_spectra = {name: spectra[self._source_names[name]] for name in self._cmb_names}
        channel_terms = self.channels.compute_channel_terms(self._bands, cmb_spectra, values)
        return [*spectra.values(), channel_terms.ravel()]

    def compute_noise(
        self, mock: Array, fiducial: Mapping[str, float], cache_directory: Path
    ) -> dict[str, Array]:
        """Return N_l, (lmax + 1,), of the cleaned maps in uK^2 and of the lensing potential."""
        lmax = self.layout.lmax
        if self.channels is None:
            noise = {name: self.instrument.compute_noise(name, lmax) for name in AUTO_SPECTRA}
        else:
            values = {**self.nuisance_defaults, **fiducial}
            noise = self.channels.compute_cleaned_noise(lmax, values)
        return noise | {"pp": self._compute_lensing_noise(mock, noise, cache_directory)}

    def build_measurement(
        self, mock: Array, fiducial: Mapping[str, float], cache_directory: Path
    ) -> Measurement:
        """Return the likelihood of `mock`, the observables at the parameter values `fiducial`."""
        layout = self.layout
        values = {**self.nuisance_defaults, **fiducial}
        noise = self.compute_noise(mock, values, cache_directory)
        if not self._has_lensing_response:
            return self._build_gaussian_spectra(mock, noise, values)

        residual_fraction = np.ones(layout.lmax + 1)
        if self._is_delensed:
            first, last = self._lensing_map_range or (2, layout.lmax)
            noise_fraction = noise["pp"] / (mock[layout.get_slice("pp")] + noise["pp"] + 1e-300)
            residual_fraction[first : last + 1] = noise_fraction[first : last + 1]
        response = build_lensing_response(mock, layout, residual_fraction)
        delensing = None
        observed_mock = mock
        if self._is_delensed:
            delensing = Delensing(mock, layout, response, residual_fraction)
            observed_mock = delensing.delensed_mock
        spectra = self._build_gaussian_spectra(observed_mock, noise, values)
        modes = None
        if self._has_lensing_covariance:
            bb_fraction = values[BB_RESIDUAL] if BB_RESIDUAL in self.nuisance_defaults else 1.0
            modes = compute_lensing_modes(spectra, response, residual_fraction, bb_fraction)
        return LensedSpectra(mock, spectra, delensing, modes)

    def _build_gaussian_spectra(
        self, mock: Array, noise: dict[str, Array], values: Mapping[str, float]
    ) -> CMBSpectra:
        """Return the likelihood of `mock` for Gaussian fields, without the lensing covariance."""
        arguments = (mock, self.layout, self._source_names, noise, self.ell_ranges, self.fsky)
        if self._bands is None:
            return CMBSpectra(*arguments)
        channel_noise = {name: spectrum[None] for name, spectrum in noise.items()}
        channels = self.channels
        if channels is None:
            return ChannelSpectra(*arguments, self._bands, channel_noise, (), None)

        def compute_foregrounds(name: str, ell: Array) -> Array:
            return channels.compute_foregrounds(Bands.from_multipoles(ell), (name,), values)[0]

        for name in AUTO_SPECTRA:
            channel_noise[name] = channels.compute_noise(name, self.layout.lmax)
        return ChannelSpectra(
            *arguments, self._bands, channel_noise, self._cmb_names, compute_foregrounds
        )

    def _compute_lensing_noise(
        self, mock: Array, map_noise: dict[str, Array], cache_directory: Path
    ) -> Array:
        """Return N_L of the potential, (lmax + 1,). A reconstruction's is cached on disk."""
        source = self._lensing_noise
        if source is None:
            return np.zeros(self.layout.lmax + 1)
        if isinstance(source, NoiseCurve):
            return source.interpolate_noise(self.layout.lmax)
        spectra = self.layout.split_spectra(mock)
        unlensed = {name: spectra[UNLENSED_PREFIX + name] for name in CMB_SPECTRA}

        def compute_reconstruction_noise() -> Array:
            log.info("Computing the lensing reconstruction noise.")
            return source.compute_noise(spectra, unlensed, map_noise)["mv"]

        cache_key = (source, spectra, map_noise)
        return load_or_compute(
            cache_directory / "lensing_noise", cache_key, compute_reconstruction_noise
        )
