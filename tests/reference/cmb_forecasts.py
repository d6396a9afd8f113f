"""Published and independently computed errors for the presets of MockCMB."""

from dataclasses import dataclass

import cobaya_dali
from tests.reference.example_inputs import load_forecast_example

# (fiducial, flat prior). The fiducial is Planck's best fit (arXiv:1807.06209).
LCDM_PARAMETERS = {
    "ombh2": (0.02237, [0.005, 0.1]),
    "omch2": (0.12, [0.001, 0.99]),
    "theta_MC_100": (1.04092, [0.5, 10]),
    "tau": (0.0544, [0.01, 0.8]),
    "logA": (3.044, [1.61, 3.91]),
    "ns": (0.9649, [0.8, 1.2]),
}
# The same for the parameters beyond LCDM.
EXTENSION_PARAMETERS = {"mnu": (0.06, [0, 5]), "nnu": (3.044, [0.05, 10]), "r": (0.0, [0, 3])}
# CAMB's inputs, as functions of the sampled parameters.
CAMB_CONVERSIONS = {
    "As": {"value": "lambda logA: 1e-10 * np.exp(logA)", "derived": False},
    "cosmomc_theta": {"value": "lambda theta_MC_100: theta_MC_100 / 100", "derived": False},
}
# Planck's published errors.
PLANCK_ERRORS = dict(zip(LCDM_PARAMETERS, (0.00015, 0.0012, 0.00031, 0.0073, 0.014, 0.0042)))
# An independent code's Fisher errors for `build_white_noise_sat_info`, in its parameter order.
SAT_FISHER_ERRORS = [0.001446, 0.912, 0.0343, 0.00654, 0.0915, 0.133, 0.0317, 0.0279]
# That code's 95% upper limit on r.
SAT_R_UPPER_LIMIT = 0.00313


def build_white_noise_sat_info():
    """Return so_sat.yaml with white polarization noise at SO's temperature noise levels."""
    info = load_forecast_example("so_sat")
    info["likelihood"]["cobaya_dali.MockCMB"] |= {
        "polarisation_noise_uk_arcmin": [35, 21, 2.6, 3.3, 6.3, 16],
        "knees": {},
        "lensing_covariance": False,
    }
    return info


@dataclass(frozen=True)
class PublishedForecast:
    """A forecast for one preset, and the errors that its experiment has published.

    Attributes
    ----------
    extension : str or None
        The free parameter beyond LCDM. If it is r, the LCDM parameters are fixed.
    ranges : dict
        The (minimum, maximum) of the expected error on each parameter.
    tau_prior_std : float or None
        The width of a Gaussian prior on tau.
    is_upper_limit : bool
        Whether the errors are one-sided 68% limits of the exact posterior, not Fisher errors.
    """

    preset: str
    extension: str | None
    ranges: dict[str, tuple[float, float]]
    has_bao: bool = False
    tau_prior_std: float | None = None
    is_upper_limit: bool = False

    def build_info(self):
        """Return the Cobaya input."""
        sampled = {} if self.extension == "r" else dict(LCDM_PARAMETERS)
        if self.extension:
            sampled[self.extension] = EXTENSION_PARAMETERS[self.extension]
        params = {name: {"value": value} for name, (value, _) in LCDM_PARAMETERS.items()}
        params |= {name: {"prior": prior} for name, (_, prior) in sampled.items()}
        for name in ("logA", "theta_MC_100"):
            params[name]["drop"] = True
        if self.tau_prior_std:
            params["tau"]["prior"] = {"dist": "norm", "loc": 0.0544, "scale": self.tau_prior_std}
        mock_options = {"fiducial": {name: value for name, (value, _) in sampled.items()}}
        likelihood = {"cobaya_dali.MockCMB": mock_options | {"preset": self.preset}}
        if self.has_bao:
            likelihood["cobaya_dali.MockBAO"] = mock_options
        params |= CAMB_CONVERSIONS
        return {"theory": {"camb": None}, "likelihood": likelihood, "params": params}

    def compute_errors(self):
        """Run the forecast, and return the error on each parameter in `ranges`."""
        result = cobaya_dali.forecast(self.build_info(), check=self.is_upper_limit)
        if self.is_upper_limit:
            chain = result.getdist()["exact"]
            return {name: chain.confidence(name, 0.32, upper=True) for name in self.ranges}
        return {name: result.marginals["fisher"][name].std for name in self.ranges}


def _compute_range(value, relative_tolerance):
    return (1 - relative_tolerance) * value, (1 + relative_tolerance) * value


PUBLISHED_CMB_FORECASTS = {
    "planck_2018": PublishedForecast(
        "planck_2018",
        None,
        {name: _compute_range(error, 0.17) for name, error in PLANCK_ERRORS.items()},
    ),
    "planck_so": PublishedForecast("planck_so", "mnu", {"mnu": (0.025, 0.034)}, has_bao=True),
    "cmb_s4": PublishedForecast("cmb_s4", "nnu", {"nnu": (0.027, 0.033)}, tau_prior_std=0.007),
    "pico_neff": PublishedForecast("pico", "nnu", {"nnu": (0.025, 0.035)}),
    "pico_r": PublishedForecast("pico", "r", {"r": (0.5e-4, 2e-4)}),
    "litebird_r": PublishedForecast("litebird", "r", {"r": (0.4e-3, 1.1e-3)}, is_upper_limit=True),
    "litebird_tau": PublishedForecast("litebird", None, {"tau": (0.002, 0.003)}),
    "so_sat": PublishedForecast("so_sat", "r", {"r": _compute_range(0.003, 0.2)}),
    "so_lat": PublishedForecast("so_lat", "nnu", {"nnu": _compute_range(0.062, 0.1)}),
}
