"""Look up the SciPy distributions that an untrusted file may name."""

from collections.abc import Mapping
from typing import Any

from scipy import stats

from cobaya_dali.errors import InputError

# These integrate numerically or loop over a shape parameter, so one call can take hours.
SLOW_DISTRIBUTIONS = {"irwinhall", "ksone", "kstwo", "levy_stable", "studentized_range"}


def get_distribution(name: Any) -> Any:
    """Return the continuous distribution `scipy.stats.<name>`.

    Cobaya calls whatever attribute `dist` names, including `scipy.stats.test`, which runs pytest.
    """
    distribution = vars(stats).get(name) if isinstance(name, str) else None
    if not isinstance(distribution, stats.rv_continuous) or name in SLOW_DISTRIBUTIONS:
        raise InputError(f"{name!r} is not a closed-form continuous distribution of scipy.stats")
    return distribution


def require_plain_prior(prior: Any) -> None:
    """Raise InputError unless a 1D prior holds only numbers and a distribution's name."""
    if isinstance(prior, Mapping):
        get_distribution(prior.get("dist", "uniform"))
        arguments = [value for key, value in prior.items() if key != "dist"]
    else:
        arguments = list(prior) if isinstance(prior, list | tuple) else [prior]
    for argument in arguments:
        if not isinstance(argument, int | float):
            raise InputError(f"{argument!r:.60} is not a number")
