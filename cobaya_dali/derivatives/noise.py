"""Numerical noise, estimated as the residuals of a polynomial fit along a line.

Theory noise is the scatter of the whitened observables along a line much shorter than a standard
deviation. Likelihood noise is the scatter of a logp-only likelihood, such as a tabulated one. A
piecewise-constant function is smooth along any line within one of its cells, so that noise is
measured on the scale of the posterior, along two lines. The residuals of a smooth function fall
steeply as the line shortens, whereas those of a noisy one hardly fall at all.
"""

import numpy as np

from cobaya_dali.derivatives.trial_steps import orient_steps
from cobaya_dali.numerics.arrays import Array, compute_squared_norm, round_to_power_of_two
from cobaya_dali.problem.costs import CHEAP_CALL_SECONDS
from cobaya_dali.problem.evaluation_store import EvaluationStore
from cobaya_dali.problem.problem import OutputSource, Problem

# Values without a stated derivation are empirical.

# Positions at which theory noise is measured, in standard deviations. They are unevenly spaced to
# avoid aliasing with the rounding in a table.
THEORY_LINE_POSITIONS = 0.03 * np.array([0, 0.131, 0.317, 0.463, 0.659, 0.811, 1])
# Degree of the polynomial fitted at those positions, which leaves two degrees of freedom.
THEORY_FIT_DEGREE = 4
# Factors applied in turn to that line, until the model succeeds at every position.
THEORY_LINE_FACTORS = (1, -1, 2**-5, -(2**-5), 2**-15, -(2**-15))

# Length of the long line for likelihood noise, in marginal standard deviations.
LONG_LINE_LENGTH = 2.0
# Length of the short line, as a fraction of the long one.
SHORT_LINE_FRACTION = 0.25
# Number of points on each of the two lines.
LIKELIHOOD_POINT_COUNT = 14
# Degree of the fit. A smooth function's residuals are then 4^6 times smaller on the short line.
LIKELIHOOD_FIT_DEGREE = 5
# Residuals that keep this fraction of their size on the short line are noise. Smooth ones keep
# 4^-6, or 0.02%.
MIN_RESIDUAL_RATIO = 0.05
# Residuals of -ln L below this are rounding error.
MIN_LIKELIHOOD_NOISE = 1e-7


def _compute_fit_residuals(positions: Array, values: Array, degree: int) -> Array:
    """Return the residuals of a polynomial fit to `values`, (k, m), at k `positions` in [0, 1].

    The result, (k - degree - 1, m), is in an orthonormal basis of the residual space, so each
    entry has the variance of the noise at one point.
    """
    design = np.polynomial.legendre.legvander(2 * positions - 1, degree)
    residual_basis = np.linalg.svd(design)[0][:, degree + 1 :].T
    return residual_basis @ (values - values[0])


def select_noise_line(problem: Problem, center: Array, scales: Array, is_varied: Array) -> Array:
    """Return an offset from `center`, (n,), along which to measure the theory's noise.

    It is about `scales`, (n,), in the parameters for which `is_varied`, (n,), is true, and is
    reversed or shortened if the model fails along it.
    """
    direction = is_varied * round_to_power_of_two(scales, problem.trial_steps)
    for factor in THEORY_LINE_FACTORS:
        line = orient_steps(problem.priors, center, factor * direction, THEORY_LINE_POSITIONS[-1])
        observables = problem.compute_observables(center + np.outer(THEORY_LINE_POSITIONS, line))
        if problem.is_successful(observables).all():
            break
    return line


def estimate_theory_noise(
    problem: Problem, center: Array, line: Array, slope_norms: Array
) -> tuple[float, bool]:
    """Return the scatter of the whitened observables along `line`, (n,), and a saturation flag.

    The flag is true if the line is far steeper than the pilot's `slope_norms`, (n,), predict. The
    pilot's trial steps then extend beyond a saturation of the model.
    """
    line_length = THEORY_LINE_POSITIONS[-1]
    observables = problem.require_observables(center + np.outer(THEORY_LINE_POSITIONS, line))
    positions = THEORY_LINE_POSITIONS / line_length
    residuals = _compute_fit_residuals(positions, observables, THEORY_FIT_DEGREE)
    residual_variance = compute_squared_norm(problem.whiten_differences(residuals)).mean()
    rounding_errors = problem.whiten_differences(observables[:1] * np.finfo(float).eps)
    rounding_variance = compute_squared_norm(rounding_errors)[0]
    noise = float(np.sqrt(max(residual_variance, rounding_variance, 1e-28)))

    change = observables[-1:] - observables[:1]
    change[:, problem.logp_columns] = 0
    response = np.sqrt(compute_squared_norm(problem.whiten_differences(change))[0])
    expected_response = line_length * np.abs(line) @ slope_norms
    return noise, bool(response > max(3 * expected_response, 4 * noise))


def estimate_likelihood_noise(problem: Problem, trial_points: Array, scales: Array) -> float:
    """Return the scatter of the logp-only terms' -ln L about its smooth part, or zero if none.

    Parameters
    ----------
    trial_points : (1 + n, n) array
        The center and one step along each axis, where the slow block has been evaluated.
    scales : (n,) array
        Approximate marginal standard deviations.
    """
    center = trial_points[0]
    is_expensive = (
        isinstance(problem.source, EvaluationStore)
        and problem.costs.slow_seconds >= CHEAP_CALL_SECONDS
    )
    terms = [
        term
        for term in problem.terms
        if term.is_logp_only and not (term.is_emulated and is_expensive)
    ]
    if not terms:
        return 0.0

    # Random lengths and positions avoid aliasing with the cells of a table.
    rng = np.random.default_rng(0)
    max_offsets = problem.priors.upper - center
    min_offsets = problem.priors.lower - center
    signs = np.where(max_offsets >= -min_offsets, 1, -1)
    line = signs * LONG_LINE_LENGTH * scales * rng.uniform(0.5, 1, len(center))
    line = line.clip(min_offsets / 2, max_offsets / 2)
    jitter = rng.uniform(0, 0.9, LIKELIHOOD_POINT_COUNT)
    positions = (np.arange(LIKELIHOOD_POINT_COUNT) + jitter) / LIKELIHOOD_POINT_COUNT

    chi2_columns = [term.columns.start for term in terms]
    rms_residuals = []
    for fraction in (1, SHORT_LINE_FRACTION):
        points = center + fraction * np.outer(positions, line)
        source: OutputSource | Array = problem.source
        if is_expensive:
            source = _extrapolate_slow_outputs(problem, trial_points, points)
        chi2 = problem.likelihoods.compute_observables(points, source, terms)[:, chi2_columns]
        residuals = _compute_fit_residuals(positions, chi2, LIKELIHOOD_FIT_DEGREE) / 2
        rms_residuals.append(np.sqrt(np.mean(residuals**2, axis=0)))
    long_rms, short_rms = rms_residuals
    is_noisy = (short_rms > MIN_RESIDUAL_RATIO * long_rms) & (short_rms > MIN_LIKELIHOOD_NOISE)
    return float(np.linalg.norm(np.maximum(long_rms, short_rms)[is_noisy]))


def _extrapolate_slow_outputs(problem: Problem, trial_points: Array, points: Array) -> Array:
    """Return the slow outputs at `points` to first order, with no theory call: (k, n) -> (k, m)."""
    outputs = problem.store(trial_points)
    center = trial_points[0]
    steps = np.diag(trial_points[1:] - center)
    return outputs[0] + (points - center) / steps @ (outputs[1:] - outputs[0])
