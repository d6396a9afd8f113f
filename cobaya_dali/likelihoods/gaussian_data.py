"""A Gaussian likelihood whose mean is any Python function."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cobaya_dali.cobaya_interface.model.component_errors import convert_to_logged_error
from cobaya_dali.cobaya_interface.model.probe import Probe
from cobaya_dali.errors import InputError
from cobaya_dali.likelihoods.common.user_functions import (
    UserFunction,
    collect_parameter_names,
    is_function_option,
)
from cobaya_dali.likelihoods.observations import Observations
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.problem.measurements import Measurement
from cobaya_dali.problem.varying_noise import VaryingGaussian


class GaussianData(Probe):
    """Measured or mock data with Gaussian errors, predicted by a function of the parameters."""

    function: Callable[..., Any] | str
    python_path: str | None
    errors: Any
    covariance: Any
    data: Any

    @convert_to_logged_error
    def initialize(self) -> None:
        self._function = UserFunction.from_option(self.function, "function", self.python_path)
        if (self.data is None) == (self.fiducial is None):
            raise InputError("Give either data (measured) or fiducial (mock), and not both.")
        noise_options = {"errors": self.errors, "covariance": self.covariance}
        # This has one entry if the noise depends on the parameters, and none otherwise.
        self._noise_functions = {
            option: UserFunction.from_option(value, option, self.python_path)
            for option, value in noise_options.items()
            if is_function_option(value, self.python_path)
        }
        if self.errors is not None and self.covariance is not None:
            raise InputError("Give either errors or covariance, and not both.")
        self._required_names, self._optional_names = collect_parameter_names(
            self._function, *self._noise_functions.values()
        )
        if self._noise_functions:
            # The unit errors are a placeholder: only the data and their mask are used.
            self._observations = Observations(self.data, errors=1, covariance=None)
        else:
            self._observations = Observations(self.data, self.errors, self.covariance)

    def get_requirements(self) -> list[str]:
        return self._required_names

    def get_can_support_params(self) -> list[str]:
        return self._optional_names

    def count_observables(self) -> int:
        return len(self._observations.gaussian.data)

    def measurement_options(self) -> set[str]:
        return {"errors", "covariance", "data"} - set(self._noise_functions)

    def observables(self, /, **params: float) -> Array:
        """Return the means, followed by any parameter-dependent variances or covariance."""
        prediction = self._function(params)
        means = self._observations.convert_prediction(prediction)
        if not self._noise_functions:
            return means
        ((option, noise_function),) = self._noise_functions.items()
        noise = self._observations.convert_noise(
            noise_function(params), option, np.size(prediction)
        )
        return np.concatenate([means, noise])

    def measurement(self, mock: Array | None) -> Measurement:
        gaussian = self._observations.gaussian
        if not self._noise_functions:
            return gaussian if mock is None else gaussian.with_data(mock)
        if mock is None:
            return VaryingGaussian(self.count_observables(), gaussian.data, None)
        # For m means, the mock has 2 m entries with variances, or m + m^2 with a covariance.
        has_variances = "errors" in self._noise_functions
        mean_count = len(mock) // 2 if has_variances else int(np.sqrt(len(mock)))
        return VaryingGaussian(mean_count, None, mock)
