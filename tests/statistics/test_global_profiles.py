"""Profiles with several modes or branches, against closed forms and grids."""

import numpy as np
import pytest
from support import SECOND_TIER

from cobaya_dali import forecast


def get_limits(result, name, percentage):
    profile = result.summary()["profiles"][name]
    return [profile[f"lower{percentage}"], profile[f"upper{percentage}"]]


@pytest.mark.full
@pytest.mark.simulated_clock
@pytest.mark.parametrize(("error", "cheap"), [(0.06, False), (0.004, True)])
def test_interval_spans_two_equal_modes(error, cheap):
    result = forecast(
        lambda coupling, offset: [coupling**2 + offset, offset],
        {"coupling": 0.8, "offset": 0},
        errors=error,
        priors={"coupling": [-2, 2], "offset": [-1, 1]},
        profiles=["coupling"],
        cheap=cheap,
    )
    std = np.sqrt(2) * error
    expected = np.sqrt(0.64 + 1.96 * std)
    assert get_limits(result, "coupling", 95) == pytest.approx([-expected, expected], abs=std / 30)
    profile = result.summary()["profiles"]["coupling"]
    expected_curve = ((np.array(profile["values"]) ** 2 - 0.64) / std) ** 2
    # Far above the intervals' delta chi-square, a node is only an upper bound.
    curves = np.minimum([profile["delta_chi2"], expected_curve], 9)
    np.testing.assert_allclose(*curves, atol=0.1)
    assert "spans several minima" in repr(result)


@pytest.mark.parametrize("cheap", [pytest.param(True, marks=SECOND_TIER), False])
def test_profile_switches_to_lower_branch(cheap):
    def predict(x, y):
        return [5 * (y**2 - 1), x - 1.5 * y, 0.6 * (y - 1)]

    def compute_profile(x):
        return np.square(predict(x, np.linspace(-3, 3, 6001))).sum(axis=0).min()

    priors = {"x": [-8, 8], "y": [-3, 3]}
    result = forecast(
        predict, {"x": 1.5, "y": 1}, errors=1, priors=priors, profiles="x", cheap=cheap
    )
    profile = result.summary()["profiles"]["x"]
    expected = [compute_profile(x) for x in profile["values"]]
    np.testing.assert_allclose(profile["delta_chi2"], expected, atol=0.1)
    assert compute_profile(profile["lower95"]) == pytest.approx(3.84, abs=0.1)
    assert profile["lower95"] < -3


def test_best_fit_is_in_highest_mode_when_wider_mode_has_more_mass():
    def compute_log_likelihood(x):
        return np.logaddexp(-(x**2) / 2, 1.5 - ((x - 5) / 0.1) ** 2 / 2)

    info = {
        "likelihood": {"modes": compute_log_likelihood},
        "params": {"x": {"prior": [-6, 7], "ref": 0}},
    }
    result = forecast(info, profiles=["x"], cheap=True)
    assert result.summary()["best_fit"]["point"]["x"] == pytest.approx(5, abs=0.01)
    assert get_limits(result, "x", 68) == pytest.approx([4.9, 5.1], abs=0.005)
    assert get_limits(result, "x", 95) == pytest.approx([-(0.84**0.5), 5.196], abs=0.02)


@pytest.mark.parametrize(
    "measured_mass", [pytest.param(-1.5, marks=SECOND_TIER), pytest.param(0, marks=SECOND_TIER), 1]
)
def test_bounded_gaussian_has_no_prior_volume_effect(measured_mass):
    priors = {"mass": [0, 20], "other": [-20, 20]}
    result = forecast(
        lambda mass, other: [mass, mass + other],
        {"mass": 1, "other": 0},
        data=[measured_mass, 0],
        errors=1,
        priors=priors,
        profiles="mass",
    )
    expected = measured_mass + np.sqrt(3.84 + min(measured_mass, 0) ** 2)
    assert get_limits(result, "mass", 95) == [None, pytest.approx(expected, abs=0.01)]
    assert "volume matters" not in repr(result)
