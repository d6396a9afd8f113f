"""Builders of Cobaya inputs, and helpers that run them and read their results."""

import json
from pathlib import Path

import cobaya
import numpy as np
import pytest
from cobaya.yaml import yaml_load_file

from tests.reference.toy_models import TOY_FIDUCIAL, compute_plain_loglike

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "yaml_examples"
# The marks that move one case of a parametrized test to the second tier, on the simulated clock.
SECOND_TIER = (pytest.mark.full, pytest.mark.simulated_clock)
FORECAST_SAMPLER = "cobaya_dali.Forecast"
GAUSSIAN_DATA = "cobaya_dali.GaussianData"
MOCK_CMB = "cobaya_dali.MockCMB"


def run_cobaya(info, **flags):
    """Run `info` with `cobaya.run`, and return the sampler's result."""
    _, sampler = cobaya.run(info, **flags)
    return sampler.products()["result"]


def read_summary(prefix="chains/run"):
    return json.loads(Path(f"{prefix}.summary.json").read_text())


def read_logged_calls():
    """Return the points (a, b), as strings, at which `SlowTheory` has been evaluated."""
    path = Path("calls.log")
    if not path.exists():
        return []
    return [tuple(line.split()[1:]) for line in path.read_text().splitlines()]


def get_moments(result, kind):
    """Return the means and standard deviations of posterior `kind`, (2, parameter_count)."""
    marginals = result.marginals[kind]
    return np.array([[marginals[name].mean, marginals[name].std] for name in result.parameters]).T


def assert_moments(result, kind, expected_moments, mean_tolerance, std_tolerance):
    """Compare posterior `kind` with `expected_moments`: means, then standard deviations.

    Both tolerances are in units of the expected standard deviation.
    """
    mean, std = get_moments(result, kind)
    expected_mean = expected_moments[0]
    expected_std = expected_moments[1]
    np.testing.assert_allclose((mean - expected_mean) / expected_std, 0, atol=mean_tolerance)
    np.testing.assert_allclose(std, expected_std, rtol=std_tolerance)


def load_example_info(name, **settings):
    """Load yaml_examples/`name`.yaml, with `settings` added to the sampler's options."""
    info = yaml_load_file(str(EXAMPLES_DIRECTORY / f"{name}.yaml"))
    if settings:
        info["sampler"][FORECAST_SAMPLER] = (info["sampler"][FORECAST_SAMPLER] or {}) | settings
    return info


def build_decay_info(error=0.05, **settings):
    """Return an input with mock decay data and no theory. `settings` are sampler options."""
    likelihood_options = {
        "function": "tests.reference.toy_models.compute_decay",
        "errors": error,
        "fiducial": {"a": 1, "b": 0.8},
    }
    return {
        "likelihood": {GAUSSIAN_DATA: likelihood_options},
        "params": {"a": {"prior": [0, 3]}, "b": {"prior": [0, 4]}},
        "sampler": {FORECAST_SAMPLER: {"plots": False, **settings}},
        "output": "chains/run",
    }


def build_slow_info(theory=None, **settings):
    """Return an input with a `CurveProbe` mock, and a `SlowTheory` with the options `theory`."""
    info = build_decay_info(**{"cheap": False} | settings)
    info["theory"] = {"tests.reference.toy_models.SlowTheory": theory}
    info["likelihood"] = {"tests.reference.toy_models.CurveProbe": {"fiducial": {"a": 1, "b": 0.8}}}
    return info


def build_measured_info(**settings):
    """Return an input with a `SlowTheory`, and a likelihood that exposes only its value."""
    info = build_slow_info(**{"exact": True} | settings)
    info["likelihood"] = {"plain": {"external": compute_plain_loglike, "requires": {"curve": None}}}
    info["params"] = {
        "a": {"prior": [0, 3], "ref": 1.2, "proposal": 0.03},
        "b": {"prior": [0.01, 4], "ref": 0.9, "proposal": 0.03},
        "half_life": None,
    }
    return info


def build_toy_cmb_info(**options):
    """Return an input with `ToyCMB` and a MockCMB, whose defaults `options` override."""
    defaults = {
        "fiducial": TOY_FIDUCIAL,
        "fsky": 0.5,
        "noise_uk_arcmin": 5,
        "beam_arcmin": 10,
        "ell_ranges": {"tt": [2, 300], "te": [2, 400], "ee": [2, 400]},
    }
    return {
        "theory": {"tests.reference.toy_models.ToyCMB": None},
        "likelihood": {MOCK_CMB: defaults | options},
        "params": {
            name: {"prior": [value - 0.5, value + 0.5], "ref": value, "proposal": 0.003}
            for name, value in TOY_FIDUCIAL.items()
        },
    }


def build_probe_infos():
    """Return an input for each kind of small built-in probe."""
    bao_info = load_example_info("bao_lcdm")
    bao_info["likelihood"]["cobaya_dali.MockBAO"] = {"fiducial": {"H0": 67.7117, "omegam": 0.2967}}
    cmb_info = build_toy_cmb_info(
        lensing_noise="quadratic", ell_ranges={"tt": [2, 300], "ee": [2, 200], "pp": [2, 100]}
    )
    return {
        "gaussian": build_decay_info(),
        "cmb": cmb_info,
        "bao": bao_info,
        "hz": load_example_info("hz_lcdm"),
        "bbn": load_example_info("bbn"),
    }
