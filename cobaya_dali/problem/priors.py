"""Independent one-dimensional priors."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from cobaya_dali.errors import InputError
from cobaya_dali.numerics.arrays import Array

# Distance inside a bound at which the theory is evaluated, in units of min(prior width, 1).
# A theory may be discontinuous on the bound, but an offset this small does not affect its outputs.
BOUND_INSET = 1e-11
# The inset, in the parameter's own units, if the theory rounds nearby values to the bound.
# CAMB's spectra at mnu = 0 are not the limit of small masses, and it treats 1e-7 eV as zero.
COARSE_INSET = 1e-5
# The half-width of a search range under a Gaussian prior, in standard deviations of that prior.
NORMAL_SEARCH_SIGMAS = 4


class Priors:
    """The n sampled parameters and their priors.

    Parameters
    ----------
    distributions : mapping
        For each name, a frozen SciPy distribution, or (lower, upper) for a uniform prior. The
        bounds may be infinite.
    coarse_inset_names : collection
        The parameters that require COARSE_INSET.
    periodic_names : collection
        The parameters whose lower and upper bounds are the same point.

    Attributes
    ----------
    lower, upper, median : (n,) arrays
    width : (n,) array
        The standard deviation, or half the central 68% interval. It is infinite if improper.
    inset : (n,) array
        The distance from a bound at which a point counts as strictly inside it.
    uniform_mask, normal_mask, periodic_mask : (n,) bool arrays
    """

    def __init__(
        self,
        distributions: Mapping[str, Any],
        coarse_inset_names: Collection[str] = (),
        periodic_names: Collection[str] = (),
    ) -> None:
        self.distributions = dict(distributions)
        self.names = tuple(distributions)
        summaries = np.array([_summarize_prior(prior) for prior in distributions.values()], float)
        self.lower, self.upper, self.median, self.width = summaries.reshape(-1, 4).T.copy()
        families = [_get_family(prior) for prior in distributions.values()]
        self.uniform_mask = np.array([family == "uniform" for family in families])
        self.normal_mask = np.array([family == "norm" for family in families])
        self.periodic_mask = np.isin(self.names, list(periodic_names))
        # The (index, distribution) of each prior that is neither uniform nor normal.
        self._general_priors = [
            (index, prior)
            for index, prior in enumerate(distributions.values())
            if families[index] not in {"uniform", "norm"}
        ]
        self._bounded_indices = np.flatnonzero(np.isfinite(self.lower) | np.isfinite(self.upper))
        # Copies made by `with_bounds` keep this, so that they wrap into the user's ranges.
        self._original_lower = self.lower

        scale = np.where(np.isfinite(self.width), self.width.clip(max=1), 1e-3)
        bound_magnitude = np.nan_to_num(np.abs([self.lower, self.upper]), posinf=0).max(axis=0)
        representable_inset = np.minimum(4 * np.spacing(bound_magnitude), 1e-6 * scale)
        self.inset = np.maximum(BOUND_INSET * scale, representable_inset)
        self.inset[np.isin(self.names, list(coarse_inset_names))] = COARSE_INSET

    def __len__(self) -> int:
        return len(self.names)

    def is_within_bounds(self, points: Array) -> Array:
        """Return whether each point is within the closed bounds: (k, n) -> (k,)."""
        inside = np.ones(len(points), dtype=bool)
        for i in self._bounded_indices:
            inside &= (points[:, i] >= self.lower[i]) & (points[:, i] <= self.upper[i])
        return inside

    def compute_chi2(self, points: Array) -> Array:
        """Return -2 ln prior - `chi2_offset`, or infinity outside the bounds: (k, n) -> (k,)."""
        chi2 = np.where(self.is_within_bounds(points), 0.0, np.inf)
        for i in np.flatnonzero(self.normal_mask).tolist():
            chi2 += ((points[:, i] - self.median[i]) / self.width[i]) ** 2
        for i, prior in self._general_priors:
            chi2 -= 2 * prior.logpdf(self.wrap_points(points)[:, i])
        return chi2

    @property
    def chi2_offset(self) -> float:
        """The normalization of the uniform and normal priors, which `compute_chi2` omits."""
        spans = (self.upper - self.lower)[self.uniform_mask & np.isfinite(self.width)]
        normal_offset = np.log(2 * np.pi * self.width[self.normal_mask] ** 2).sum()
        return 2 * np.log(spans).sum() + normal_offset

    def compute_derivatives(self, point: Array) -> tuple[Array, Array]:
        """Return the gradient and non-negative curvature of -ln prior at `point`, each (n,)."""
        precision = np.where(self.normal_mask, self.width**-2, 0.0)
        gradient = precision * (point - self.median)
        for i, prior in self._general_priors:
            step = 1e-4 * self.width[i]
            value = self.wrap_points(point)[i]
            lower, upper = prior.support()
            center = np.clip(value, lower + 2 * step, upper - 2 * step)
            below, central, above = -prior.logpdf(center + step * np.array([-1, 0, 1]))
            precision[i] = max((above - 2 * central + below) / step**2, 0.0)
            gradient[i] = (above - below) / (2 * step) + precision[i] * (value - center)
        return gradient, precision

    @property
    def bounds_precision(self) -> Array:
        """The inverse variance implied by each prior's width, (n,), or zero for a normal prior."""
        return np.where(self.normal_mask, 0.0, self.width**-2)

    def compute_bound_offset(self, point: Array) -> Array:
        """Return the shift, (n,), that moves `point` by `inset` off any bound on which it lies."""
        directions = (point == self.lower).astype(float) - (point == self.upper)
        return np.where(self.periodic_mask, 0.0, self.inset * directions)

    def clip_points(self, points: Array) -> Array:
        """Clip `points`, (..., n), to lie at least `inset` inside the bounds."""
        return points.clip(self.lower + self.inset, self.upper - self.inset)

    def reflect_points(self, points: Array) -> Array:
        """Reflect `points`, (k, n), at the bounds, so that they lie inside."""
        spans = np.nan_to_num(self.upper - self.lower, posinf=1e300)
        for bound, sign in ((self.lower, 1), (self.upper, -1)):
            excess = np.nan_to_num(sign * (bound - points), neginf=0)
            points = np.where(excess > 0, bound + sign * (excess % spans), points)
        return self.clip_points(points)

    def wrap_points(self, points: Array) -> Array:
        """Wrap the periodic parameters of `points`, (..., n), into the user's original ranges."""
        periodic = self.periodic_mask
        if not periodic.any():
            return points
        lower = self._original_lower[periodic]
        periods = (self.upper - self.lower)[periodic]
        wrapped = points.copy()
        wrapped[..., periodic] = lower + (wrapped[..., periodic] - lower) % periods
        return wrapped

    @property
    def periods(self) -> Array:
        """The period of each parameter, (n,). It is infinite unless the parameter is periodic."""
        return np.where(self.periodic_mask, self.upper - self.lower, np.inf)

    def is_in_period(self, points: Array) -> Array:
        """Return whether no periodic parameter is outside its range: (k, n) -> (k,)."""
        outside = (points < self.lower) | (points > self.upper)
        return ~(self.periodic_mask & outside).any(axis=1)

    def to_nearest_period(self, points: Array, center: Array) -> Array:
        """Shift `points`, (..., n), by whole periods to within half a period of `center`, (n,)."""
        periods = np.where(self.periodic_mask, self.periods, 0)
        return points - periods * np.round((points - center) / self.periods)

    def with_periods_centered_on(self, point: Array) -> Priors:
        """Return a copy in which each periodic range is centered on `point`, (n,)."""
        half_spans = (self.upper - self.lower) / 2
        centered_box = [point - half_spans, point + half_spans]
        box = np.where(self.periodic_mask, centered_box, [self.lower, self.upper])
        return self.with_bounds(box)

    def compute_search_box(self, center: Array, half_widths: Array) -> Array:
        """Return the lower and upper corners, (2, n), of `center` +- `half_widths` in the priors.

        A normal prior limits the half-width to |center - median| + NORMAL_SEARCH_SIGMAS sigma.
        """
        normal_limits = np.abs(center - self.median) + NORMAL_SEARCH_SIGMAS * self.width
        limited = np.where(self.normal_mask, np.minimum(half_widths, normal_limits), half_widths)
        lower = np.maximum(self.lower, center - limited)
        upper = np.minimum(self.upper, center + limited)
        return np.array([lower, upper])

    def with_bounds(self, box: Array) -> Priors:
        """Return a copy whose lower and upper bounds are the rows of `box`, (2, n)."""
        priors = copy.copy(self)
        priors.lower, priors.upper = box
        return priors

    def to_flat_or_normal(self) -> Priors:
        """Return a copy with the same bounds, in which every non-normal prior is uniform."""
        priors = copy.copy(self)
        priors.uniform_mask = ~self.normal_mask
        priors._general_priors = []
        return priors

    def sample_latin_hypercube(
        self, count: int, center: Array, half_widths: Array, rng: np.random.Generator
    ) -> Array:
        """Draw (count, n) stratified points in `compute_search_box(center, half_widths)`."""
        lower, upper = self.compute_search_box(center, half_widths)
        strata = rng.permuted(np.tile(np.arange(count), (len(self), 1)), axis=1).T
        return lower + (upper - lower) * (strata + rng.random(strata.shape)) / count

    def require_within_bounds(self, values: Mapping[str, float], option: str) -> None:
        """Raise an InputError that names `option` if any of `values` is outside its prior."""
        for name, lower, upper in zip(self.names, self.lower, self.upper):
            if name in values and not lower <= values[name] <= upper:
                raise InputError(
                    f"{option}: {name} = {values[name]:g} is outside its prior, "
                    f"[{lower:g}, {upper:g}]. Move the value or widen the prior."
                )


def _get_family(prior: Any) -> str:
    """Return SciPy's name for the distribution, such as 'uniform' or 'norm'."""
    return "uniform" if isinstance(prior, tuple) else prior.dist.name


def _summarize_prior(prior: Any) -> tuple[float, float, float, float]:
    """Return the lower bound, upper bound, median and width."""
    if _get_family(prior) == "uniform":
        lower, upper = prior if isinstance(prior, tuple) else prior.support()
        median = (lower + upper) / 2 if np.isfinite(upper - lower) else np.clip(0, lower, upper)
        return lower, upper, median, (upper - lower) / np.sqrt(12)
    if _get_family(prior) == "norm":
        return -np.inf, np.inf, prior.mean(), prior.std()
    lower, upper = prior.support()
    # The width comes from quantiles, since a prior need not have a variance.
    return lower, upper, prior.median(), (prior.ppf(0.84) - prior.ppf(0.16)) / 2
