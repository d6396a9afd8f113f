"""The noise spectra of a CMB experiment."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cobaya_dali.numerics.arrays import Array

RADIANS_PER_ARCMINUTE = np.pi / (180 * 60)
# The noise of a multipole that is not measured, in any unit. Its square is still finite.
UNMEASURED_NOISE = 1e60
# A cap that prevents overflow. At this exponent, realistic noise exceeds UNMEASURED_NOISE.
MAX_BEAM_EXPONENT = 300

# The factor that converts the lensing potential's C_L to each convention.
LENSING_CONVENTIONS = {
    "potential": lambda ell: np.ones_like(ell),
    "deflection": lambda ell: ell * (ell + 1),
    "convergence": lambda ell: (ell * (ell + 1)) ** 2 / 4,
}


@dataclass(frozen=True)
class Channel:
    """The noise model of one frequency channel, in temperature or in polarization.

    Attributes
    ----------
    noise_uk_arcmin
        The white-noise level Delta.
    beam_arcmin
        The full width at half maximum, theta, of a Gaussian beam.
    knee_ell, knee_slope
        The multipole and exponent of 1/f noise. A `knee_ell` of 0 disables it.
    """

    noise_uk_arcmin: float
    beam_arcmin: float
    knee_ell: float = 0.0
    knee_slope: float = 0.0

    def compute_noise(self, lmax: int) -> Array:
        """Return N_l in uK^2, with shape (lmax + 1,).

        N_l = Delta^2 exp[l (l + 1) theta^2 / (8 ln 2)] [1 + (l / knee_ell)^knee_slope], which is
        Eq. 17 of Ryan et al. (2022) with 1/f noise added.
        """
        ell = np.maximum(np.arange(lmax + 1.0), 1)
        beam_radians = self.beam_arcmin * RADIANS_PER_ARCMINUTE
        beam_exponent = ell * (ell + 1) * beam_radians**2 / (8 * np.log(2))
        beam_factor = np.exp(np.minimum(beam_exponent, MAX_BEAM_EXPONENT))
        white_noise = (self.noise_uk_arcmin * RADIANS_PER_ARCMINUTE) ** 2 * beam_factor
        red_noise_ratio = (ell / self.knee_ell) ** self.knee_slope if self.knee_ell else 0
        return np.minimum(white_noise * (1 + red_noise_ratio), UNMEASURED_NOISE)


def combine_noise_spectra(noise_spectra: Sequence[Array]) -> Array:
    """Return the inverse-variance combination 1 / sum_i (1 / N_i) of independent noise spectra."""
    with np.errstate(divide="ignore"):
        return 1 / (1 / np.array(noise_spectra)).sum(axis=0)
