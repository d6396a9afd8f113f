"""A mock photometric survey."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cobaya_dali.cobaya_interface.model.camb_accuracy import raise_camb_accuracy
from cobaya_dali.cobaya_interface.model.component_errors import convert_to_logged_error
from cobaya_dali.cobaya_interface.model.preset_probe import PresetProbe, build_nuisance_entries
from cobaya_dali.cobaya_interface.model.probe import Probe
from cobaya_dali.errors import InputError
from cobaya_dali.likelihoods.common.footprints import is_overlap_unavoidable
from cobaya_dali.likelihoods.galaxies.description import describe_photometric_survey
from cobaya_dali.likelihoods.galaxies.photometric_survey import (
    PHOTOMETRIC_PROPOSALS,
    PhotometricSurvey,
)
from cobaya_dali.likelihoods.galaxies.presets import apply_galaxy_preset, parse_nuisance_priors
from cobaya_dali.likelihoods.galaxies.products import (
    K_PER_LOGINT,
    LatestResultCache,
    PhotometricProducts,
)
from cobaya_dali.likelihoods.galaxies.samples import EXCLUSIVE_SAMPLE_KEYS
from cobaya_dali.likelihoods.galaxies.theory_setup import (
    extend_class_nonlinear_range,
    restore_shadowed_requirements,
)
from cobaya_dali.likelihoods.mock_cmb import MockCMB
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.options import parse_boolean, parse_choice, parse_number
from cobaya_dali.physics.bands import Bands
from cobaya_dali.physics.cmb.instrument import LENSING_CONVENTIONS
from cobaya_dali.physics.galaxies.angular_likelihood import AngularSpectra, Footprint, pack_spectra
from cobaya_dali.physics.galaxies.limber import LimberProjection
from cobaya_dali.physics.galaxies.super_sample import compute_super_sample_shifts
from cobaya_dali.problem.measurements import Measurement
from cobaya_dali.report.figures.experiment import ExperimentPart

# For the options that neither the user nor a preset sets.
PHOTOMETRIC_DEFAULTS = {
    "ell_min": 20,
    "shape_noise": 0.26,
    "alignment_pivot": 0.62,
    "super_sample": True,
}


@dataclass(frozen=True)
class _FiducialCovariance:
    """The parts of the covariance that need the theory at the fiducial. Unused ones are None.

    Attributes
    ----------
    convergence_noise : (l,) array
        The noise spectrum of the CMB lensing map at each node.
    super_sample_shifts : (c, m) array
        The change of the observables for one sigma of each redshift cell's mean density.
    """

    convergence_noise: Array | None
    super_sample_shifts: Array | None


def _build_survey(user_options: dict[str, Any]) -> PhotometricSurvey:
    options = apply_galaxy_preset(user_options, "photometric")
    for name, default in PHOTOMETRIC_DEFAULTS.items():
        if options[name] is None:
            options[name] = default
    return PhotometricSurvey(options)


def _parse_priors(survey: PhotometricSurvey) -> dict[str, Any]:
    return parse_nuisance_priors(
        survey.options["nuisance"], survey.nuisance_families, PHOTOMETRIC_PROPOSALS
    )


class MockPhotometric(PresetProbe):
    """Mock tomographic shear, galaxy clustering, optional CMB lensing, and their cross-spectra."""

    cmb: str | None

    @classmethod
    def build_preset_defaults(cls, user_options: dict[str, Any]) -> dict[str, Any]:
        survey = _build_survey(user_options)
        params = build_nuisance_entries(
            _parse_priors(survey), survey.nuisance_defaults, user_options["fiducial"]
        )
        # The preset's nested options become defaults, so that a configuration's changes to single
        # entries are merged with them.
        preset_only = dict.fromkeys(user_options) | {"preset": user_options["preset"]}
        preset = apply_galaxy_preset(preset_only, "photometric")
        defaults = {name: preset[name] for name in ("alignment", "spectra") if preset[name]}
        if params:
            defaults["params"] = params
        return defaults

    @classmethod
    def get_exclusive_keys(cls) -> Mapping[str, Collection[str]]:
        """Return the entries of `sources` and `lenses` that replace each other in a merge."""
        return EXCLUSIVE_SAMPLE_KEYS

    @convert_to_logged_error
    def initialize(self) -> None:
        survey = _build_survey(self.collect_options())
        # Called only to validate the `nuisance` option.
        _parse_priors(survey)
        self._survey = survey
        self.nuisance_defaults = survey.nuisance_defaults
        self._cmb_likelihood: MockCMB | None = None
        self._has_super_sample = parse_boolean(survey.options["super_sample"], "super_sample")
        self._products = PhotometricProducts(
            survey.grid.theory_redshifts,
            needs_linear_power=self._has_super_sample,
            has_cmb_lensing=self.cmb is not None,
            has_lenses=survey.lens_count > 0,
        )
        self._projection_cache = LatestResultCache[LimberProjection]()
        self._set_multipole_nodes()

    def _set_multipole_nodes(self, cmb_range: tuple[int, int] | None = None) -> None:
        """Set the nodes of the sum over multipoles. `cmb_range` is the lensing map's, inclusive."""
        ranges = [(self._survey.ell_min, ell_max) for ell_max in self._survey.ell_max.tolist()]
        if cmb_range is not None:
            ranges.insert(0, cmb_range)
        bands = Bands.from_ranges(dict(enumerate(ranges)), max_spacing=max(map(max, ranges)))
        self._ell = bands.first
        self._mode_counts = bands.mode_counts
        self._field_mask = np.column_stack([bands.is_within(*ell_range) for ell_range in ranges])

    @convert_to_logged_error
    def initialize_with_provider(self, provider: Any) -> None:
        super().initialize_with_provider(provider)
        raise_camb_accuracy(provider.model, k_per_logint=K_PER_LOGINT)
        restore_shadowed_requirements(provider, self.get_requirements())
        extend_class_nonlinear_range(provider.model, self._survey.grid.theory_redshifts[-1])
        if self.cmb is not None:
            self._attach_cmb_lensing(self.cmb, provider.model.likelihood)

    def _attach_cmb_lensing(self, cmb_name: str, likelihoods: Mapping[str, Any]) -> None:
        """Find the MockCMB called `cmb_name`, and add its lensing map as the first field."""
        survey = self._survey
        candidates = {
            name: likelihood
            for name, likelihood in likelihoods.items()
            if isinstance(likelihood, MockCMB)
        }
        if not candidates:
            raise InputError(f"cmb: {cmb_name} must be a MockCMB in the same likelihood block.")
        if f"cobaya_dali.{cmb_name}" in candidates:
            cmb_name = f"cobaya_dali.{cmb_name}"
        self._cmb_likelihood = candidates[parse_choice(cmb_name, candidates, "cmb")]

        patch = self._cmb_likelihood.get_lensing_patch()
        self._lensing_fsky = patch.fsky
        max_shared_fsky = min(survey.fsky, patch.fsky)
        shared_fsky = survey.options["cmb_fsky"]
        if shared_fsky is None:
            shared_fsky = max_shared_fsky
        self._shared_fsky = parse_number(shared_fsky, "cmb_fsky", above=0, maximum=max_shared_fsky)

        map_ell_min, map_ell_max = patch.ell_ranges["pp"]
        ell_min = max(map_ell_min, survey.ell_min)
        ell_max = min(map_ell_max, int(survey.ell_max.max()))
        if ell_min > ell_max:
            raise InputError(
                f"cmb: the lensing map of {cmb_name} shares no multipole with this survey."
            )
        self._set_multipole_nodes((ell_min, ell_max))

    def require_independent(self, other: Probe) -> None:
        if not isinstance(other, MockPhotometric):
            return
        pair_label = f"{self.get_name()} and {other.get_name()}"
        if is_overlap_unavoidable(self._survey.options, other._survey.options):
            raise InputError(
                f"{pair_label} overlap on the sky, so the same structure would count twice. Put "
                "all their bins in one likelihood, or give each its own fsky and `sky`."
            )
        shared_names = set(self.input_params) & set(other.input_params)
        if shared_names:
            raise InputError(
                f"{pair_label} would share {min(shared_names)}. Give one of them a prefix."
            )
        if self._cmb_likelihood is None or self._cmb_likelihood is not other._cmb_likelihood:
            return
        if self._shared_fsky + other._shared_fsky > self._lensing_fsky + 1e-9:
            raise InputError(
                f"{pair_label} share more sky with {self.cmb} than it has: set cmb_fsky."
            )

    def get_requirements(self) -> list[tuple[str, Any]]:
        requirements = self._products.get_requirements()
        if self.cmb is not None:
            # The MockCMB requests all the multipoles of its lensing map.
            requirements.append(("Cl", {"tt": 2, "pp": 2}))
        return requirements

    def count_observables(self) -> int:
        field_count = self._field_mask.shape[1]
        return len(self._ell) * field_count * (field_count + 1) // 2

    def _compute_projection(self) -> LimberProjection:
        """Return the projection of the current cosmology. It is cached until that changes."""
        arrays = self._products.read_arrays(self.provider)

        def build_projection() -> LimberProjection:
            cosmology = self._products.build_cosmology(arrays)
            return LimberProjection(self._survey.grid, cosmology, self._ell)

        return self._projection_cache.get_or_compute(arrays, build_projection)

    def _compute_windows(self, projection: LimberProjection, params: dict[str, float]) -> Array:
        """Return the windows, (n, s), of all fields, including CMB lensing."""
        windows = self._survey.compute_windows(projection, params)
        if self.cmb is None:
            return windows
        return np.vstack([projection.compute_cmb_lensing_window(), windows])

    def _convert_to_convergence(self, potential_spectrum: Array) -> Array:
        """Convert a lensing potential spectrum, indexed from L = 0, to convergence at the nodes."""
        # Nodes beyond the lensing map are masked, and the spectrum may not extend to them.
        map_ell_max = self._ell[self._field_mask[:, 0]].max()
        ell = self._ell.clip(max=map_ell_max)
        return potential_spectrum[ell] * LENSING_CONVENTIONS["convergence"](1.0 * ell)

    def observables(self, **params: float) -> Array:
        """Return the lower triangle of C_l at each node, for CMB convergence, shears and counts."""
        projection = self._compute_projection()
        windows = self._compute_windows(projection, params)
        spectra = projection.compute_spectra(windows, self._survey.lens_count)
        if self.cmb is not None:
            # Half of the convergence auto-spectrum comes from redshifts beyond the survey's grid.
            spectra[:, 0, 0] = self._convert_to_convergence(self.provider.get_Cl()["pp"])
        return pack_spectra(spectra)

    def read_fiducial(self, **params: float) -> _FiducialCovariance:
        convergence_noise = None
        if self._cmb_likelihood is not None:
            potential_noise = self._cmb_likelihood.compute_lensing_noise()
            convergence_noise = self._convert_to_convergence(potential_noise)
        shifts = self._compute_super_sample_shifts(params) if self._has_super_sample else None
        return _FiducialCovariance(convergence_noise, shifts)

    def _compute_super_sample_shifts(self, params: dict[str, float]) -> Array:
        projection = self._compute_projection()
        linear_power = self._products.read_linear_power(self.provider)
        windows = self._compute_windows(projection, params)
        biases = self._survey.compute_biases(params)
        if self._cmb_likelihood is not None:
            # The lensing map has zero bias.
            biases = np.pad(biases, [(1, 0), (0, 0)])
        fsky = self._survey.fsky
        shifts = compute_super_sample_shifts(projection, linear_power, windows, biases, fsky)
        return pack_spectra(shifts)

    def _build_footprints(self) -> list[Footprint]:
        """Return the survey's footprint, split into its parts with and without the lensing map."""
        fsky = self._survey.fsky
        if self._cmb_likelihood is None:
            return [Footprint(fsky * self._mode_counts, self._field_mask, is_conditional=False)]
        shared_modes = self._shared_fsky * self._mode_counts
        footprints = [Footprint(shared_modes, self._field_mask, is_conditional=True)]
        remaining_fsky = fsky - self._shared_fsky
        if remaining_fsky > 0:
            galaxy_mask = self._field_mask.copy()
            galaxy_mask[:, 0] = False
            remaining_modes = remaining_fsky * self._mode_counts
            footprints.append(Footprint(remaining_modes, galaxy_mask, is_conditional=False))
        return footprints

    def measurement(self, mock: Array | None) -> Measurement:
        assert mock is not None
        covariance = self.fiducial_state
        noise = np.tile(self._survey.noise, (len(self._ell), 1))
        spectrum_mask = self._survey.spectrum_mask
        if covariance.convergence_noise is not None:
            noise = np.column_stack([covariance.convergence_noise, noise])
            if spectrum_mask is not None:
                spectrum_mask = _add_cmb_lensing_spectra(spectrum_mask)
        footprints = self._build_footprints()
        try:
            return AngularSpectra(
                mock, noise, footprints, spectrum_mask, covariance.super_sample_shifts
            )
        except np.linalg.LinAlgError as error:
            raise InputError(
                f"The covariance of {self.get_name()}'s fields is not positive definite. Look for "
                "a bin that is given twice, or a density far too high."
            ) from error

    def describe_experiment(self, measurement: Measurement) -> list[ExperimentPart]:
        assert isinstance(measurement, AngularSpectra)
        part = describe_photometric_survey(
            self.format_title(), self._survey, measurement, self._ell, self._field_mask
        )
        if self.cmb is not None:
            part.settings.update(cmb=self.cmb, cmb_fsky=self._shared_fsky)
        return [part]


def _add_cmb_lensing_spectra(spectrum_mask: Array) -> Array:
    """Prepend the lensing map to `spectrum_mask`, crossed with itself and every field in use."""
    is_crossed = np.concatenate([[True], spectrum_mask.any(axis=1)])
    extended_mask = np.pad(spectrum_mask, (1, 0))
    extended_mask[0] = is_crossed
    extended_mask[:, 0] = is_crossed
    return extended_mask
