"""The difference between two posteriors in their means and standard deviations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from cobaya_dali.numerics.arrays import Array

# By this package's definition, a forecast is clearly wrong if a mean is off by this many sigma.
WRONG_MEAN_SHIFT = 0.3
# By the same definition, it is clearly wrong if a standard deviation is off by this factor.
WRONG_WIDTH_RATIO = 1.25


class Moments(Protocol):
    """A distribution with marginal means and standard deviations, each (n,)."""

    @property
    def mean(self) -> Array: ...

    @property
    def std(self) -> Array: ...


@dataclass(frozen=True)
class MomentChange:
    """The change of each marginal from a reference to another posterior.

    Attributes
    ----------
    mean_shifts : (n,) array
        In units of the smaller of the two standard deviations.
    log_width_ratios : (n,) array
        ln(std / reference std).
    """

    mean_shifts: Array
    log_width_ratios: Array

    @classmethod
    def from_moments(cls, posterior: Moments, reference: Moments) -> MomentChange:
        """Measure how `posterior` differs from `reference`."""
        std = np.maximum(posterior.std, 1e-6 * reference.std)
        mean_shifts = (posterior.mean - reference.mean) / np.minimum(std, reference.std)
        return cls(mean_shifts, np.log(std / reference.std))

    def subtract_errors(
        self, mean_errors: Array | float, width_errors: Array | float
    ) -> MomentChange:
        """Return the part of each change that exceeds its error."""
        return MomentChange(
            _apply_soft_threshold(self.mean_shifts, mean_errors),
            _apply_soft_threshold(self.log_width_ratios, width_errors),
        )

    @property
    def max_changes(self) -> Array:
        """The largest absolute mean shift and the largest absolute log width ratio, (2,)."""
        return np.array([np.abs(self.mean_shifts).max(), np.abs(self.log_width_ratios).max()])

    @property
    def severity(self) -> float:
        """The largest change, in units in which 1 is the threshold for clearly wrong."""
        return float((self.max_changes / [WRONG_MEAN_SHIFT, np.log(WRONG_WIDTH_RATIO)]).max())

    def describe_largest(self, names: Sequence[str]) -> str:
        """Return text such as '+0.40 sigma in the mean of a and -12% in the width of b'."""
        mean_index = np.abs(self.mean_shifts).argmax()
        width_index = np.abs(self.log_width_ratios).argmax()
        # Adding 0.0 turns -0.0 into 0.0.
        mean_shift = round(self.mean_shifts[mean_index], 2) + 0.0
        width_change = round(np.expm1(self.log_width_ratios[width_index]), 2) + 0.0
        return (
            f"{mean_shift:+.2f} sigma in the mean of {names[mean_index]} and "
            f"{width_change:+.0%} in the width of {names[width_index]}"
        )


def _apply_soft_threshold(values: Array, thresholds: Array | float) -> Array:
    return np.sign(values) * (np.abs(values) - thresholds).clip(0)
