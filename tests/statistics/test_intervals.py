"""Every reported interval contains its nominal probability, by the distribution's own CDF."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from support import GAUSSIAN_DATA

from cobaya_dali import forecast
from cobaya_dali.io.formats.samples_file import FisherMoments, NamedSamples, StoredPosteriors
from cobaya_dali.report.summary.marginals import (
    CREDIBLE_PERCENTAGES,
    Marginal,
    compute_marginal_limits,
)
from cobaya_dali.report.text.constraints import format_constraint
from cobaya_dali.verdict.marginals import MeanAndStd

DISTRIBUTIONS = {
    "lognormal": stats.lognorm(1.15),
    "extreme lognormal": stats.lognorm(4),
    "cauchy": stats.cauchy(),
    "two modes": stats.dgamma(40),
    "exponential": stats.expon(),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@settings(max_examples=4)
@given(st.integers(0, 1000), st.booleans(), st.integers(-9, 9))
def test_interval_contains_nominal_probability(name, seed, is_bounded, power):
    distribution = DISTRIBUTIONS[name]
    unit = 10.0**power
    rng = np.random.default_rng(seed)
    values = unit * distribution.rvs(30_000, random_state=rng)
    samples = NamedSamples({"x": values}, rng.uniform(0.5, 1.5, len(values)))
    ranges = {"x": [0, None]} if is_bounded and distribution.support()[0] == 0 else {}
    no_fisher_moments = FisherMoments([], np.empty(0), np.empty((0, 0)))
    posteriors = StoredPosteriors({"exact": samples}, no_fisher_moments, [], {}, ranges, [])
    moments = {"x": MeanAndStd(values.mean(), values.std())}
    marginal = compute_marginal_limits(moments, posteriors, "exact")["x"]
    for percentage, tolerance in zip(CREDIBLE_PERCENTAGES, (0.02, 0.01)):
        lower, upper, _ = marginal.get_interval(percentage)
        mass = distribution.cdf(upper / unit) - distribution.cdf(lower / unit)
        assert mass == pytest.approx(percentage / 100, abs=tolerance)


def test_lognormal_derived_interval_is_positive_and_contains_nominal_probability():
    likelihood = {"function": "lambda x: [x]", "errors": 0.5, "fiducial": {"x": 0}}
    params = {"x": {"prior": [-8, 8]}, "mass": {"derived": "lambda x: 10**x"}}
    result = forecast({"likelihood": {GAUSSIAN_DATA: likelihood}, "params": params})
    marginal = result.marginals["exact"]["mass"]
    cdf = stats.lognorm(0.5 * np.log(10)).cdf
    assert cdf(marginal.upper68) - cdf(marginal.lower68) == pytest.approx(0.68, abs=0.02)
    assert marginal.lower68 > 0


@pytest.mark.parametrize(
    ("marginal", "expected"),
    [
        (Marginal(0, 30, -1.8, 1.8, -13, 13, "two-sided", "two-sided"), "0.0 +- 1.8"),
        (Marginal(1.94, 3.3, 0.02, 1.72, 0.01, 6.6, "two-sided", "two-sided"), "[0.0, 1.7]"),
    ],
    ids=["heavy tails", "mean outside"],
)
def test_formatted_constraint_shows_credible_interval(marginal, expected):
    assert format_constraint(marginal, 68) == expected


@pytest.mark.parametrize("row_count", [1, 2, 50])
def test_constant_sample_has_intervals_of_zero_width(row_count):
    samples = NamedSamples({"x": np.full(row_count, 28.3)}, np.ones(row_count))
    no_fisher_moments = FisherMoments([], np.empty(0), np.empty((0, 0)))
    posteriors = StoredPosteriors(
        {"dali": samples}, no_fisher_moments, [], {}, {"x": [20, 120]}, []
    )
    marginal = compute_marginal_limits({"x": MeanAndStd(28.3, 0)}, posteriors, "dali")["x"]
    assert marginal.get_interval(95)[:2] == (28.3, 28.3)
