"""The Fisher Gaussian as a GetDist object whose 2D densities use a coarse grid."""

from typing import Any

from getdist.gaussian_mixtures import GaussianND, Mixture2D

# Grid points per axis. With GetDist's default, each ellipse takes a million points, and a triangle
# plot a gigabyte.
GRID_POINTS = 200


class _CoarseMixture2D(Mixture2D):
    def density2D(self, params: Any = None, num_points: int = GRID_POINTS, **kwargs: Any) -> Any:
        return super().density2D(params, num_points, **kwargs)


class FisherGaussian(GaussianND):
    """A Gaussian whose two-parameter marginals are evaluated on a coarse grid."""

    def marginalizedMixture(self, *args: Any, **kwargs: Any) -> Any:
        """Return the marginal distribution of a subset of the parameters."""
        mixture = super().marginalizedMixture(*args, **kwargs)
        if mixture.dim != 2:
            return mixture
        coarse_mixture = _CoarseMixture2D(
            mixture.means, mixture.covs, lims=mixture.lims, names=mixture.names, label=mixture.label
        )
        coarse_mixture.paramNames = mixture.paramNames
        return coarse_mixture
