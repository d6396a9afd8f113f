"""Credible limits against closed forms, and the formatting of limits and labels."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from cobaya_dali import forecast
from cobaya_dali.report.summary.labels import get_figure_label, get_latex_label
from cobaya_dali.report.summary.marginals import Marginal
from cobaya_dali.report.text.constraints import LATEX, format_constraint


def forecast_marginals(prior, fiducial=0.0, error=1.0):
    """Return the marginals of one directly measured parameter, x, with that prior."""
    return forecast(lambda x: [x], [fiducial], errors=error, priors={"x": prior}).marginals


@pytest.mark.parametrize(("prior", "kind", "sign"), [([0, 9], "upper", 1), ([-9, 0], "lower", -1)])
def test_posterior_at_prior_bound_has_one_sided_limit(prior, kind, sign):
    marginals = forecast_marginals(prior)
    exact = marginals["exact"]["x"]
    fisher = marginals["fisher"]["x"]
    assert (exact.limit, fisher.limit) == (kind, "two-sided")
    assert (exact.lower95, exact.upper95) == pytest.approx(sorted([0, sign * 1.96]), abs=0.03)
    assert (fisher.lower95, fisher.upper95) == pytest.approx((-1.96, 1.96), abs=1e-3)


def test_flat_posterior_has_no_limit():
    exact = forecast_marginals([-1, 1], error=100)["exact"]["x"]
    assert exact.limit == "none" and format_constraint(exact, 95) == "no limit"


def test_skewed_posterior_gets_highest_density_interval():
    distribution = stats.gamma(3)
    exact = forecast_marginals({"dist": "gamma", "a": 3}, 2.0, error=1e3)["exact"]["x"]
    for percentage in (68, 95):
        mass = percentage / 100
        lower, upper, kind = exact.get_interval(percentage)
        lower_tail = optimize.minimize_scalar(
            lambda p, mass=mass: distribution.ppf(p + mass) - distribution.ppf(p),
            bounds=(0, 1 - mass),
        ).x
        assert kind == "two-sided"
        assert (lower, upper) == pytest.approx(
            distribution.ppf([lower_tail, lower_tail + mass]), abs=0.08
        )


UPPER_LIMIT = Marginal(1.668e-4, 1.5e-4, 0, 2e-4, 0, 4.567e-4, "upper", "upper")
SKEWED = Marginal(0.0671, 0.03, 0.025, 0.091, 0.01, 0.14, "two-sided", "two-sided")


@pytest.mark.parametrize(
    ("marginal", "percentage", "text", "latex"),
    [
        (UPPER_LIMIT, 95, "< 0.000457", "$< 0.000457$"),
        (Marginal.from_gaussian(2.5, 1.44), 68, "2.5 +- 1.4", r"$2.5\pm 1.4$"),
        (Marginal.from_gaussian(67.36, 0.54), 95, "67.4 +- 1.1", r"$67.4\pm 1.1$"),
        (Marginal.from_gaussian(0.010411, 3.1e-7), 68, "0.01041100 +- 0.00000031", None),
        (Marginal.from_gaussian(2.1e-9, 3e-11), 68, "(2.100 +- 0.030)e-9", None),
        (Marginal.from_gaussian(12345.6, 2.3), 68, "12345.6 +- 2.3", None),
        (SKEWED, 68, "0.067 +0.024 -0.042", "$0.067^{+0.024}_{-0.042}$"),
    ],
)
def test_constraint_format_in_text_and_latex(marginal, percentage, text, latex):
    assert format_constraint(marginal, percentage) == text
    assert latex is None or format_constraint(marginal, percentage, LATEX) == latex


@given(st.integers(-30, 30), st.floats(-8, 2), st.floats(-9.9, 9.9))
def test_formatted_value_is_accurate_to_precision_of_its_error(power, log_relative_error, mantissa):
    mean = mantissa * 10.0**power
    std = 10.0 ** (power + log_relative_error)
    pattern = r"\(?(\S+) \+- ([\d.]+)\)?(?:e(\S+))?"
    text = format_constraint(Marginal.from_gaussian(mean, std), 68)
    value, error, exponent = re.fullmatch(pattern, text).groups()
    unit = 10.0 ** int(exponent or 0)
    np.testing.assert_allclose(
        [float(value) * unit, float(error) * unit], [mean, std], atol=0.3 * std
    )


@pytest.mark.parametrize(
    "label",
    [
        r"\textrm{A}_s",
        r"N_{\rm eff}",
        r"\sum m_\nu\,[\mathrm{eV}]",
        r"\bm{w}",
        r"\mbox{age}",
        r"f\le 1",
    ],
)
def test_valid_user_label_is_preserved(label):
    assert get_latex_label("As", {"As": label}) == label
    assert get_figure_label("As", {"As": label}) != get_figure_label("As", {})


@pytest.mark.parametrize("label", [r"\input{/etc/passwd}", r"\Neff", "a$ b", "a}", r"50% \\&"])
def test_invalid_label_is_escaped_with_warning(label, caplog):
    escaped = get_latex_label("As", {"As": label + " "})
    assert escaped.startswith(r"\mathrm{") and not re.search(
        r"\\input|\\Neff|(?<!\\)[$%&]", escaped
    )
    assert "shown as text" in caplog.text


def test_standard_labels_have_units():
    assert get_latex_label("nnu", {}) == r"N_\mathrm{eff}"
    assert get_latex_label("mnu", {}) == r"\Sigma m_\nu\,[\mathrm{eV}]"
    assert get_latex_label("A_dust_BB", {}) == r"A_\mathrm{dust}^{BB}"
