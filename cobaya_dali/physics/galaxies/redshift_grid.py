"""The redshift grid of Limber's integrals, with a resolution that follows the narrowest bin."""

import numpy as np

from cobaya_dali.errors import InputError
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.physics.galaxies.distributions import RedshiftDistributions
from cobaya_dali.physics.galaxies.power import compute_spline_matrix

# The default width in ln(1 + z) of a cell, over which P / r^2 is held constant.
CELL_WIDTH = 0.008
# The default number of slices in a cell. Windows are held constant over a slice.
SLICES_PER_CELL = 4
# The spacing in ln(1 + z) of the redshifts at which the theory is evaluated.
THEORY_SPACING = 0.06
# The grid extends this far beyond the last galaxy, for shifted distributions.
SHIFT_MARGIN = 0.1
# The relative error allowed in a bin's auto-spectrum from the cells, and again from the slices.
MAX_QUADRATURE_ERROR = 0.003
# The largest |dln(P / r^2) / dln z| at fixed multipole, which converts an offset to an error.
MAX_POWER_SLOPE = 2.5
# Bounds the memory of the super-sample covariance, which has one mode for each cell.
MAX_CELL_COUNT = 1024
# Bounds the time of one evaluation to tens of milliseconds.
MAX_SLICE_COUNT = 2**17
# The errors depend on where a bin's edges fall, so they are maximized over these shifts, in
# cells. Multiples of the golden ratio also sample the position within a slice evenly.
TRIAL_SHIFTS = (np.arange(8) * (np.sqrt(5) - 1) / 2) % 1


def compute_theory_redshifts(max_redshift: float, spacing: float = THEORY_SPACING) -> Array:
    """Return at least four redshifts from 0 to `max_redshift` or above, uniform in ln(1 + z).

    The lattice is fixed, so that surveys of different depth share the theory's redshifts.
    """
    step_count = max(np.ceil(np.log1p(max_redshift) / spacing), 3)
    return np.expm1(spacing * np.arange(step_count + 1)).round(4)


class RedshiftGrid:
    """Slices from z = 0 to `max_redshift`, uniform in ln(1 + z) and grouped in cells.

    Attributes
    ----------
    edges, z, widths : (s + 1,), (s,) and (s,) arrays
        The slices' edges, midpoints and widths.
    cell_centers : (c,) array
        The midpoints of the cells.
    theory_redshifts : (t,) array
        The redshifts at which the theory is needed.
    """

    def __init__(
        self,
        max_redshift: float,
        cell_width: float = CELL_WIDTH,
        slices_per_cell: int = SLICES_PER_CELL,
    ) -> None:
        self.cell_width = cell_width
        self.slices_per_cell = slices_per_cell
        log_range = np.log1p(max_redshift)
        slice_count = slices_per_cell * int(np.ceil(log_range / cell_width))
        self.edges = np.expm1(np.linspace(0, log_range, slice_count + 1))
        self.z = (self.edges[1:] + self.edges[:-1]) / 2
        self.widths = np.diff(self.edges)
        self.cell_centers = self.average_cells(self.z)
        self.theory_redshifts = compute_theory_redshifts(max_redshift)

    @classmethod
    def from_distributions(cls, samples: dict[str, RedshiftDistributions]) -> RedshiftGrid:
        """Refine the default grid until it resolves every bin of `samples`, keyed by option."""
        max_redshift = max(sample.max_redshift for sample in samples.values()) + SHIFT_MARGIN
        grid = cls(max_redshift)
        for option, sample in samples.items():
            while True:
                cell_errors, slice_errors = grid.estimate_errors(sample)
                errors = np.maximum(cell_errors, slice_errors)
                if errors.max() <= MAX_QUADRATURE_ERROR:
                    break
                # The cells' error is measured on the slices, so those are refined first.
                if slice_errors.max() > MAX_QUADRATURE_ERROR:
                    grid = cls(max_redshift, grid.cell_width, 2 * grid.slices_per_cell)
                else:
                    slices_per_cell = max(grid.slices_per_cell // 2, SLICES_PER_CELL)
                    grid = cls(max_redshift, grid.cell_width / 2, slices_per_cell)
                if len(grid.cell_centers) > MAX_CELL_COUNT or len(grid.z) > MAX_SLICE_COUNT:
                    index = errors.argmax()
                    raise InputError(
                        f"{option}: bin {index + 1}, at z = {sample.means[index]:.3g}, is too "
                        "narrow to integrate to 1%. Widen it, or merge it with a neighbour."
                    )
        return grid

    def estimate_errors(self, sample: RedshiftDistributions) -> tuple[Array, Array]:
        """Return the relative errors of each bin's auto-spectrum, (bins,), from cells and slices.

        The spectrum is proportional to the integral of n^2 P / r^2 dz. Averaging n over a slice
        lowers it, and evaluating P / r^2 at a cell's centre changes it in proportion to dz / z.
        """
        cell_centers = np.repeat(self.cell_centers, self.slices_per_cell)
        # Near z = 0 the wavenumbers are high, and P / r^2 is almost constant.
        offsets = (self.z - cell_centers) / np.maximum(cell_centers, sample.means[:, None] / 4)
        cell_errors = []
        slice_errors = []
        for shift in TRIAL_SHIFTS:
            shifts = (shift * self.cell_width * (1 + sample.means)).tolist()
            fractions = sample.compute_slice_fractions(self.edges, shifts)
            squares = fractions**2 / self.widths
            cell_errors.append(MAX_POWER_SLOPE * np.average(offsets, axis=1, weights=squares))
            slice_errors.append(squares.sum(axis=1) / sample.square_integrals - 1)
        return np.abs(cell_errors).max(axis=0), np.abs(slice_errors).max(axis=0)

    def average_cells(self, values: Array) -> Array:
        """Return the mean of `values`, (s,), over the slices of each cell, (c,)."""
        return values.reshape(-1, self.slices_per_cell).mean(axis=1)

    def interpolate_to_slices(self, values: Array) -> Array:
        """Interpolate `values`, (..., t), from `theory_redshifts` to the slices, (..., s)."""
        return values @ compute_spline_matrix(np.log1p(self.theory_redshifts), np.log1p(self.z)).T
