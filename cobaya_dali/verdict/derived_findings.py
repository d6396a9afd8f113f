"""Findings about derived parameters, whose Fisher errors come from linear propagation."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cobaya_dali.numerics.arrays import Array
from cobaya_dali.sampling.moments import MomentChange
from cobaya_dali.verdict.marginals import Marginals, MeanAndStd
from cobaya_dali.verdict.reference import Finding, Grade

# A standard deviation up to this fraction of the mean is the rounding error of a constant.
MAX_CONSTANT_RELATIVE_STD = 1e-10


class _ScalarMoments(NamedTuple):
    """One parameter's moments as (1,) arrays, which the `Moments` protocol requires."""

    mean: Array
    std: Array

    @classmethod
    def from_floats(cls, moments: MeanAndStd) -> _ScalarMoments:
        return cls(np.array([moments.mean]), np.array([moments.std]))


def assess_derived_parameters(marginals: Marginals) -> Iterator[Finding]:
    """Yield a finding for each derived parameter that varies in the most accurate posterior."""
    chain = marginals.chains[marginals.best_kind]
    moments = marginals.moments
    for name, values in chain.derived.items():
        undefined_fraction = np.average(~np.isfinite(values), weights=chain.samples.weights)
        fisher_moments = moments["fisher"].get(name)
        best_moments = moments[marginals.best_kind].get(name)
        if best_moments is None:
            if undefined_fraction < 1:
                yield Finding(
                    f"The derived {name} is undefined over {undefined_fraction:.2%} of the "
                    "posterior, so it has no error to quote.",
                    Grade.invalid,
                )
        elif best_moments.std <= MAX_CONSTANT_RELATIVE_STD * abs(best_moments.mean):
            continue
        elif fisher_moments is None or not 0 < fisher_moments.std < np.inf:
            yield Finding(f"Fisher has no error for the derived {name}.", Grade.invalid)
        else:
            yield _compare_moments(name, best_moments, fisher_moments)


def _compare_moments(name: str, best_moments: MeanAndStd, fisher_moments: MeanAndStd) -> Finding:
    """Grade Fisher's mean and width of the derived parameter `name`."""
    change = MomentChange.from_moments(
        _ScalarMoments.from_floats(best_moments), _ScalarMoments.from_floats(fisher_moments)
    )
    grade = Grade.from_change(change)
    conclusion = f"is {grade.name}" if grade else "can be quoted"
    # Adding zero turns -0.0 into 0.0.
    mean_shift = round(change.mean_shifts[0], 2) + 0
    width_change = round(np.expm1(change.log_width_ratios[0]), 2) + 0
    return Finding(
        f"Fisher's error on the derived {name} {conclusion}: its mean moves {mean_shift:+.2f} "
        f"sigma, and its width {width_change:+.0%}.",
        grade,
    )
