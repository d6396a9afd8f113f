"""Mock likelihoods whose presets add nuisance parameters to Cobaya's `params` block."""

from collections.abc import Mapping
from typing import Any

from cobaya_dali import options
from cobaya_dali.cobaya_interface.model.probe import Probe, resolve_mock_fiducial
from cobaya_dali.errors import ForecastError


class PresetProbe(Probe):
    """A mock with nuisance parameters, each fixed at its default unless it is in `params`.

    A preset adds them to `params` with their priors, so that they are marginalized.
    """

    @classmethod
    def build_preset_defaults(cls, option_values: dict[str, Any], /) -> dict[str, Any]:
        """Return the defaults, such as `params`, that the preset in `option_values` adds."""
        raise NotImplementedError

    @classmethod
    def get_modified_defaults(cls, defaults: dict[str, Any], input_options: Any = None) -> Any:
        """Add the preset's defaults. Cobaya calls this hook while it completes the input."""
        option_values = defaults | dict(input_options or {})
        if option_values["preset"] is None and not option_values.get("nuisance"):
            return defaults
        try:
            return defaults | cls.build_preset_defaults(option_values)
        except ForecastError:
            # Cobaya would obscure an error from this hook. `initialize` raises the same one later.
            return defaults

    def collect_options(self) -> dict[str, Any]:
        """Return the value of every option by name, after checking that `fiducial` is a mapping."""
        options.parse_mapping(self.fiducial, None, "fiducial")
        return {name: getattr(self, name) for name in self.get_defaults()}

    def get_can_support_params(self) -> list[str]:
        return list(self.nuisance_defaults)

    def resolve_fiducial_values(self) -> dict[str, float]:
        """Return the parameter values of the mock data, including all nuisance parameters."""
        model = self.provider.model
        constants = model.parameterization.constant_params()
        return self.nuisance_defaults | constants | resolve_mock_fiducial(model)


def build_nuisance_entries(
    priors: Mapping[str, Mapping[str, Any]], defaults: Mapping[str, float], fiducial: Any
) -> dict[str, Any]:
    """Return a `params` entry for each nuisance parameter in both `priors` and `defaults`.

    Parameters
    ----------
    priors : mapping
        For each parameter, a `proposal`, and either the `range` of a uniform prior or the `sigma`
        of a Gaussian one. A Gaussian is centered on the mock's value, so it does not bias the fit.
    defaults : mapping
        The mock's value of each parameter that `fiducial` omits.
    fiducial : mapping
        The likelihood's `fiducial` option, not yet validated.
    """
    fiducial_values = options.parse_mapping(fiducial, None, "fiducial")
    entries = {}
    for name, specification in priors.items():
        if name not in defaults:
            continue
        center = options.parse_number(fiducial_values.get(name, defaults[name]), f"fiducial.{name}")
        if "range" in specification:
            prior = dict(zip(("min", "max"), specification["range"]))
        else:
            prior = {"dist": "norm", "loc": center, "scale": specification["sigma"]}
        entries[name] = {"prior": prior, "ref": center, "proposal": specification["proposal"]}
    return entries
