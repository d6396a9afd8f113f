"""The mean, standard deviation and credible limits of one parameter.

Limits of samples come from GetDist, and are verified against the samples themselves.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from getdist.mcsamples import MCSamplesError
from scipy.special import ndtri

from cobaya_dali.io.formats.samples_file import NamedSamples, StoredPosteriors
from cobaya_dali.log_filters import suppress_logging
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.report.summary.intervals import (
    Interval,
    compute_shortest_interval,
    verify_interval,
)
from cobaya_dali.report.summary.samples import to_mc_samples
from cobaya_dali.verdict.marginals import MeanAndStd

# The posterior masses of the reported intervals, in percent. They are part of the summary's keys.
CREDIBLE_PERCENTAGES = (68, 95)
# Samples whose range is below this fraction of their value are recentered, since GetDist would
# treat the parameter as a constant.
MIN_RELATIVE_RANGE = 1e-6
# The kind of limit for each of GetDist's tags.
_LIMIT_KINDS = {"two": "two-sided", ">": "upper", "<": "lower", "none": "none"}


@dataclass(frozen=True)
class Marginal:
    """The marginal posterior of one parameter.

    `limit` is 'two-sided', 'upper', 'lower' or 'none' at 95%, and `limit68` likewise at 68%. With
    'upper', that posterior mass lies below the upper value, and the lower value is the prior bound.
    """

    mean: float
    std: float
    lower68: float
    upper68: float
    lower95: float
    upper95: float
    limit: str
    limit68: str

    @classmethod
    def from_gaussian(cls, mean: float, std: float) -> Marginal:
        """Return the marginal of a normal distribution. `std` may be infinite."""
        half_width95 = float(ndtri(0.975)) * std
        limit_kind = "two-sided" if math.isfinite(std) else "none"
        return cls(
            mean=mean,
            std=std,
            lower68=mean - std,
            upper68=mean + std,
            lower95=mean - half_width95,
            upper95=mean + half_width95,
            limit=limit_kind,
            limit68=limit_kind,
        )

    @classmethod
    def from_entry(cls, entry: Mapping[str, Any]) -> Marginal:
        """Read a summary's entry, in which null represents infinity."""

        def read_value(key: str, default: float = math.inf) -> Any:
            value = entry.get(key)
            return default if value is None else value

        return cls(
            mean=read_value("mean"),
            std=read_value("std"),
            lower68=read_value("lower68", -math.inf),
            upper68=read_value("upper68"),
            lower95=read_value("lower95", -math.inf),
            upper95=read_value("upper95"),
            limit=read_value("limit"),
            limit68=read_value("limit68"),
        )

    def to_entry(self) -> dict[str, Any]:
        """Return the summary's entry for this marginal."""
        return {
            "mean": self.mean,
            "std": self.std,
            "lower68": self.lower68,
            "upper68": self.upper68,
            "lower95": self.lower95,
            "upper95": self.upper95,
            "limit": self.limit,
            "limit68": self.limit68,
        }

    def get_interval(self, percentage: int) -> tuple[float, float, str]:
        """Return (lower, upper, kind of limit) for a `percentage` of 68 or 95."""
        if percentage == CREDIBLE_PERCENTAGES[0]:
            return self.lower68, self.upper68, self.limit68
        return self.lower95, self.upper95, self.limit


def compute_marginal_limits(
    moments: Mapping[str, MeanAndStd], posteriors: StoredPosteriors, kind: str
) -> dict[str, Marginal]:
    """Add limits to each parameter's `moments`, from the samples of that `kind` of posterior.

    A parameter without such samples gets the limits of a Gaussian.
    """
    marginals = {
        name: Marginal.from_gaussian(*mean_and_std) for name, mean_and_std in moments.items()
    }
    chain = posteriors.chains.get(kind)
    if chain is None:
        return marginals
    for name in marginals.keys() & chain.columns.keys():
        mean, std = moments[name]
        interval68, interval95 = _compute_intervals(
            chain.columns[name], chain.weights, posteriors.get_bounds(name)
        )
        marginals[name] = Marginal(
            mean=mean,
            std=std,
            lower68=interval68.lower,
            upper68=interval68.upper,
            lower95=interval95.lower,
            upper95=interval95.upper,
            limit=interval95.kind,
            limit68=interval68.kind,
        )
    return marginals


def _compute_intervals(
    values: Array, weights: Array, bounds: Sequence[float | None]
) -> list[Interval]:
    """Return a verified interval for each of `CREDIBLE_PERCENTAGES`, from `values`, (k,)."""
    masses = [percentage / 100 for percentage in CREDIBLE_PERCENTAGES]
    offset = float(values[0]) if np.ptp(values) < MIN_RELATIVE_RANGE * abs(values[0]) else 0.0
    ranges = {"x": [None if bound is None else bound - offset for bound in bounds]}
    # GetDist logs its smoothing choices to the root logger.
    with suppress_logging(logging.WARNING), np.errstate(all="ignore"):
        try:
            samples = NamedSamples({"x": values - offset}, weights)
            chain = to_mc_samples(samples, ranges, ["x"], settings={"contours": masses})
            statistics = chain.getMargeStats().parWithName("x")
        except MCSamplesError:
            statistics = None
    # GetDist also drops a parameter that is constant, as it is in a sample of one row.
    if statistics is None:
        return [compute_shortest_interval(values, weights, mass) for mass in masses]
    intervals = []
    for limit, mass in zip(statistics.limits, masses):
        interval = Interval(
            float(limit.lower) + offset, float(limit.upper) + offset, _LIMIT_KINDS[limit.limitTag()]
        )
        intervals.append(verify_interval(interval, values, weights, mass))
    return intervals
