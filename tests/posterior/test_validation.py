"""The validation test, on surrogate models whose errors are known in closed form."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stage_support import build_density, build_trust_region, build_unit_gaussian, draw_samples

from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.posterior.boundary_layer import select_layer_points
from cobaya_dali.posterior.validation import ValidationSet, measure_errors


def compute_gaussian_chi2(points):
    return (points**2).sum(axis=1)


@pytest.fixture(scope="module")
def pilot():
    return draw_samples(build_density(compute_gaussian_chi2), [build_unit_gaussian(3)])


def validate_against(
    pilot,
    compute_true_chi2,
    count,
    seed=0,
    *,
    compute_surrogate_chi2=compute_gaussian_chi2,
    domain=None,
    modes=(),
):
    """Return the errors that `count` validation points measure for the surrogate of `pilot`."""
    rng = np.random.default_rng(seed)
    domain = domain or build_trust_region(pilot.points.shape[1])
    validation_set = ValidationSet.from_samples(pilot, domain, modes, 1.0, count, rng)
    predicted = build_density(compute_surrogate_chi2)(validation_set.points)
    true = build_density(compute_true_chi2)(validation_set.points)
    return measure_errors(pilot, validation_set, predicted, true, 1)


def test_constant_chi2_offset_changes_only_the_evidence(pilot):
    errors = validate_against(pilot, lambda points: compute_gaussian_chi2(points) + 3, 20)
    assert errors.maximum < 1e-12
    assert errors.log_evidence == pytest.approx(1.5)


@given(st.floats(0.02, 0.2), st.floats(-0.1, 0.1), st.integers(0, 100))
def test_many_points_measure_the_errors_of_mean_and_width(pilot, shift, stretch, seed):
    def compute_true_chi2(points):
        return compute_gaussian_chi2((points - [shift, 0, 0]) / [1, 1 + stretch, 1])

    errors = validate_against(pilot, compute_true_chi2, 1500, seed)
    assert errors.mean == pytest.approx(shift, rel=0.25, abs=0.01)
    # Widths are measured about the surrogate's mean, so a shift adds shift^2 / 2 to one.
    assert errors.width == pytest.approx(max(abs(stretch), shift**2 / 2), rel=0.3, abs=0.02)


def test_twice_the_error_from_eight_points_covers_the_true_error(pilot):
    def compute_true_chi2(points):
        return compute_gaussian_chi2(points - [0.05, 0, 0])

    errors = [validate_against(pilot, compute_true_chi2, 8, seed).mean for seed in range(200)]
    assert np.mean(2 * np.array(errors) > 0.05) >= 0.95
    assert np.median(errors) < 0.1


def test_noise_that_changes_no_moment_averages_out(pilot):
    def compute_noisy_chi2(points):
        return compute_gaussian_chi2(points) + 0.5 * np.sin(1e6 * points.sum(axis=1))

    assert validate_against(pilot, compute_noisy_chi2, 20).maximum > 0.015
    assert validate_against(pilot, compute_noisy_chi2, 2000).maximum < 0.015


def test_spurious_mode_of_low_mass_is_detected():
    def compute_bimodal_chi2(points):
        main = -compute_gaussian_chi2(points) / 2
        spurious = -compute_gaussian_chi2(points - 30) / 2 - 5
        return -2 * np.logaddexp(main, spurious)

    modes = [build_unit_gaussian(1), GaussianApproximation(np.array([30.0]), np.eye(1))]
    pilot = draw_samples(build_density(compute_bimodal_chi2), modes)
    errors = validate_against(
        pilot, compute_gaussian_chi2, 8, compute_surrogate_chi2=compute_bimodal_chi2, modes=modes
    )
    assert errors.width > 0.1


@pytest.mark.parametrize(("true_limit", "should_pass"), [(1, True), (0.85, False), (1.15, False)])
def test_feasibility_boundary_is_validated_from_both_sides(true_limit, should_pass):
    def build_truncated_chi2(limit):
        return lambda points: np.where(points[:, 0] < limit, compute_gaussian_chi2(points), np.inf)

    pilot = draw_samples(build_density(build_truncated_chi2(1)), [build_unit_gaussian(2)])
    options = {
        "compute_surrogate_chi2": build_truncated_chi2(1),
        "domain": build_trust_region(2, boundary=[1, -1, 0]),
    }
    errors = [
        validate_against(pilot, build_truncated_chi2(true_limit), 40, seed, **options).maximum
        for seed in range(40)
    ]
    assert np.mean((np.array(errors) < 0.024) == should_pass) > 0.9


def test_boundary_points_are_selected_only_if_the_trust_region_truncates_the_posterior(pilot):
    assert not len(select_layer_points(pilot, build_trust_region(3, radius=7), 50))
    points = select_layer_points(pilot, build_trust_region(3, radius=3), 50)
    assert len(points)
    assert (compute_gaussian_chi2(points) > 2.5**2).all()
