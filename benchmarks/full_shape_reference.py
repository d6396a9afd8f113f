"""The reference posterior of `full_shape`, by methods that share no code with the package.

Two coarse polynomial fits of the bias table locate the posterior, and a quintic fit to new calls
spread over it replaces the theory. emcee samples that, and importance sampling confirms it; the
reference is their mean, weighted by precision.

`python -m benchmarks.full_shape_reference` prints it, and needs emcee and scikit-learn.
"""

from itertools import combinations_with_replacement
from pprint import pprint

import numpy as np
from cobaya import get_model

from benchmarks.full_shape import (
    COSMOLOGY,
    FIDUCIAL,
    FLAT_PRIORS,
    GAUSSIAN_PRIORS,
    LINEAR_UNITS,
    NUISANCE,
    PROPOSALS,
    TABLE_COLUMNS,
    build_full_shape_info,
    compute_multipoles,
    compute_whitening_matrix,
)
from tests.reference.reference_posteriors import (
    combine_estimates,
    compute_kish_size,
    compute_weighted_moments,
    estimate_ensemble_size,
    run_emcee,
    run_importance_sampling,
)

# The (theory calls, polynomial degree, sampler effort) of each stage.
STAGES = (40, 2, 1), (120, 3, 1), (600, 5, 2)
# The calls of a stage are spread this many times as widely as the previous stage's posterior.
DESIGN_INFLATION = 1.3
# The last polynomial is validated by real calls at this many posterior draws.
VALIDATION_CALL_COUNT = 40
# The samplers need finite bounds, so a Gaussian prior ends at this many standard deviations.
PRIOR_BOUND_SIGMAS = 8
# These enter linearly and have zero-mean Gaussian priors, so they are marginalized analytically.
LINEAR_NAMES = list(FIDUCIAL)[-4:]
LINEAR_PRIOR_STDS = np.array([GAUSSIAN_PRIORS[name][1] for name in LINEAR_NAMES])
# The five cosmological and the three bias parameters.
SAMPLED_NAMES = list(FIDUCIAL)[:-4]


class PolynomialPosterior:
    """The posterior with a polynomial in place of the theory, as `reference_posteriors` samples it.

    The polynomial is in the logarithms of the cosmological parameters. It is fitted to `tables`,
    (k, 72, 14), at the cosmologies `design`, (k, 5). Only the 8 `SAMPLED_NAMES` are sampled, since
    a chain mixes too slowly along the thin curved degeneracies of the `LINEAR_NAMES`.
    """

    def __init__(self, design, tables, degree, data):
        self.center = np.log(design).mean(axis=0)
        self.scale = np.log(design).std(axis=0)
        # Index 0 stands for a factor of one, so these are all the monomials up to the degree.
        self.factor_indices = np.array(list(combinations_with_replacement(range(6), degree)))
        values = tables.reshape(len(tables), -1)
        self.coefficients = np.linalg.lstsq(self.compute_monomials(design), values, rcond=None)[0]
        self.data = data
        self.whitening_matrix = compute_whitening_matrix(data)
        gaussian_bounds = {
            name: (mean - PRIOR_BOUND_SIGMAS * std, mean + PRIOR_BOUND_SIGMAS * std)
            for name, (mean, std) in GAUSSIAN_PRIORS.items()
        }
        self.bounds = np.array([(FLAT_PRIORS | gaussian_bounds)[name] for name in SAMPLED_NAMES])

    def compute_monomials(self, cosmologies):
        """Return the basis, (k, terms), at `cosmologies`, (k, 5)."""
        scaled = (np.log(cosmologies) - self.center) / self.scale
        factors = np.vstack([np.ones(len(scaled)), scaled.T])
        return factors[self.factor_indices].prod(axis=1).T

    def predict_tables(self, points):
        """Return the polynomial's tables, (k, 72, 14), at points that begin with a cosmology."""
        values = self.compute_monomials(points[:, :5]) @ self.coefficients
        return values.reshape(len(points), -1, len(TABLE_COLUMNS))

    def compute_chi2(self, points):
        """Return the likelihood's chi-square, (k,), at `points` of all parameters, (k, 12)."""
        predicted = compute_multipoles(self.predict_tables(points), *points[:, 5:].T)
        return (((predicted - self.data) @ self.whitening_matrix.T) ** 2).sum(axis=1)

    def compute_linear_conditional(self, points):
        """Return the Gaussian of the linear parameters at `points`, (k, 8), in prior widths.

        That is its mean, (k, 4), its precision, (k, 4, 4), and its minimum chi-square, (k,).
        """
        linear_count = len(LINEAR_NAMES)
        tables = self.predict_tables(points)
        zeros = np.zeros((linear_count, len(points)))
        predicted = compute_multipoles(tables, *points[:, 5:].T, *zeros)
        residuals = (self.data - predicted) @ self.whitening_matrix.T
        templates = (tables[:, :, -linear_count:] * LINEAR_UNITS * LINEAR_PRIOR_STDS).swapaxes(1, 2)
        jacobian = templates.reshape(-1, len(self.data)) @ self.whitening_matrix.T
        jacobian = jacobian.reshape(templates.shape)
        precision = np.eye(linear_count) + jacobian @ jacobian.swapaxes(1, 2)
        gradient = jacobian @ residuals[:, :, None]
        mean = np.linalg.solve(precision, gradient)
        min_chi2 = (residuals**2).sum(axis=1) - (mean * gradient).sum(axis=(1, 2))
        return mean[:, :, 0], precision, min_chi2

    def append_linear_draws(self, points, rng):
        """Return `points`, (k, 8), with a draw of the linear parameters after each, (k, 12)."""
        draws = []
        for batch in np.array_split(points, 1 + len(points) // 1024):
            mean, precision, _ = self.compute_linear_conditional(batch)
            upper_factor = np.linalg.cholesky(precision).swapaxes(1, 2)
            offsets = np.linalg.solve(upper_factor, rng.normal(size=(*mean.shape, 1)))
            draws.append(mean + offsets[:, :, 0])
        return np.hstack([points, np.vstack(draws) * LINEAR_PRIOR_STDS])

    def compute_loglike(self, points):
        """Return the marginal ln L, (k,), plus the log ratio of the prior to a flat one."""
        _, precision, min_chi2 = self.compute_linear_conditional(points)
        loglike = -(min_chi2 + np.linalg.slogdet(precision)[1]) / 2
        for name, values in zip(SAMPLED_NAMES, points.T):
            if name in GAUSSIAN_PRIORS:
                mean, std = GAUSSIAN_PRIORS[name]
                loglike -= ((values - mean) / std) ** 2 / 2
                loglike += np.log(2 * PRIOR_BOUND_SIGMAS / np.sqrt(2 * np.pi))
        return loglike


def compute_full_shape_reference():
    """Return the record that `combine_estimates` describes, with the entry "chi2_error".

    That is the rms and the largest error of the quintic's chi-square at new posterior draws.
    """
    rng = np.random.default_rng(0)
    info = build_full_shape_info()
    model = get_model(info)
    data = np.array(info["likelihood"]["full_shape"]["data"])

    def compute_exact_table(cosmology):
        model.loglike(dict(zip(COSMOLOGY, cosmology)) | NUISANCE, cached=False)
        return model.provider.get_bias_table()

    widths = [PROPOSALS[name] for name in SAMPLED_NAMES]
    states = rng.normal([FIDUCIAL[name] for name in SAMPLED_NAMES], widths, (2000, len(widths)))
    for call_count, degree, effort in STAGES:
        log_cosmologies = np.log(rng.choice(states, call_count, replace=False)[:, :5])
        center = log_cosmologies.mean(axis=0)
        design = np.exp(center + DESIGN_INFLATION * (log_cosmologies - center))
        tables = np.array([compute_exact_table(cosmology) for cosmology in design])
        posterior = PolynomialPosterior(design, tables, degree, data)
        chain = run_emcee(posterior, states, np.ones(len(states)), effort)
        states = chain.reshape(-1, len(widths))

    points, weights, log_evidence = run_importance_sampling(posterior, states, effort)
    points = posterior.append_linear_draws(points[weights > 0], rng)
    weights = weights[weights > 0]
    states = posterior.append_linear_draws(states, rng)
    chain = states.reshape(*chain.shape[:2], -1)
    chain_moments = compute_weighted_moments(states, np.ones(len(states)))
    importance_moments = compute_weighted_moments(points, weights)
    chain_size = estimate_ensemble_size(chain, chain_moments[1])
    effective_sizes = np.array([chain_size, compute_kish_size(weights)])
    record = combine_estimates(chain_moments, importance_moments, effective_sizes, log_evidence)

    validation_points = rng.choice(states, VALIDATION_CALL_COUNT, replace=False)
    exact_chi2 = [-2 * model.loglike(point, return_derived=False) for point in validation_points]
    errors = posterior.compute_chi2(validation_points) - exact_chi2
    record["chi2_error"] = [float(np.sqrt(np.mean(errors**2))), float(np.abs(errors).max())]
    return record


if __name__ == "__main__":
    pprint(compute_full_shape_reference(), sort_dicts=False)
