"""Primordial abundances and the neutron lifetime."""

import numpy as np

from cobaya_dali import options
from cobaya_dali.cobaya_interface.model.component_errors import convert_to_logged_error
from cobaya_dali.cobaya_interface.model.probe import Probe
from cobaya_dali.errors import InputError
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.physics.nucleosynthesis import compute_helium_mass_fraction
from cobaya_dali.problem.measurements import Gaussian, Measurement

# The standard deviations that Ryan et al. (2022) use. That of tau_n is in seconds.
DEFAULT_ERRORS = {"Y_p": 0.004, "DH": 0.03e-5, "tau_n": 0.6}
# D/H is about 2.5e-5, so a value above this was given in units of 1e-5.
MAX_DEUTERIUM_RATIO = 1e-3


class BBN(Probe):
    """Mock or measured helium, deuterium and neutron lifetime, with independent errors."""

    data: dict[str, float] | None
    errors: dict[str, float | None] | None
    helium: str

    @convert_to_logged_error
    def initialize(self) -> None:
        if (self.data is None) == (self.fiducial is None):
            raise InputError("Give either data (measured) or fiducial (mock), and not both.")
        options.parse_choice(self.helium, ("nucleon", "mass"), "helium")
        user_errors = options.default_to_empty(self.errors)
        errors = DEFAULT_ERRORS | options.parse_mapping(user_errors, DEFAULT_ERRORS, "errors")
        errors = {name: error for name, error in errors.items() if error is not None}
        self._errors = options.parse_number_mapping(errors, None, "errors", above=0)
        self._used_names = list(self._errors)
        if self.data is not None:
            self._values = options.parse_number_mapping(self.data, DEFAULT_ERRORS, "data", above=0)
            if self._values.get("DH", 0) > MAX_DEUTERIUM_RATIO:
                raise InputError("data.DH is the ratio itself: write 2.5e-5, not 2.5.")
            self._used_names = [name for name in self._used_names if name in self._values]
        if not self._used_names:
            raise InputError("No measurement is left: use at least one of Y_p, DH and tau_n.")

    def get_requirements(self) -> list[str]:
        return [name for name in self._used_names if name != "tau_n" or self.data is not None]

    def get_can_support_params(self) -> list[str]:
        return ["tau_n"]

    def initialize_with_params(self) -> None:
        # CAMB's tables have no neutron lifetime. A mock omits it unless it is a parameter.
        if "tau_n" in self._used_names and "tau_n" not in self.input_params and self.data is None:
            self._used_names.remove("tau_n")

    def observables(self, **params: float) -> Array:
        if self.helium == "mass" and "Y_p" in params:
            params["Y_p"] = compute_helium_mass_fraction(params["Y_p"])
        return np.array([params[name] for name in self._used_names])

    def measurement(self, mock: Array | None) -> Measurement:
        data = [self._values[name] for name in self._used_names] if mock is None else mock
        return Gaussian(data, [self._errors[name] for name in self._used_names])
