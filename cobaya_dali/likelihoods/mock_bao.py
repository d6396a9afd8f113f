"""A mock BAO survey."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from cobaya.component import ComponentNotFoundError, get_component_class
from cobaya.likelihoods.base_classes import BAO

from cobaya_dali import options
from cobaya_dali.cobaya_interface.model.adapters import LikelihoodAdapter, find_adapter
from cobaya_dali.cobaya_interface.model.component_errors import convert_to_logged_error
from cobaya_dali.cobaya_interface.model.probe import Probe
from cobaya_dali.errors import InputError
from cobaya_dali.io.tables.bao_errors import read_bao_errors
from cobaya_dali.io.tables.table import read_numeric_table
from cobaya_dali.likelihoods.common.package_data import PACKAGE_DATA_DIRECTORY
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.physics.background import SPEED_OF_LIGHT, compute_volume_distance
from cobaya_dali.problem.measurements import Gaussian, Measurement


class MockBAO(Probe):
    """Mock r_s / d_V (DESI by default), D_M / r_d with D_H / r_d, or a measured survey's twin."""

    redshifts: Any
    errors_percent: Any
    errors_file: str | None
    measured: Any

    @convert_to_logged_error
    def initialize(self) -> None:
        if self.fiducial is None:
            raise InputError("fiducial is missing: give {parameter: value} for the mock data.")
        is_isotropic = self.redshifts is not None or self.errors_percent is not None
        if is_isotropic + (self.errors_file is not None) + (self.measured is not None) > 1:
            raise InputError("Give only one of errors_percent, errors_file and measured.")
        self._survey: _IsotropicSurvey | _AnisotropicSurvey | _MeasuredSurveyMock
        if self.measured is not None:
            self._survey = _MeasuredSurveyMock(self.measured, self.packages_path)
        elif self.errors_file is not None:
            self._survey = _AnisotropicSurvey(*read_bao_errors(self.errors_file))
        else:
            self._survey = _IsotropicSurvey(self.redshifts, self.errors_percent)

    @property
    def survey_description(self) -> str:
        """Text that contains the survey's name, if the options reveal it."""
        survey_options = (self.measured, self.redshifts, self.errors_percent, self.errors_file)
        if all(value is None for value in survey_options):
            return "bao desi"
        return f"bao {self.measured or ''} {Path(self.errors_file or '').name}"

    def get_requirements(self) -> dict[str, Any]:
        return self._survey.requirements

    def observables(self, **params: float) -> Array:
        return self._survey.compute_observables(self.provider)

    def measurement(self, mock: Array | None) -> Measurement:
        assert mock is not None
        return self._survey.build_measurement(mock)


def _build_requirements(z: Array) -> dict[str, Any]:
    return {"Hubble": {"z": z}, "angular_diameter_distance": {"z": z}, "rdrag": None}


class _IsotropicSurvey:
    """Measures r_s / d_V at each redshift, independently (Ryan et al. 2022, Eqs. 27-28)."""

    def __init__(self, redshifts: Any, errors_percent: Any) -> None:
        z, errors = read_numeric_table(PACKAGE_DATA_DIRECTORY / "desi_forecast.txt").T
        if redshifts is not None:
            z = options.parse_array(redshifts, "redshifts")
        if redshifts is not None or errors_percent is not None:
            errors = options.parse_array(errors_percent, "errors_percent")
        if z.ndim != 1 or errors.shape not in {(1,), z.shape}:
            raise InputError(
                f"errors_percent needs one entry, or one for each of {len(z)} redshifts."
            )
        if min(z.min(), errors.min()) <= 0:
            raise InputError("redshifts and errors_percent must be positive.")
        self._redshifts = z
        self._relative_errors = errors / 100
        self.requirements = _build_requirements(z)

    def compute_observables(self, provider: Any) -> Array:
        z = self._redshifts
        angular_distance = provider.get_angular_diameter_distance(z)
        volume_distance = compute_volume_distance(z, angular_distance, provider.get_Hubble(z))
        return provider.get_param("rdrag") / volume_distance

    def build_measurement(self, mock: Array) -> Measurement:
        return Gaussian(mock, self._relative_errors * np.abs(mock))


class _AnisotropicSurvey:
    """Measures D_M / r_d at each redshift, followed by D_H / r_d at each.

    Parameters
    ----------
    relative_errors : (2, redshift_count) array
        The fractional errors of D_M / r_d and of D_H / r_d.
    correlations : (redshift_count,) array
        The correlation coefficient of the two. Different redshifts are independent.
    """

    def __init__(self, z: Array, relative_errors: Array, correlations: Array) -> None:
        self._redshifts = z
        self._relative_errors = relative_errors.ravel()
        self._correlation = np.eye(2 * len(z)) + np.kron(1 - np.eye(2), np.diag(correlations))
        self.requirements = _build_requirements(z)

    def compute_observables(self, provider: Any) -> Array:
        z = self._redshifts
        transverse_distance = (1 + z) * provider.get_angular_diameter_distance(z)
        hubble_distance = SPEED_OF_LIGHT / provider.get_Hubble(z)
        return np.concatenate([transverse_distance, hubble_distance]) / provider.get_param("rdrag")

    def build_measurement(self, mock: Array) -> Measurement:
        errors = self._relative_errors * mock
        return Gaussian(mock, covariance=self._correlation * np.outer(errors, errors))


class _MeasuredSurveyMock:
    """Uses the observables and the covariance of one of Cobaya's Gaussian BAO likelihoods."""

    def __init__(self, measured: Any, packages_path: str | None) -> None:
        entries = measured if isinstance(measured, Mapping) else {measured: None}
        if len(entries) != 1:
            raise InputError("measured takes one likelihood: NAME, or {NAME: {its options}}.")
        ((name, entry),) = entries.items()
        likelihood_options = options.parse_mapping(
            options.default_to_empty(entry), None, f"measured.{name}"
        )
        python_path = likelihood_options.pop("python_path", None)
        try:
            likelihood_class = get_component_class(name, "likelihood", python_path)
        except ComponentNotFoundError as error:
            raise InputError(f"measured: there is no likelihood '{name}'.") from error
        error_message = f"measured: {name} is not a Gaussian BAO likelihood, so it has no mock."
        if getattr(likelihood_class, "logp", None) is not BAO.logp:
            raise InputError(error_message)
        self._likelihood = likelihood_class(likelihood_options, name, packages_path=packages_path)
        adapter = find_adapter(self._likelihood)
        if adapter is None or not _has_gaussian_density(self._likelihood, adapter):
            raise InputError(error_message)
        self._adapter = adapter
        self.requirements = self._likelihood.get_requirements()

    def compute_observables(self, provider: Any) -> Array:
        self._likelihood.provider = provider
        return self._adapter.compute_observables({})

    def build_measurement(self, mock: Array) -> Measurement:
        return self._adapter.build_measurement(len(mock)).with_data(mock)


def _has_gaussian_density(likelihood: Any, adapter: LikelihoodAdapter) -> bool:
    """Return whether `likelihood.logpdf` equals the Gaussian of its files at three test vectors."""
    gaussian = adapter.build_measurement(len(likelihood.data))
    test_vectors = gaussian.data * np.array([[1], [1.01], [0.9]])
    chi2 = -2 * np.array([likelihood.logpdf(vector) for vector in test_vectors])
    return np.allclose(chi2 - chi2[0], gaussian.chi2(test_vectors), rtol=1e-6)
