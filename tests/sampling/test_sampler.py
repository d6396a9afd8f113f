"""The sampler, on densities whose moments are known in closed form."""

import numpy as np
import pytest

from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.sampling.sampler import SamplerConfig, sample_posterior
from cobaya_dali.sampling.smc import SmcSampler
from cobaya_dali.sampling.weighted_samples import WeightedSamples


@pytest.mark.full
@pytest.mark.simulated_clock
@pytest.mark.parametrize("seed", range(3))
def test_large_mixture_in_high_dimension_gives_unbiased_widths(seed):
    dimension = 20
    gamma_shape = 6.0
    rng = np.random.default_rng(seed)

    def compute_gamma_chi2(points):
        terms = 2 * (points - (gamma_shape - 1) * np.log(points))
        return np.where(points > 0, terms, np.inf).sum(axis=1)

    means = rng.gamma(gamma_shape, size=(16, dimension))
    modes = [GaussianApproximation(mean, gamma_shape * np.eye(dimension)) for mean in means]
    config = SamplerConfig(precision=0.01, batch_size=2048, max_draws=60_000, tuning_rounds=8)
    samples = sample_posterior(compute_gamma_chi2, modes, rng, config)
    # One large weight can bias one width, and `width_error` must then cover that.
    np.testing.assert_allclose(samples.std, np.sqrt(gamma_shape), rtol=2 * samples.width_error)
    assert np.median(samples.std) == pytest.approx(np.sqrt(gamma_shape), rel=0.01)


def build_curved_degeneracy(seed, thickness):
    """Return chi-square, exact samples and the mode of a posterior in 12 rotated parameters.

    Six are standard normal, and the other six lie within `thickness` of cubics of those.
    """
    rng = np.random.default_rng(seed)
    quadratic = 0.12 * rng.normal(size=(6, 6, 6))
    cubic = 0.03 * rng.normal(size=(6, 6))
    linear = 0.5 * rng.normal(size=(6, 6))
    rotation = np.linalg.qr(rng.normal(size=(12, 12)))[0]

    def compute_conditional_mean(x):
        quadratic_terms = np.einsum("ka,abj,kb->kj", x, quadratic, x, optimize=True)
        return x @ linear + quadratic_terms + x**3 @ cubic

    def compute_chi2(points):
        x, y = np.split(points @ rotation.T, 2, axis=1)
        residuals = (y - compute_conditional_mean(x)) / thickness
        return (x**2).sum(axis=1) + (residuals**2).sum(axis=1)

    x = rng.normal(size=(100_000, 6))
    y = rng.normal(compute_conditional_mean(x), thickness)
    factor = np.block([[np.eye(6), linear], [np.zeros((6, 6)), thickness * np.eye(6)]]) @ rotation
    mode = GaussianApproximation(np.zeros(12), factor.T @ factor)
    return compute_chi2, np.hstack([x, y]) @ rotation, mode


def run_smc_fallback(seed, thickness, monkeypatch):
    """Return whether the SMC chains report mixing, and their largest relative width error."""
    compute_chi2, exact_points, mode = build_curved_degeneracy(seed, thickness)
    run_chains = SmcSampler.run_chains
    smc_results = []

    def run_and_record_chains(smc, *args):
        samples = run_chains(smc, *args)
        widths = mode.std * (samples.points @ smc.parameter_axes.T).std(axis=0)
        smc_results.append((samples.is_mixed, widths))
        return samples

    monkeypatch.setattr(SmcSampler, "run_chains", run_and_record_chains)
    # This forces the SMC fallback, regardless of the errors of importance sampling.
    monkeypatch.setattr("cobaya_dali.sampling.sampler.SMC_FALLBACK_ERROR_RATIO", 0)
    initial_samples = WeightedSamples(exact_points[:2000], np.ones(2000), 1, 1)
    config = SamplerConfig(precision=0.025, batch_size=1024, max_draws=50_000, tuning_rounds=20)
    sample_posterior(compute_chi2, [mode], np.random.default_rng(seed), config, [initial_samples])
    ((is_mixed, widths),) = smc_results
    return is_mixed, np.abs(widths / exact_points.std(axis=0) - 1).max()


def test_smc_chains_mix_and_recover_widths_of_broad_degeneracy(monkeypatch):
    is_mixed, width_error = run_smc_fallback(0, 3.0, monkeypatch)
    assert is_mixed
    assert width_error < 0.05


@pytest.mark.full
@pytest.mark.parametrize("seed", range(3))
def test_smc_chains_with_wrong_widths_in_thin_degeneracy_report_unmixed(seed, monkeypatch):
    is_mixed, width_error = run_smc_fallback(seed, 0.3, monkeypatch)
    assert width_error > 0.05, "The chains now succeed here, so this test needs a harder case."
    assert not is_mixed


def test_outlier_weight_biases_neither_widths_nor_integral():
    batch_sizes = []

    def compute_chi2(points):
        chi2 = (points**2).sum(axis=1)
        if not batch_sizes:
            # This imitates a spurious minimum of a surrogate model, which only one draw hits.
            chi2[0] -= 30
        batch_sizes.append(len(points))
        return chi2

    mode = GaussianApproximation(np.zeros(2), np.eye(2))
    config = SamplerConfig(precision=0.01, batch_size=1024, max_draws=20_000, tuning_rounds=8)
    samples = sample_posterior(compute_chi2, [mode], np.random.default_rng(0), config)
    np.testing.assert_allclose(samples.std, 1, rtol=0.03)
    assert samples.log_integral[0] == pytest.approx(np.log(2 * np.pi), abs=0.03)


def test_singular_covariance_gives_regularized_distances():
    gaussian = GaussianApproximation(np.zeros(2), np.ones((2, 2)))
    parallel, orthogonal = gaussian.compute_squared_distances(np.array([[1.0, 1.0], [1.0, -1.0]]))
    assert parallel == pytest.approx(1, rel=0.01)
    assert orthogonal > 1e6
