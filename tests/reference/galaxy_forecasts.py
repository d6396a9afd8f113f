"""Published and independently computed errors for the presets of the galaxy surveys."""

import numpy as np

import cobaya_dali
from tests.reference.example_inputs import load_forecast_example

EUCLID_PARAMETERS = ("omegam", "omegab", "h", "ns", "sigma8", "w", "wa")
# Their Fisher errors by (probe, setting), from a code that shares only CAMB with this one.
EUCLID_FISHER_ERRORS = {
    ("shear", "pessimistic"): [0.01404, 0.0237, 0.1378, 0.03489, 0.01552, 0.1623, 0.5915],
    ("shear", "optimistic"): [0.0110, 0.02302, 0.1346, 0.02951, 0.01117, 0.1369, 0.4677],
    ("3x2pt", "pessimistic"): [0.003609, 0.002665, 0.02062, 0.01025, 0.004148, 0.04298, 0.1752],
    ("3x2pt", "optimistic"): [0.001975, 0.002216, 0.01301, 0.003715, 0.001915, 0.02842, 0.1063],
    ("P(k, mu)", "pessimistic"): [0.01625, 0.002428, 0.02104, 0.01467, 0.01584, 0.1396, 0.4136],
    ("P(k, mu)", "optimistic"): [0.0151, 0.002206, 0.01803, 0.01279, 0.01461, 0.1280, 0.3822],
}
# (mean, std) in the pessimistic 3x2pt chains of Casas et al. (arXiv:2303.09451).
EUCLID_CHAIN_MOMENTS = {
    "omegam": (0.32017, 0.00377),
    "omegab": (0.050127, 0.00264),
    "h": (0.67142, 0.0209),
    "ns": (0.95959, 0.0106),
    "sigma8": (0.81537, 0.00437),
    "w": (-0.99895, 0.0449),
    "wa": (-0.0083627, 0.18),
    "A_IA": (1.7459, 0.182),
    "eta_IA": (-0.42085, 0.111),
    "b_1": (1.1002, 0.00778),
    "b_10": (1.7439, 0.0163),
}
# The errors on w and wa by preset, in the DESC's science requirements (arXiv:1809.01669).
LSST_DARK_ENERGY_ERRORS = {"lsst_y1": [0.147, 0.491], "lsst_y10": [0.096, 0.315]}


def build_euclid_info(probe, setting, **settings):
    """Return the input for one key of `EUCLID_FISHER_ERRORS`, with all nuisance parameters free."""
    info = load_forecast_example("euclid_3x2pt", **settings)
    del info["params"]["beta_IA"]
    options = info["likelihood"]["cobaya_dali.MockPhotometric"] | {"preset": f"euclid_{setting}"}
    if probe == "shear":
        options["lenses"] = False
    class_name = "MockSpectroscopic" if probe == "P(k, mu)" else "MockPhotometric"
    return info | {"likelihood": {f"cobaya_dali.{class_name}": options}}


def build_lsst_info(preset):
    """Return the input of lsst.yaml with this `preset`."""
    info = load_forecast_example("lsst")
    info["likelihood"]["cobaya_dali.MockPhotometric"]["preset"] = preset
    return info


def compute_fisher_errors(info, names):
    """Run a forecast on `info`, and return the marginal Fisher errors of the parameters `names`."""
    marginals = cobaya_dali.forecast(info, check=False).marginals["fisher"]
    return np.array([marginals[name].std for name in names])
