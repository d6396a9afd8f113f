"""Sequential Monte Carlo (SMC), for posteriors that the first proposal fits poorly.

The particles are annealed from a broad initial distribution, and then run as parallel Markov
chains. Every move preserves a Gaussian mixture fitted to the particles: it is either an
independent draw from the mixture, or a Crank-Nicolson step within the particle's component. Both
are therefore accepted on the ratio of posterior to mixture alone. The chains are independent, so
the scatter between them estimates the Monte Carlo error.
"""

import numpy as np

from cobaya_dali.errors import ForecastError
from cobaya_dali.numerics.arrays import Array, BatchFunction
from cobaya_dali.sampling.proposal import (
    Proposal,
    UnitCubeProposal,
    choose_component_count,
    compute_target_efficiency,
)
from cobaya_dali.sampling.weighted_samples import (
    WeightedSamples,
    compute_effective_size,
    resample_indices,
)

# Empirical: moves between refits of the proposal, and between estimates of the Monte Carlo error.
MOVES_PER_BLOCK = 8
# Empirical: moves after each resampling step of the annealing.
MOVES_PER_TEMPERATURE = 3
# Each annealing step retains at least this fraction of the effective sample size.
MIN_EFFECTIVE_FRACTION = 0.5
# The largest inverse temperature whose states are kept as `tempered_points`.
MAX_TEMPERED_BETA = 0.5
# Empirical: the chains have mixed once each is equivalent to this many independent draws.
MIXED_DRAWS_PER_PARTICLE = 10
# Draws from the initial distribution per particle, since the posterior may be zero at many.
INITIAL_DRAWS_PER_PARTICLE = 4
# Annealing requires this many initial draws with a nonzero posterior.
MIN_FINITE_DRAWS = 5


class SmcSampler:
    """A population of particles, which the constructor anneals to the posterior.

    Parameters
    ----------
    compute_chi2 : function
        -2 ln posterior in the sampler's coordinates: (k, n) -> (k,).
    initial_proposal : Proposal or UnitCubeProposal
        The distribution at inverse temperature zero.
    parameter_axes : (n, n) array
        `points @ parameter_axes.T` are the standardized parameters.

    Attributes
    ----------
    points : (particle_count, n) array
        The current states.
    proposal : Proposal
        The latest fit to the particles.
    log_integral : float
        A coarse estimate of the logarithm of the posterior's integral.
    tempered_points : (k, n) array
        The states at the last inverse temperature up to MAX_TEMPERED_BETA, which reveal distant
        regions of low mass.
    """

    def __init__(
        self,
        compute_chi2: BatchFunction,
        initial_proposal: Proposal | UnitCubeProposal,
        parameter_axes: Array,
        particle_count: int,
        rng: np.random.Generator,
    ) -> None:
        self.parameter_axes = parameter_axes
        self.component_count = 1
        self.log_integral = 0.0
        self.tempered_points = np.empty((0, len(parameter_axes)))
        self._compute_chi2 = compute_chi2
        self._initial_proposal = initial_proposal
        self._rng = rng
        # The inverse temperature, and the acceptance rate of the latest independent draws.
        self._beta = 0.0
        self._acceptance_rate = 1.0
        self.points = initial_proposal.draw_points(INITIAL_DRAWS_PER_PARTICLE * particle_count, rng)
        self._chi2 = compute_chi2(self.points)
        if np.isfinite(self._chi2).sum() < MIN_FINITE_DRAWS:
            raise ForecastError(
                "The posterior is zero almost everywhere near the expansion point. "
                "Check that the priors leave room around it."
            )
        self._anneal_particles(particle_count)

    def _anneal_particles(self, particle_count: int) -> None:
        """Reweight, resample and move the particles, until the inverse temperature is 1."""
        while self._beta < 1:
            log_ratios = -self._chi2 / 2 - self._initial_proposal.compute_log_density(self.points)
            log_ratios[np.isnan(log_ratios)] = -np.inf
            max_log_ratio = log_ratios.max()
            log_ratios -= max_log_ratio
            min_size = MIN_EFFECTIVE_FRACTION * min(np.isfinite(log_ratios).sum(), particle_count)
            beta_step = 1 - self._beta
            weights = np.exp(beta_step * log_ratios)
            while compute_effective_size(weights) < min_size and beta_step > 1e-300:
                beta_step *= 0.7
                weights = np.exp(beta_step * log_ratios)
            self.log_integral += beta_step * max_log_ratio + np.log(weights.mean())
            self._beta = 1.0 if beta_step == 1 - self._beta else self._beta + beta_step

            indices = resample_indices(weights, particle_count, self._rng)
            self.points = self.points[indices]
            self._chi2 = self._chi2[indices]
            self.refit_proposal(self.points)
            states = self.move_particles(MOVES_PER_TEMPERATURE)
            if self._beta <= MAX_TEMPERED_BETA:
                self.tempered_points = states.reshape(-1, states.shape[2])

    def _compute_log_ratios(
        self, points: Array, transformed: Array, chi2: Array
    ) -> tuple[Array, Array]:
        """Return ln(tempered target / proposal), (k,), and the responsibilities, (c, k).

        `transformed` are `points`, (k, n), in the mixture's coordinates.
        """
        log_proposal, responsibilities = self.proposal.mixture.evaluate_density(transformed)
        log_target = -self._beta * chi2 / 2
        if self._beta < 1:
            log_target += (1 - self._beta) * self._initial_proposal.compute_log_density(points)
        return log_target - log_proposal, responsibilities

    def refit_proposal(self, points: Array) -> None:
        """Fit the proposal to `points`, (k, n), with more components if acceptance was low."""
        self.component_count = choose_component_count(
            self.component_count, self._acceptance_rate, *points.shape
        )
        component_count = max(self.component_count, self._initial_proposal.mode_count)
        map_axes = self.parameter_axes if self.component_count > 1 else None
        self.proposal = Proposal.from_points(points, component_count, map_axes, self._rng)
        self._transformed = self.proposal.transform(self.points).copy()
        self._log_ratios, responsibilities = self._compute_log_ratios(
            self.points, self._transformed, self._chi2
        )
        self._component_indices = self._draw_component_indices(responsibilities)

    def restart_from(self, points: Array) -> None:
        """Reset the particles to a subset of posterior draws, (k, n), and refit to all of them."""
        self.points = points[self._rng.permutation(len(points))[: len(self.points)]]
        self._chi2 = self._compute_chi2(self.points)
        self.refit_proposal(points)

    def tune_proposal(self, max_rounds: int) -> None:
        """Alternate moves and refits until the volume that the particles occupy stops growing."""
        particle_count, dimension = self.points.shape
        growth_tolerance = 2 * np.sqrt(dimension / particle_count)
        log_volumes = [_compute_log_volume(self.points)]
        for round_index in range(max_rounds):
            states = self.move_particles(MOVES_PER_BLOCK)[3::4].reshape(-1, dimension)
            log_volumes.append(_compute_log_volume(states))
            self.refit_proposal(states)
            is_efficient = self._acceptance_rate > compute_target_efficiency(dimension)
            is_near_gaussian = is_efficient and self.component_count == 1
            # Growth is measured over one round for a near-Gaussian posterior, and else over three.
            baseline = log_volumes[-2] if is_near_gaussian else log_volumes[max(round_index - 2, 0)]
            may_stop = is_near_gaussian or round_index > 2
            if may_stop and log_volumes[-1] - baseline < growth_tolerance:
                return

    def _draw_component_indices(self, responsibilities: Array) -> Array:
        """Draw a component for each point from its `responsibilities`: (c, k) -> (k,)."""
        point_count = responsibilities.shape[1]
        remaining = self._rng.random(point_count, dtype=np.float32)
        indices = np.zeros(point_count, dtype=np.int8)
        for responsibility in responsibilities[:-1]:
            remaining -= responsibility
            indices += remaining > 0
        return indices.astype(int)

    def move_particles(self, move_count: int) -> Array:
        """Make Metropolis-Hastings moves, and return the states, (move_count, particles, n)."""
        independent_fraction = np.clip(1.5 * self._acceptance_rate, 0.4, 0.9)
        states = np.empty((move_count, *self.points.shape))
        accepted_count = 0
        proposed_count = 0
        for state in states:
            is_independent = self._rng.random(len(self.points)) < independent_fraction
            accepted = self._make_move(is_independent)
            accepted_count += is_independent[accepted].sum()
            proposed_count += is_independent.sum()
            state[:] = self.points
        self._acceptance_rate = accepted_count / max(proposed_count, 1)
        return states

    def _make_move(self, is_independent: Array) -> Array:
        """Propose one move for each particle, and return the indices of those accepted.

        The particles in `is_independent` propose an independent draw, which is a Crank-Nicolson
        step of size 1 in a newly drawn component.
        """
        rng = self._rng
        mixture = self.proposal.mixture
        particle_count = len(self.points)
        new_indices = mixture.select_components(rng.random(particle_count))
        component_indices = np.where(is_independent, new_indices, self._component_indices)
        local_step_sizes = np.exp(-3 * rng.random(particle_count) ** 2)
        step_sizes = np.where(is_independent, 1.0, local_step_sizes)[:, None]
        means = mixture.means[component_indices]
        transformed = means + np.sqrt(1 - step_sizes**2) * (self._transformed - means)
        normals = rng.standard_normal(transformed.shape)
        transformed += step_sizes * mixture.transform_normals(component_indices, normals)

        points = self.proposal.inverse_transform(transformed)
        chi2 = self._compute_chi2(points)
        log_ratios, responsibilities = self._compute_log_ratios(points, transformed, chi2)
        log_uniforms = -rng.standard_exponential(particle_count)
        accepted = np.flatnonzero(log_ratios - self._log_ratios > log_uniforms)
        self.points[accepted] = points[accepted]
        self._chi2[accepted] = chi2[accepted]
        self._transformed[accepted] = transformed[accepted]
        self._log_ratios[accepted] = log_ratios[accepted]
        self._component_indices[accepted] = self._draw_component_indices(responsibilities)[accepted]
        return accepted

    def run_chains(self, precision: float, max_moves: int) -> WeightedSamples:
        """Move until mixed with a relative width error below `precision`, or for `max_moves`."""
        particle_count, dimension = self.points.shape
        blocks: list[Array] = []
        # The sums of each parameter and of its square along each chain.
        sums = np.zeros((2, particle_count, dimension))
        while True:
            blocks.append(self.move_particles(MOVES_PER_BLOCK))
            parameters = blocks[-1] @ self.parameter_axes.T
            sums[0] += parameters.sum(axis=0)
            sums[1] += np.einsum("swa,swa->wa", parameters, parameters)
            move_count = MOVES_PER_BLOCK * len(blocks)
            mean_error, width_error = _estimate_errors(*(sums / move_count))
            is_converged = (
                width_error < precision
                and mean_error**-2 > MIXED_DRAWS_PER_PARTICLE * particle_count
            )
            if is_converged or move_count >= max_moves:
                break
        points = np.concatenate(blocks).reshape(-1, dimension)
        min_effective_size = min(MIXED_DRAWS_PER_PARTICLE, len(blocks)) * particle_count
        is_mixed = bool(mean_error**-2 > min_effective_size)
        return WeightedSamples(
            points, np.ones(len(points)), float(mean_error), float(width_error), is_mixed
        )


def _estimate_errors(chain_means: Array, chain_mean_squares: Array) -> tuple[float, float]:
    """Return the largest errors of a mean, in sigma, and of a width, relative.

    They follow from the scatter between chains. Both arguments have shape (chain_count, n).
    """
    chain_count = len(chain_means)
    mean = chain_means.mean(axis=0)
    chain_variances = chain_mean_squares - 2 * mean * chain_means + mean**2
    variance = chain_variances.mean(axis=0)
    mean_error = np.sqrt(chain_means.var(axis=0) / variance / chain_count).max()
    width_error = (chain_variances.std(axis=0) / variance).max() / (2 * np.sqrt(chain_count))
    return mean_error, width_error


def _compute_log_volume(points: Array) -> float:
    """Return ln sqrt(det covariance) of `points`, (k, n)."""
    return float(np.linalg.slogdet(np.atleast_2d(np.cov(points.T)))[1] / 2)
