"""The errors of a posterior's moments, in which every accuracy test of the loop is stated."""

from dataclasses import dataclass

import numpy as np

from cobaya_dali.sampling.weighted_samples import WeightedSamples

# The emulator, the surrogate and unsampled tails each get a fraction of `tolerance`. The squares of
# the fractions sum to under one. The emulator has the largest, since its calls cost the most.
# The Monte Carlo error has no fraction: it may reach `tolerance` by itself.
EMULATOR_TOLERANCE_FRACTION = 0.8
SURROGATE_TOLERANCE_FRACTION = 0.5
UNSAMPLED_TAIL_TOLERANCE_FRACTION = 0.25
# The sampler states one parameter's error; the largest of several is about this many times that.
MAX_OF_SEVERAL_FACTOR = 1.4


@dataclass(frozen=True)
class MomentErrors:
    """The largest errors over all sampled and derived parameters.

    Attributes
    ----------
    mean : float
        The error of a mean, in posterior standard deviations.
    width : float
        The fractional error of a standard deviation.
    log_evidence : float
        The absolute error of ln Z.
    """

    mean: float = 0.0
    width: float = 0.0
    log_evidence: float = 0.0

    @classmethod
    def from_samples(cls, samples: WeightedSamples) -> MomentErrors:
        """Return the Monte Carlo errors of the moments of `samples`."""
        mean_error = MAX_OF_SEVERAL_FACTOR * samples.mean_error
        width_error = MAX_OF_SEVERAL_FACTOR * samples.width_error
        return cls(mean_error, width_error)

    @property
    def maximum(self) -> float:
        """The larger of `mean` and `width`, which is compared with the tolerance."""
        return max(self.mean, self.width)

    def __str__(self) -> str:
        return f"the means to {self.mean:.3f} sigma and the widths to {self.width:.1%}"

    def __add__(self, other: MomentErrors) -> MomentErrors:
        """Add independent errors in quadrature."""
        return MomentErrors(
            float(np.hypot(self.mean, other.mean)),
            float(np.hypot(self.width, other.width)),
            float(np.hypot(self.log_evidence, other.log_evidence)),
        )


#: The errors of a surrogate model that has no valid measurement. They fail any tolerance.
UNVALIDATED_ERRORS = MomentErrors(1.0, 1.0, 1.0)
