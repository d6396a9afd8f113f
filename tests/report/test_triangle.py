"""The regions of a triangle plot against independent draws, and its tick labels."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.path import Path

from cobaya_dali.io.formats.samples_file import FisherMoments, NamedSamples, StoredPosteriors
from cobaya_dali.report.figures.contours import CONTOUR_MASSES, GaussianContours, SampledContours
from cobaya_dali.report.figures.triangle import Layer, TrianglePlot

SAMPLE_COUNT = 30_000
# A mass estimated from this many draws scatters by 0.003, in the contour and again in the test.
MASS_TOLERANCE = 0.01
# For each distribution, a map from two standard normal variables, and the parameters' bounds.
DISTRIBUTIONS = {
    "isotropic": (lambda u, v: (u, v), {}),
    "degenerate": (lambda u, v: (u, -u + 0.02 * v), {}),
    "curved": (lambda u, v: (u, u * u + 0.5 * v), {}),
    "multimodal": (lambda u, v: (u + 4 * np.sign(v), abs(v) * np.sign(u)), {}),
    "one bound": (lambda u, v: (v + 5 * abs(u), abs(u)), {"b": [0, None]}),
    "two bounds": (lambda u, v: (abs(u), abs(v)), {"a": [0, 9], "b": [0, None]}),
    "large offset": (lambda u, v: (1e9 + 1e-2 * u, 1e-20 * (u + v)), {}),
}


def compute_sampled_regions(points, ranges):
    """Return the regions of equally weighted `points`, (2, SAMPLE_COUNT)."""
    samples = NamedSamples(dict(zip("ab", points)), np.ones(SAMPLE_COUNT))
    posteriors = StoredPosteriors({"exact": samples}, None, [], {}, ranges, [])
    return SampledContours(posteriors, "exact").compute_regions("a", "b")


def compute_enclosed_mass(region, points):
    """Return the fraction of `points`, (2, k), inside `region`."""
    center = np.mean(points, axis=1)
    scale = np.std(points, axis=1)
    area = Path((region.area.vertices - center) / scale, region.area.codes)
    return area.contains_points((np.transpose(points) - center) / scale).mean()


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_sampled_regions_enclose_nominal_mass(distribution):
    transform, ranges = DISTRIBUTIONS[distribution]
    rng = np.random.default_rng(0)
    training_points = transform(*rng.normal(size=(2, SAMPLE_COUNT)))
    test_points = transform(*rng.normal(size=(2, SAMPLE_COUNT)))
    regions = compute_sampled_regions(training_points, ranges)
    masses = [compute_enclosed_mass(region, test_points) for region in regions]
    np.testing.assert_allclose(masses, CONTOUR_MASSES, atol=MASS_TOLERANCE)


def test_region_of_linearly_dependent_parameters_follows_their_line():
    u = np.random.default_rng(1).normal(size=SAMPLE_COUNT)
    x, y = compute_sampled_regions((u, 3 * u), {})[0].outline.vertices.T
    np.testing.assert_allclose(y, 3 * x, atol=0.02)
    # As for any thin ellipse, the ends are at a delta chi-square of 5.99.
    assert x.max() == pytest.approx(2.45, abs=0.05)


@pytest.mark.parametrize("correlation", [0, 0.7, -0.999])
def test_fisher_ellipses_enclose_nominal_mass(correlation):
    mean = np.array([3, -1])
    covariance = np.array([[4, 2 * correlation], [2 * correlation, 1]])
    points = np.random.default_rng(0).multivariate_normal(mean, covariance, 10 * SAMPLE_COUNT).T
    contours = GaussianContours(FisherMoments(["a", "b"], mean, covariance))
    regions = contours.compute_regions("b", "a")
    masses = [compute_enclosed_mass(region, points[::-1]) for region in regions]
    np.testing.assert_allclose(masses, CONTOUR_MASSES, atol=0.003)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(-25, 25), st.floats(1, 10), st.floats(-1e4, 1e4))
def test_tick_labels_match_tick_values_and_stay_inside_figure(power, width, center):
    limits = tuple(10.0**power * width * (center + np.array([-1, 1])))
    contours = GaussianContours(FisherMoments(["a", "b"], np.zeros(2), np.eye(2)))
    plot = TrianglePlot([Layer(contours, "", "black")], {"a": limits, "b": limits}, {})
    axes = plot.panels[1, 0]
    _, separator, exponent = axes.get_xlabel().partition("10^{")
    unit = 10.0 ** int(exponent[:-2]) if separator else 1
    texts = [tick.get_text().replace("\N{MINUS SIGN}", "-") for tick in axes.get_xticklabels()]
    assert len(texts) >= 2
    np.testing.assert_allclose(
        unit * np.array(texts, float), axes.get_xticks(), rtol=0, atol=1e-6 * np.ptp(limits)
    )
    assert (plot.figure.get_tightbbox().p0 >= 0).all()
