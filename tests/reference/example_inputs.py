"""The inputs in `yaml_examples/`, and the check of a finished chain against the real model."""

from pathlib import Path

import getdist
import numpy as np
from cobaya import get_model
from cobaya.yaml import yaml_load_file

REPOSITORY_ROOT = Path(__file__).parents[2]
FORECAST_COMPONENT = "cobaya_dali.Forecast"
# The number of a chain's rows at which the real model is called to validate it.
VALIDATION_DRAW_COUNT = 24


def load_forecast_example(name, **settings):
    """Return the input in `yaml_examples/NAME.yaml`, with `settings` added to its sampler's."""
    info = yaml_load_file(str(REPOSITORY_ROOT / "yaml_examples" / f"{name}.yaml"))
    info["sampler"][FORECAST_COMPONENT] = (info["sampler"][FORECAST_COMPONENT] or {}) | settings
    return info


def compute_chain_chi2_errors(info, prefix, draw_count):
    """Evaluate the model of `info` at `draw_count` weighted draws from the chain at `prefix`.

    Returns the points, (draw_count, n), and the real chi-square minus the chain's at each.
    """
    chain = getdist.loadMCSamples(prefix, no_cache=True)
    model = get_model({key: info[key] for key in info if key not in ("sampler", "output")})
    rng = np.random.default_rng(0)
    rows = rng.choice(chain.numrows, draw_count, p=chain.weights / chain.norm)
    points = np.array([chain[name][rows] for name in model.parameterization.sampled_params()]).T
    exact_chi2 = -2 * np.array([model.loglike(point)[0] for point in points])
    return points, exact_chi2 - chain["chi2"][rows]
