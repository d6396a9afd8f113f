"""Angular spectra in Limber's approximation, as matrix products. Units are Mpc, with c = 1.

C_ij(l) = integral dz W_i W_j P((l + 1/2) / r, z) / (H r^2), with r the transverse distance.

P is the spectrum of all matter, P_m, between two lensing fields, and that of cold dark matter and
baryons, P_cb, between two galaxy fields. Between one of each it is sqrt(P_m P_cb), which is the
cross-spectrum for adiabatic perturbations; CLASS computes no other.

In array shapes, l counts multipoles, n fields, and s and c the slices and cells of a grid.
"""

from dataclasses import dataclass

import numpy as np

from cobaya_dali.numerics.arrays import Array
from cobaya_dali.physics.galaxies.power import PowerSpectrum
from cobaya_dali.physics.galaxies.redshift_grid import RedshiftGrid

# The redshift of the source plane of CMB lensing.
LAST_SCATTERING_REDSHIFT = 1090.0
# The constant of the non-linear alignment model, C_1 rho_crit.
ALIGNMENT_CONSTANT = 0.0134


@dataclass(frozen=True)
class TabulatedCosmology:
    """The theory's products at a grid's `theory_redshifts`, (t,).

    Attributes
    ----------
    hubble_rate : (t,) array
        H in 1/Mpc.
    radial_distance, transverse_distance : (t,) arrays
        The comoving distances chi and r.
    growth_factor : (t,) array
        sigma8 over its present value.
    omega_matter : float
        Omega_m today, including massive neutrinos.
    matter_power, cb_power : PowerSpectrum
        The non-linear P_m and P_cb. The latter is None for a survey without lenses.
    last_scattering_distance : float or None
        The radial distance to last scattering, or None without CMB lensing.
    """

    hubble_rate: Array
    radial_distance: Array
    transverse_distance: Array
    growth_factor: Array
    omega_matter: float
    matter_power: PowerSpectrum
    cb_power: PowerSpectrum | None
    last_scattering_distance: float | None

    @property
    def curvature(self) -> float:
        """K in 1/Mpc^2, from the series that inverts r / chi = sin(sqrt(K) chi) / (sqrt(K) chi)."""
        chi = self.radial_distance[-1]
        deficit = 1 - self.transverse_distance[-1] / chi
        return (6 * deficit + 1.8 * deficit**2 + 144 / 175 * deficit**3) / chi**2


class LimberProjection:
    """The parts of Limber's integral at multipoles `ell`, (l,), that no window depends on.

    Methods take `fractions`, (bins, s): the fraction of each bin's galaxies in each slice.

    Attributes
    ----------
    hubble_rate, growth_factor, transverse_distance : (s,) arrays
        The cosmology's values on the slices.
    k, matter_power, cb_power : (c, l) arrays
        The wavenumber of each cell and multipole, and P_m and P_cb there.
    """

    def __init__(self, grid: RedshiftGrid, cosmology: TabulatedCosmology, ell: Array) -> None:
        self.grid = grid
        self.cosmology = cosmology
        table = np.array(
            [cosmology.hubble_rate, cosmology.radial_distance, cosmology.growth_factor]
        )
        self.hubble_rate, radial_distance, self.growth_factor = grid.interpolate_to_slices(table)
        self.transverse_distance, self._cotangent = self._compute_sin_and_cot(radial_distance)
        lensing_amplitude = 1.5 * cosmology.hubble_rate[0] ** 2 * cosmology.omega_matter
        self._lensing_prefactor = lensing_amplitude * (1 + grid.z) * self.transverse_distance**2

        # P / r^2 is held constant over a cell, since it stays finite as r tends to zero.
        cell_distance = grid.average_cells(self.transverse_distance)
        self._sqrt_weights = np.sqrt(grid.widths / self.hubble_rate)
        self._sqrt_weights /= np.repeat(cell_distance, grid.slices_per_cell)
        self.k = (ell + 0.5) / cell_distance[:, None]
        self.matter_power = cosmology.matter_power(grid.cell_centers, self.k)
        self.cb_power = self.matter_power
        if cosmology.cb_power is not None:
            self.cb_power = cosmology.cb_power(grid.cell_centers, self.k)
        self._cross_power = np.sqrt(self.matter_power * self.cb_power)

    def _compute_sin_and_cot(self, chi: Array | float) -> tuple[Array, Array]:
        """Return sin_K(chi) and cot_K(chi), for either sign of the curvature K."""
        angle = np.sqrt(complex(self.cosmology.curvature)) * chi
        sine = chi * np.sinc(angle / np.pi).real
        return sine, np.cos(angle).real / sine

    def compute_density_window(self, fractions: Array) -> Array:
        """Return the window n H, (bins, s), of galaxies with unit bias."""
        return fractions * (self.hubble_rate / self.grid.widths)

    def compute_shear_window(self, fractions: Array) -> Array:
        """Return the lensing window, (bins, s), of source galaxies.

        The kernel r sin_K(chi' - chi) / sin_K(chi') is r^2 [cot_K(chi) - cot_K(chi')], so the
        integral over the sources at chi' > chi takes two cumulative sums.
        """
        integrands = np.array([fractions, fractions * self._cotangent])
        fraction_behind, cotangent_behind = np.cumsum(integrands[..., ::-1], axis=-1)[..., ::-1]
        return self._lensing_prefactor * (self._cotangent * fraction_behind - cotangent_behind)

    def compute_alignment_window(self, fractions: Array, amplitude: Array) -> Array:
        """Return the window, (bins, s), of intrinsic alignments.

        `amplitude`, (s,), is A_IA times its evolution with redshift and luminosity.
        """
        prefactor = -ALIGNMENT_CONSTANT * self.cosmology.omega_matter
        return prefactor * amplitude / self.growth_factor * self.compute_density_window(fractions)

    def compute_cmb_lensing_window(self) -> Array:
        """Return the window, (s,), of the CMB's lensing convergence."""
        assert self.cosmology.last_scattering_distance is not None
        _, source_cotangent = self._compute_sin_and_cot(self.cosmology.last_scattering_distance)
        return self._lensing_prefactor * (self._cotangent - source_cotangent)

    def integrate_window_products(self, left_windows: Array, right_windows: Array) -> Array:
        """Return each cell's integral of W_i W_j / (H r^2), (c, n, n), from two (n, s) arrays."""
        shape = -1, len(self.grid.cell_centers), self.grid.slices_per_cell
        left = (left_windows * self._sqrt_weights).reshape(shape).transpose(1, 0, 2)
        right = (right_windows * self._sqrt_weights).reshape(shape).transpose(1, 2, 0)
        return np.ascontiguousarray(left) @ np.ascontiguousarray(right)

    def compute_spectra(self, windows: Array, lens_count: int) -> Array:
        """Return the spectra, (l, n, n), of all pairs of `windows`, (n, s).

        The last `lens_count` windows are those of galaxy counts, which trace P_cb.
        """
        overlaps = self.integrate_window_products(windows, windows)
        lensing = slice(len(windows) - lens_count)
        galaxies = slice(len(windows) - lens_count, None)
        spectra = np.empty((self.k.shape[1], *overlaps.shape[1:]))
        for rows, columns, power in (
            (lensing, lensing, self.matter_power),
            (galaxies, lensing, self._cross_power),
            (galaxies, galaxies, self.cb_power),
        ):
            spectra[:, rows, columns] = np.tensordot(power, overlaps[:, rows, columns], (0, 0))
        spectra[:, lensing, galaxies] = spectra[:, galaxies, lensing].swapaxes(1, 2)
        return spectra
