"""A mock spectroscopic survey."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cobaya_dali.cobaya_interface.model.camb_accuracy import raise_camb_accuracy
from cobaya_dali.cobaya_interface.model.component_errors import convert_to_logged_error
from cobaya_dali.cobaya_interface.model.preset_probe import PresetProbe, build_nuisance_entries
from cobaya_dali.errors import InputError
from cobaya_dali.io.formats.curves_file import Curves
from cobaya_dali.likelihoods.common.footprints import is_overlap_unavoidable
from cobaya_dali.likelihoods.galaxies.products import (
    K_PER_LOGINT,
    LatestResultCache,
    SpectroscopicProducts,
)
from cobaya_dali.likelihoods.galaxies.spectroscopic_survey import SpectroscopicSurvey
from cobaya_dali.likelihoods.galaxies.theory_setup import restore_shadowed_requirements
from cobaya_dali.likelihoods.mock_bao import MockBAO
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.physics.galaxies.redshift_space import ObservedModes
from cobaya_dali.problem.measurements import Gaussian, Measurement
from cobaya_dali.report.figures.experiment import ExperimentPart


class MockSpectroscopic(PresetProbe):
    """Mock galaxy power spectra P(k, mu) in redshift bins."""

    @classmethod
    def build_preset_defaults(cls, user_options: dict[str, Any]) -> dict[str, Any]:
        survey = SpectroscopicSurvey(user_options)
        params = build_nuisance_entries(
            survey.nuisance_priors, survey.nuisance_defaults, user_options["fiducial"]
        )
        return {"params": params} if params else {}

    @convert_to_logged_error
    def initialize(self) -> None:
        self._survey = SpectroscopicSurvey(self.collect_options())
        self.nuisance_defaults = self._survey.nuisance_defaults
        self._products = SpectroscopicProducts(self._survey.z_min, self._survey.z_max)
        self._power_cache = LatestResultCache[tuple[Array, Array]]()

    @convert_to_logged_error
    def initialize_with_provider(self, provider: Any) -> None:
        super().initialize_with_provider(provider)
        raise_camb_accuracy(provider.model, k_per_logint=K_PER_LOGINT)
        restore_shadowed_requirements(provider, self.get_requirements().items())

    def require_distinct(self, likelihoods: Mapping[str, Any]) -> None:
        for name, other in likelihoods.items():
            pair_label = f"{self.get_name()} and {name}"
            if self._is_bao_of_same_galaxies(other):
                raise InputError(
                    f"{pair_label} count the same galaxies: P(k) holds their BAO already. Keep one."
                )
            if other is self or not isinstance(other, MockSpectroscopic):
                continue
            if self._has_shared_volume(other._survey):
                raise InputError(
                    f"{pair_label} count the same volume. Give them bins that do not overlap, or "
                    "each its own fsky and `sky`."
                )
            shared_names = set(self.input_params) & set(other.input_params)
            if shared_names:
                raise InputError(
                    f"{pair_label} would share {min(shared_names)}. Give one of them a prefix."
                )

    def _is_bao_of_same_galaxies(self, likelihood: Any) -> bool:
        """Return whether `likelihood` is BAO from the catalog that the `galaxies` option names."""
        catalog = self._survey.options["galaxies"]
        is_mock = isinstance(likelihood, MockBAO)
        source = likelihood.survey_description if is_mock else type(likelihood).__module__
        return bool(catalog) and "bao" in source.lower() and str(catalog).lower() in source.lower()

    def _has_shared_volume(self, other: SpectroscopicSurvey) -> bool:
        """Return whether the `other` survey overlaps this one both in redshift and on the sky."""
        survey = self._survey
        bins_overlap = (survey.z_min < other.z_max[:, None]) & (other.z_min[:, None] < survey.z_max)
        if not bins_overlap.any():
            return False
        catalog = survey.options["galaxies"]
        if catalog and catalog == other.options["galaxies"]:
            return True
        return is_overlap_unavoidable(survey.options, other.options)

    def get_requirements(self) -> dict[str, Any]:
        return self._products.get_requirements()

    def read_fiducial(self, **params: float) -> ObservedModes:
        survey = self._survey
        cosmology = self._products.build_cosmology(self._products.read_arrays(self.provider))
        return ObservedModes(cosmology, survey.k_min, survey.k_max, survey.redshift_error)

    def observables(self, **params: float) -> Array:
        """Return P_obs in Mpc^3 for each bin, wavenumber and angle, in the fiducial coordinates."""
        # A run times the model before it computes the mock, so the fiducial may not be read yet.
        modes = self.fiducial_state or self.read_fiducial()
        arrays = self._products.read_arrays(self.provider)
        velocity_term, power = self._power_cache.get_or_compute(
            [*arrays, modes.k, modes.mode_counts],
            lambda: modes.compute_power_terms(self._products.build_cosmology(arrays)),
        )
        bias, shot_noise = self._survey.get_nuisance_values(params)[..., None, None]
        return ((bias + velocity_term) ** 2 * power + shot_noise).ravel()

    def _compute_poisson_noise(self) -> Array:
        """Return the inverse number density of each bin in Mpc^3, (b,)."""
        return self.fiducial_state.fiducial.volumes / self._survey.galaxy_counts

    def measurement(self, mock: Array | None) -> Measurement:
        assert mock is not None
        mode_counts = self._survey.fsky * self.fiducial_state.mode_counts
        total_power = mock.reshape(mode_counts.shape) + self._compute_poisson_noise()[:, None, None]
        return Gaussian(mock, (total_power / np.sqrt(mode_counts)).ravel())

    def describe_experiment(self, measurement: Measurement) -> list[ExperimentPart]:
        assert isinstance(measurement, Gaussian)
        modes = self.fiducial_state
        title = self.format_title()
        monopoles = np.reshape(measurement.data, modes.mode_counts.shape) @ modes.mu_weights
        curves = []
        for index, (signal, noise) in enumerate(zip(monopoles, self._compute_poisson_noise())):
            values = {"signal": signal, "noise": np.full_like(signal, noise)}
            k = modes.k[index, :, 0]
            curves.append(Curves(f"{title}, bin {index + 1}", "galaxy_power", k, values))
        return [ExperimentPart(title, self._survey.get_report_settings(), curves)]
