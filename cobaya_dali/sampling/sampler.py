"""The sampler: adaptive importance sampling, with sequential Monte Carlo (SMC) as its fallback."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cobaya_dali.numerics.arrays import Array, BatchFunction, compute_scaled_cholesky
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.sampling.importance import Fold, ImportanceSample
from cobaya_dali.sampling.proposal import (
    MAX_COMPONENTS,
    Proposal,
    UnitCubeProposal,
    choose_component_count,
)
from cobaya_dali.sampling.smc import MOVES_PER_BLOCK, SmcSampler
from cobaya_dali.sampling.weighted_samples import WeightedSamples

# Empirical: the minimum number of SMC particles per parameter.
PARTICLES_PER_PARAMETER = 32
# Empirical: below this efficiency the first draws do not locate the posterior, so SMC is used.
MIN_INITIAL_EFFICIENCY = 0.05
# The initial proposal shrinks until the posterior is nonzero at this fraction of its draws.
MIN_FINITE_FRACTION = 0.01
# The factor by which each of those steps divides its standard deviations.
PROPOSAL_SHRINK_FACTOR = 4
# The limit on the number of those steps.
MAX_SHRINK_STEPS = 6
# Empirical: the number of points to which a proposal is fitted.
FIT_POINT_COUNT = 4000
# Empirical: the minimum effective size of those points, per parameter.
FIT_POINTS_PER_PARAMETER = 12
# Memory limit on draws times parameters, which is 96 MB in double precision.
MAX_STORED_VALUES = 12_000_000
# Empirical: SMC takes over if importance sampling ends with this multiple of its target error.
SMC_FALLBACK_ERROR_RATIO = 3
# A compromise: the optimal proposal follows the first power of a draw's influence on the moments,
# and the variance of the estimate follows the second.
INFLUENCE_POWER = 1.5
# Empirical: a mixture must exceed one Gaussian by this mean log density, beyond overfitting.
MIN_LOG_DENSITY_GAIN = 0.1
# Empirical: the minimum number of particles that are annealed from a whole prior box.
BOX_PARTICLE_COUNT = 640
# Empirical: the minimum number of components of their proposals, in up to 20 dimensions.
BOX_COMPONENT_COUNT = 4
# Empirical: their tuning rounds after annealing.
BOX_TUNING_ROUNDS = 3


@dataclass(frozen=True)
class SamplerConfig:
    """The target precision and the limits of one run of the sampler.

    Attributes
    ----------
    precision : float
        The target relative error of every standard deviation.
    batch_size : int
        The size of the first batch of draws, and twice the number of SMC particles.
    max_draws : int
        Sampling ends after this many draws, even if `precision` has not been reached.
    tuning_rounds : int
        The limit on refits of the SMC proposal after annealing.
    """

    precision: float
    batch_size: int
    max_draws: int
    tuning_rounds: int


# The configuration for samples that are reported to the user.
FINAL_SAMPLER_CONFIG = SamplerConfig(
    precision=0.002, batch_size=8192, max_draws=500_000, tuning_rounds=30
)


# A draw far outside the fitted region can overflow, and is then rejected.
@np.errstate(over="ignore", invalid="ignore")
def sample_posterior(
    compute_chi2: BatchFunction,
    modes: Sequence[GaussianApproximation],
    rng: np.random.Generator,
    config: SamplerConfig = FINAL_SAMPLER_CONFIG,
    initial_samples: Sequence[WeightedSamples] = (),
) -> WeightedSamples:
    """Draw weighted samples from exp(-chi2 / 2), and estimate its integral.

    Parameters
    ----------
    compute_chi2 : function
        -2 ln posterior: (k, n) -> (k,).
    modes : sequence of GaussianApproximation
        The known modes. The first is the main one, which defines the whitening.
    initial_samples : sequence of WeightedSamples
        Earlier samples that should overlap the posterior. A proposal is fitted to each.
    """
    main_mode = modes[0]
    center = main_mode.mean
    dimension = len(center)
    cholesky_factor = compute_scaled_cholesky(main_mode.covariance)
    parameter_axes = cholesky_factor / main_mode.std[:, None]
    whitening = np.linalg.inv(parameter_axes) / main_mode.std

    def compute_whitened_chi2(points: Array) -> Array:
        chi2 = np.full(len(points), np.inf)
        finite = np.isfinite(points).all(axis=1)
        chi2[finite] = compute_chi2(center + points[finite] @ cholesky_factor.T)
        return np.where(np.isnan(chi2), np.inf, chi2)

    means = np.array([whitening @ (mode.mean - center) for mode in modes])
    factors = [whitening @ compute_scaled_cholesky(mode.covariance) for mode in modes]
    covariances = np.array(
        [factor @ factor.T + 1e-12 * (factor**2).sum() * np.eye(dimension) for factor in factors]
    )
    sampler = _AdaptiveSampler(
        compute_whitened_chi2,
        Proposal.from_modes(means, covariances),
        parameter_axes,
        rng,
        config,
        has_initial_samples=bool(initial_samples),
    )
    for earlier_samples in initial_samples:
        points = earlier_samples.resample_rows(FIT_POINT_COUNT, rng).points
        sampler.draw_near_points((points - center) @ whitening.T)
    samples = sampler.sample_to_precision()
    log_integral, log_integral_error = samples.log_integral
    log_jacobian = np.log(np.diag(cholesky_factor)).sum()
    return replace(
        samples,
        points=center + samples.points @ cholesky_factor.T,
        log_integral=(log_integral + log_jacobian, log_integral_error),
    )


@np.errstate(over="ignore", invalid="ignore")
def anneal_from_box(
    compute_chi2: BatchFunction, box: Array, rng: np.random.Generator
) -> list[WeightedSamples]:
    """Run SMC from the uniform distribution between the corners `box`, (2, n).

    Return coarse samples of the posterior, followed by tempered samples if there are any. Both
    have a coarse estimate of the posterior's integral.
    """
    lower = box[0]
    spans = box[1] - box[0]
    dimension = box.shape[1]

    def compute_unit_cube_chi2(points: Array) -> Array:
        chi2 = np.full(len(points), np.inf)
        inside = ((points >= 0) & (points <= 1)).all(axis=1)
        chi2[inside] = compute_chi2(lower + spans * points[inside])
        return chi2

    particle_count = max(BOX_PARTICLE_COUNT, PARTICLES_PER_PARAMETER * dimension)
    proposal = UnitCubeProposal(dimension, BOX_COMPONENT_COUNT if dimension <= 20 else 1)
    smc = SmcSampler(compute_unit_cube_chi2, proposal, np.eye(dimension), particle_count, rng)
    smc.tune_proposal(BOX_TUNING_ROUNDS)
    log_integral = (smc.log_integral + np.log(spans).sum(), 1.0)
    posterior_points = smc.move_particles(MOVES_PER_BLOCK // 2).reshape(-1, dimension)
    return [
        WeightedSamples(
            lower + spans * points,
            np.ones(len(points)),
            mean_error=1.0,
            width_error=1.0,
            is_mixed=False,
            log_integral=log_integral,
        )
        for points in (posterior_points, smc.tempered_points)
        if len(points)
    ]


class _AdaptiveSampler:
    """One run of the sampler, in coordinates in which the main mode is a unit Gaussian.

    The constructor draws the first batch from `initial_proposal`.
    """

    def __init__(
        self,
        compute_chi2: BatchFunction,
        initial_proposal: Proposal,
        parameter_axes: Array,
        rng: np.random.Generator,
        config: SamplerConfig,
        *,
        has_initial_samples: bool,
    ) -> None:
        self.compute_chi2 = compute_chi2
        self.initial_proposal = initial_proposal
        self.parameter_axes = parameter_axes
        self.rng = rng
        self.config = config
        self.dimension = len(parameter_axes)
        self.batch_size = max(config.batch_size, 2 * PARTICLES_PER_PARAMETER * self.dimension)
        self.max_draws = min(config.max_draws, MAX_STORED_VALUES // self.dimension)
        self.importance_sample = ImportanceSample(compute_chi2, self.dimension)
        self.component_count = 1
        self.smc: SmcSampler | None = None

        first_count = self.batch_size * min(initial_proposal.mode_count, 4)
        if has_initial_samples:
            # The modes' Gaussians are then only a safeguard.
            first_count //= 4
        self.efficiency = self._draw_in_both_folds(initial_proposal, first_count)
        for _ in range(MAX_SHRINK_STEPS):
            if len(self.importance_sample.log_weights) >= MIN_FINITE_FRACTION * first_count:
                break
            self.initial_proposal = self.initial_proposal.shrink_components(PROPOSAL_SHRINK_FACTOR)
            self.efficiency = self._draw_in_both_folds(self.initial_proposal, self.batch_size)

    def _draw_batch(self, fold_proposals: Sequence[Sequence[Proposal]], count: int) -> float:
        """Divide `count` draws among the proposals of the two folds.

        Return the efficiency: the gain in effective size per draw with a nonzero posterior.
        """
        sample = self.importance_sample
        previous_size = sample.effective_size
        previous_count = len(sample.log_weights)
        for fold, proposals in zip(sample.folds, fold_proposals):
            for proposal in proposals:
                fold.add_draws(proposal, count // (2 * len(proposals)), self.rng)
        added_count = len(sample.log_weights) - previous_count
        return (sample.effective_size - previous_size) / max(added_count, count / 8)

    def _draw_in_both_folds(self, proposal: Proposal, count: int) -> float:
        return self._draw_batch([[proposal], [proposal]], count)

    def draw_near_points(self, points: Array) -> None:
        """Draw a batch from a fit to `points`, (k, n): one Gaussian, or a mixture if better."""
        proposal = Proposal.from_points(points, 1, None, self.rng)
        component_count = choose_component_count(MAX_COMPONENTS, 0, *points.shape)
        if component_count > 1:
            candidate = Proposal.from_points(points, component_count, self.parameter_axes, self.rng)
            log_density_gain = np.mean(
                candidate.compute_log_density(points) - proposal.compute_log_density(points)
            )
            overfitting_gain = component_count * self.dimension**2 / len(points)
            if log_density_gain > MIN_LOG_DENSITY_GAIN + overfitting_gain:
                proposal = candidate
                self.component_count = component_count
        self.efficiency = max(self.efficiency, self._draw_in_both_folds(proposal, self.batch_size))

    def _start_smc(self) -> SmcSampler:
        """Return the SMC sampler. The first call anneals it, and draws from its proposal."""
        if self.smc is None:
            self.smc = SmcSampler(
                self.compute_chi2,
                self.initial_proposal,
                self.parameter_axes,
                self.batch_size // 2,
                self.rng,
            )
            self.smc.tune_proposal(self.config.tuning_rounds)
            self.component_count = max(self.component_count, self.smc.component_count)
            self.efficiency = self._draw_in_both_folds(self.smc.proposal, 2 * self.batch_size)
        return self.smc

    def _cross_fit_proposals(self) -> list[list[Proposal]]:
        """Return new proposals for each fold, fitted to the other fold's draws."""
        min_size = FIT_POINTS_PER_PARAMETER * self.dimension
        max_size = max(FIT_POINT_COUNT, 8 * min_size)
        point_count = int(np.clip(2 * self.importance_sample.effective_size, min_size, max_size))
        self.component_count = choose_component_count(
            self.component_count, self.efficiency, point_count, self.dimension
        )
        first, second = self.importance_sample.folds
        return [
            self._fit_proposals(second, first, point_count, min_size),
            self._fit_proposals(first, second, point_count, min_size),
        ]

    def _fit_proposals(
        self, training_fold: Fold, target_fold: Fold, point_count: int, min_effective_size: int
    ) -> list[Proposal]:
        """Fit proposals for `target_fold` to `point_count` points resampled from `training_fold`.

        The first follows the posterior. Unless one Gaussian suffices for that, a second follows
        the draws that contribute most to the Monte Carlo errors.
        """
        rng = self.rng
        weights = training_fold.weights
        component_count = max(self.component_count, self.initial_proposal.mode_count)
        bulk_points = training_fold.resample_points(point_count, weights, min_effective_size, rng)
        if component_count == 1:
            return [Proposal.from_points(bulk_points, component_count, None, rng)]

        parameters = training_fold.points @ self.parameter_axes.T
        leverage = WeightedSamples(parameters, weights, 1, 1).leverage
        influence = weights * training_fold.compute_weights_in(target_fold) ** (INFLUENCE_POWER - 1)
        influence *= np.hypot(2, leverage) ** INFLUENCE_POWER
        tail_points = training_fold.resample_points(point_count, influence, min_effective_size, rng)
        supported_count = choose_component_count(
            MAX_COMPONENTS // 4, 0, point_count, self.dimension
        )
        map_axes = self.parameter_axes if self.component_count > 1 else None
        return [
            Proposal.from_points(bulk_points, component_count, map_axes, rng),
            Proposal.from_points(tail_points, max(component_count, supported_count), None, rng),
        ]

    def _estimate_log_integral(self, proposal: Proposal) -> tuple[float, float]:
        """Return ln of the posterior's integral and its error, from new draws of `proposal`."""
        sample = ImportanceSample(self.compute_chi2, self.dimension)
        for fold in sample.folds:
            fold.add_draws(proposal, 2 * self.batch_size, self.rng)
        return sample.log_integral

    def sample_to_precision(self) -> WeightedSamples:
        """Sample until the configured precision or the limit on draws is reached."""
        if self.efficiency < MIN_INITIAL_EFFICIENCY:
            self._start_smc()
        samples, error_ratio = self._run_importance_sampling()
        if error_ratio < SMC_FALLBACK_ERROR_RATIO:
            return samples
        return self._run_smc_fallback(samples, error_ratio)

    def _run_importance_sampling(self) -> tuple[WeightedSamples, float]:
        """Adapt and draw repeatedly. Return the samples, and their error over the target error."""
        while True:
            samples = self.importance_sample.to_weighted_samples(self.parameter_axes)
            draw_count = self.importance_sample.draw_count
            error = max(samples.width_error, samples.mean_error / np.sqrt(2))
            error_ratio = error / self.config.precision
            if (error_ratio <= 1 and samples.is_mixed) or draw_count >= self.max_draws:
                return samples, error_ratio
            # New draws are more efficient than the average so far, so 90% of the estimate suffices.
            max_growth = 4 if self.component_count == 1 else 1
            required_count = draw_count * np.clip(0.9 * (error_ratio**2 - 1), 0.2, max_growth)
            count = int(max(min(required_count, self.max_draws - draw_count), self.batch_size))
            self.efficiency = self._draw_batch(self._cross_fit_proposals(), count)

    def _run_smc_fallback(self, samples: WeightedSamples, error_ratio: float) -> WeightedSamples:
        """Run the SMC chains, and return the more precise of their states and `samples`."""
        smc = self._start_smc()
        particle_count = len(smc.points)
        # Annealed particles can all miss the ends of a thin degeneracy, and still agree with one
        # another. The importance draws are a safer starting point.
        bulk_count = max(FIT_POINT_COUNT, particle_count)
        bulk_points = self.importance_sample.resample_bulk(bulk_count, self.rng)
        if bulk_points is not None:
            smc.restart_from(bulk_points)
        max_moves = max(self.max_draws // particle_count, 2 * MOVES_PER_BLOCK)
        smc_samples = smc.run_chains(self.config.precision, max_moves)
        if smc_samples.is_mixed and smc_samples.width_error < samples.width_error:
            # The large weights that degraded the widths may also have degraded the integral.
            estimates = [samples.log_integral, self._estimate_log_integral(smc.proposal)]
            log_integral = min(estimates, key=lambda estimate: estimate[1])
            return replace(smc_samples, log_integral=log_integral)
        is_mixed = samples.is_mixed and error_ratio < SMC_FALLBACK_ERROR_RATIO**2
        return replace(samples, is_mixed=is_mixed)
