"""Reference posteriors of the calibration models, by methods that share no code with the package.

`python -m tests.reference.reference_posteriors [NUMBER ...]` adds those that the JSON file beside
this module lacks. It needs nautilus, emcee and scikit-learn.

Nautilus first locates the posterior mass. Up to three parameters, the reference is then a grid,
which nautilus confirms. Above that, emcee starts from nautilus's points, and importance sampling
from a Gaussian mixture confirms it; the reference is their mean, weighted by precision.

The pathological models are instead sampled by tempering from the prior, with no knowledge of their
modes. The same importance sampling confirms that, and gives ln Z.

A `model` here has `bounds`, (n, 2), and `compute_loglike(points)`. An `effort` is an integer factor
on the number of samples.
"""

import copy
import json
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np

from tests.reference.pathological_models import PATHOLOGICAL_NUMBERS
from tests.reference.physical_models import build_physical_model

REFERENCE_FILE = Path(__file__).with_suffix(".json")
MODEL_NUMBERS = range(PATHOLOGICAL_NUMBERS.stop)
# The two methods must agree to this many sigma in each mean, and this fraction of each width.
MAX_DISCREPANCY = 0.07
# Grid nodes along each axis, by number of parameters.
GRID_NODE_COUNTS = {2: 600, 3: 110}
# Enough particles for tempering to divide the mass between modes to about 1%.
PARTICLE_COUNT = 10_000
# Metropolis moves of each particle at each temperature.
MOVES_PER_TEMPERATURE = 10
# States of each particle that are kept at the final temperature.
KEPT_STATE_COUNT = 10


def compute_weighted_moments(points, weights):
    """Return the means and standard deviations, (n,) each, of `points`, (k, n)."""
    mean = weights @ points / weights.sum()
    return mean, np.sqrt(weights @ (points - mean) ** 2 / weights.sum())


def compute_kish_size(weights):
    """Return the effective sample size of independent draws with these `weights`."""
    return weights.sum() ** 2 / (weights @ weights)


def estimate_ensemble_size(chain, std):
    """Return the effective sample size of `chain`, (steps, walkers, n), from its walkers' means.

    `std`, (n,), is the standard deviation of all states.
    """
    return chain.shape[1] * (std**2 / chain.mean(axis=0).var(axis=0)).min()


def _run_nautilus(model, effective_size, max_calls):
    """Return points and weights, after `effective_size` samples or `max_calls` calls."""
    from nautilus import Sampler

    lower, upper = model.bounds.T
    sampler = Sampler(
        lambda unit_point: lower + (upper - lower) * unit_point,
        model.compute_loglike,
        n_dim=len(lower),
        n_live=1000,
        n_networks=0,
        n_batch=2000,
        vectorized=True,
        seed=1,
    )
    sampler.run(n_eff=effective_size, n_like_max=max_calls)
    points, log_weights, _ = sampler.posterior()
    return points, np.exp(log_weights - log_weights.max())


def _compute_log_posterior(model, points):
    """Return ln L, (k,), inside the prior and minus infinity outside it."""
    log_posterior = np.full(len(points), -np.inf)
    is_inside = ((points > model.bounds[:, 0]) & (points < model.bounds[:, 1])).all(axis=1)
    inside_indices = np.flatnonzero(is_inside)
    for batch in np.array_split(inside_indices, 1 + len(inside_indices) // 1024):
        if batch.size:
            log_posterior[batch] = model.compute_loglike(points[batch])
    return log_posterior


def _integrate_on_grid(model, points, weights):
    """Return (mean, std) and ln Z by the midpoint rule, in a box with all but 1e-9 of the mass."""
    order = np.argsort(weights)
    significant_points = points[order[np.cumsum(weights[order]) > 1e-9 * weights.sum()]]
    minimum = significant_points.min(axis=0)
    maximum = significant_points.max(axis=0)
    lower = (1.05 * minimum - 0.05 * maximum).clip(*model.bounds.T)
    upper = (1.05 * maximum - 0.05 * minimum).clip(*model.bounds.T)
    node_count = GRID_NODE_COUNTS[len(lower)]
    axes = lower + (upper - lower) * (np.arange(node_count)[:, None] + 0.5) / node_count
    grid = np.stack(np.meshgrid(*axes.T), -1).reshape(-1, len(lower))
    batches = np.array_split(grid, len(grid) // 2000)
    loglike = np.concatenate([model.compute_loglike(batch) for batch in batches])
    grid_weights = np.exp(loglike - loglike.max())
    prior_fraction = np.prod((upper - lower) / np.ptp(model.bounds, axis=1))
    log_evidence = loglike.max() + np.log(grid_weights.mean() * prior_fraction)
    return compute_weighted_moments(grid, grid_weights), log_evidence


def run_emcee(model, points, weights, effort):
    """Return the states, (steps, walkers, n), of an ensemble that starts among `points`."""
    import emcee

    # The Gumbel top-k method: weighted sampling without replacement.
    keys = np.log(weights + 1e-300) + np.random.default_rng(0).gumbel(size=len(weights))
    start = points[np.argsort(keys)[-512:]]
    moves = [
        (emcee.moves.DEMove(), 0.6),
        (emcee.moves.DEMove(gamma0=0.1), 0.3),
        (emcee.moves.DEMove(gamma0=1), 0.1),
    ]
    sampler = emcee.EnsembleSampler(
        *start.shape, partial(_compute_log_posterior, model), vectorize=True, moves=moves
    )
    sampler.random_state = np.random.RandomState(0).get_state()
    sampler.run_mcmc(start, 100 * effort, thin_by=20, skip_initial_state_check=True)
    return sampler.get_chain(discard=30 * effort)


def run_importance_sampling(model, states, effort):
    """Return points, weights and ln Z, from a mixture fitted to `states` and a wider copy of it."""
    from sklearn.mixture import GaussianMixture

    center = states.mean(axis=0)
    cholesky_factor = np.linalg.cholesky(np.cov(states.T))
    thinned_states = states[:: len(states) // 8000]
    whitened_states = np.linalg.solve(cholesky_factor, (thinned_states - center).T).T
    narrow = GaussianMixture(12, max_iter=25, reg_covar=1e-5, random_state=np.random.RandomState(0))
    narrow.fit(whitened_states)
    wide = copy.deepcopy(narrow)
    inflation = 1 + 6 / np.sqrt(len(cholesky_factor))
    wide.covariances_ *= inflation
    wide.precisions_cholesky_ /= np.sqrt(inflation)

    draws = np.vstack([mixture.sample(100_000 * effort)[0] for mixture in (narrow, wide)])
    log_proposal = np.logaddexp(narrow.score_samples(draws), wide.score_samples(draws)) - np.log(2)
    points = center + draws @ cholesky_factor.T
    log_volume_ratio = np.log(np.diag(cholesky_factor) / np.ptp(model.bounds, axis=1)).sum()
    log_weights = _compute_log_posterior(model, points) - log_proposal + log_volume_ratio
    weights = np.exp(log_weights - log_weights.max())
    return points, weights, log_weights.max() + np.log(weights.mean())


def _move_particles(model, points, loglike, beta, rng):
    """Return `points`, (k, n), and their ln L after differential-evolution moves on L^beta."""
    for _ in range(MOVES_PER_TEMPERATURE):
        # A scale of 1 jumps between modes, and a smaller one moves within a mode.
        scale = np.exp(rng.uniform(-3, 0.5, (len(points), 1))).clip(max=1)
        proposals = points + scale * (rng.permutation(points) - rng.permutation(points))
        proposal_loglike = _compute_log_posterior(model, proposals)
        is_accepted = beta * (proposal_loglike - loglike) > -rng.exponential(size=len(points))
        points = np.where(is_accepted[:, None], proposals, points)
        loglike = np.where(is_accepted, proposal_loglike, loglike)
    return points, loglike


def _run_tempering(model, effort):
    """Return posterior states, (steps, particles, n), and ln Z by sequential Monte Carlo."""
    rng = np.random.default_rng(0)
    particle_count = PARTICLE_COUNT * effort
    points = rng.uniform(*model.bounds.T, (particle_count, len(model.names)))
    loglike = _compute_log_posterior(model, points)
    beta = 0.0
    log_evidence = 0.0
    while beta < 1:
        # Shrink the step until the effective size is half the number of feasible particles.
        next_beta = 1.0
        while True:
            weights = np.exp((next_beta - beta) * (loglike - loglike.max()))
            if compute_kish_size(weights) > np.isfinite(loglike).sum() / 2:
                break
            next_beta = beta + 0.8 * (next_beta - beta)
        log_evidence += (next_beta - beta) * loglike.max() + np.log(weights.mean())
        indices = rng.choice(particle_count, particle_count, p=weights / weights.sum())
        beta = next_beta
        points, loglike = _move_particles(model, points[indices], loglike[indices], beta, rng)
    chain = []
    for _ in range(KEPT_STATE_COUNT):
        points, loglike = _move_particles(model, points, loglike, 1, rng)
        chain.append(points)
    return np.array(chain), log_evidence


def combine_estimates(first, second, effective_sizes, log_evidence):
    """Return the stored record of two methods' (mean, std), weighted by `effective_sizes`, (2,).

    Its "error" is the Monte Carlo error in sigma. Its "gap" is the largest discrepancy between the
    methods, in sigma for a mean and as a fraction for a width.
    """
    discrepancy = np.abs([(second[0] - first[0]) / first[1], second[1] / first[1] - 1]).max()
    mean, std = np.average([first, second], axis=0, weights=effective_sizes)
    return {
        "mean": mean.tolist(),
        "std": std.tolist(),
        "log_evidence": float(log_evidence),
        "error": round(float(effective_sizes.sum() ** -0.5), 4),
        "gap": round(float(discrepancy), 4),
    }


def _compute_tempered_reference(model):
    """Return the record of a pathological model, with the two methods' discrepancy in ln Z."""
    for effort in (1, 3):
        chain, tempered_log_evidence = _run_tempering(model, effort)
        states = chain.reshape(-1, chain.shape[2])
        points, weights, log_evidence = run_importance_sampling(model, states, effort)
        # Each particle counts once, however many of its states are kept.
        effective_sizes = np.array([chain.shape[1], compute_kish_size(weights)])
        chain_moments = compute_weighted_moments(states, np.ones(len(states)))
        importance_moments = compute_weighted_moments(points, weights)
        record = combine_estimates(chain_moments, importance_moments, effective_sizes, log_evidence)
        if record["gap"] < MAX_DISCREPANCY / 2:
            break
    return record | {"evidence_gap": round(float(abs(log_evidence - tempered_log_evidence)), 4)}


def _compute_grid_reference(model):
    """Return the record of a model with two or three parameters."""
    points, weights = _run_nautilus(model, 10_000, 250_000)
    grid_moments, log_evidence = _integrate_on_grid(model, points, weights)
    nautilus_moments = compute_weighted_moments(points, weights)
    # The grid takes all the weight, and nautilus only confirms it.
    return combine_estimates(grid_moments, nautilus_moments, np.array([1e12, 1]), log_evidence)


def _compute_ensemble_reference(model):
    """Return the record of a model with more than three parameters."""
    points, weights = _run_nautilus(model, 2000, 250_000)
    for effort in (1, 1, 3):
        chain = run_emcee(model, points, weights, effort)
        states = chain.reshape(-1, chain.shape[2])
        chain_moments = compute_weighted_moments(states, np.ones(len(states)))
        points, weights, log_evidence = run_importance_sampling(model, states, effort)
        importance_moments = compute_weighted_moments(points, weights)
        chain_size = estimate_ensemble_size(chain, chain_moments[1])
        effective_sizes = np.array([chain_size, compute_kish_size(weights)])
        record = combine_estimates(chain_moments, importance_moments, effective_sizes, log_evidence)
        if record["gap"] < MAX_DISCREPANCY / 2:
            break
    return record


def compute_reference_posterior(number):
    """Return the record of calibration model `number`, as `combine_estimates` describes it."""
    model = build_physical_model(number)
    if number in PATHOLOGICAL_NUMBERS:
        return _compute_tempered_reference(model)
    if len(model.names) in GRID_NODE_COUNTS:
        return _compute_grid_reference(model)
    return _compute_ensemble_reference(model)


def load_reference_posteriors():
    """Return the stored records by model number."""
    if not REFERENCE_FILE.exists():
        return {}
    records = json.loads(REFERENCE_FILE.read_text())
    return {int(number): record for number, record in records.items()}


def _save_reference_posteriors(records):
    """Write `records` as JSON, with one model on each line."""
    lines = [f'"{number}": {json.dumps(record)}' for number, record in sorted(records.items())]
    REFERENCE_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    """Compute and store the missing records, for the numbers on the command line or for all."""
    warnings.simplefilter("ignore")
    numbers = [int(argument) for argument in sys.argv[1:]] or MODEL_NUMBERS
    for number in numbers:
        if number in load_reference_posteriors():
            continue
        try:
            record = compute_reference_posterior(number)
        except (ValueError, IndexError) as error:
            print(number, "has no reference posterior:", error, flush=True)
            continue
        # Read the file again, since another process may have added records in the meantime.
        _save_reference_posteriors(load_reference_posteriors() | {number: record})
        family = build_physical_model(number).family
        print(number, family, len(record["mean"]), record["error"], record["gap"], flush=True)


if __name__ == "__main__":
    main()
