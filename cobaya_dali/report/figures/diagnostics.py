"""Diagnostic plots: the CMB spectra behind a forecast, and its sensitivity to step sizes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cobaya_dali import options
from cobaya_dali.derivatives.expansion import TaylorExpansion
from cobaya_dali.numerics.arrays import Array, invert_fisher_matrix
from cobaya_dali.physics.cmb.lensed_likelihood import LensedSpectra
from cobaya_dali.physics.cmb.spectra import CORRELATED_SPECTRA, CMBSpectra
from cobaya_dali.problem.problem import LikelihoodTerm
from cobaya_dali.report.figures.style import COLOR_CYCLE, get_curve_style
from cobaya_dali.report.summary.labels import get_figure_label, split_unit

_SPECTRUM_SYMBOLS = {"tt": "TT", "te": "TE", "ee": "EE", "bb": "BB", "pp": r"\phi\phi"}


@dataclass(frozen=True, repr=False)
class Spectra:
    """The fiducial spectra of a MockCMB likelihood, with their noise and derivatives.

    Each array is C_l from l = 0, in uK^2 except for the dimensionless lensing potential.

    Attributes
    ----------
    signal, noise : dict
        By spectrum, such as 'tt'.
    derivatives : dict
        By parameter, and then by spectrum.
    ell_ranges : mapping
        The first and last multipole of each spectrum in the likelihood.
    """

    signal: dict[str, Array]
    noise: dict[str, Array]
    derivatives: dict[str, dict[str, Array]]
    ell_ranges: Mapping[str, tuple[int, int]]
    fsky: float
    labels: Mapping[str, str]

    @classmethod
    def from_term(
        cls,
        expansion: TaylorExpansion,
        term: LikelihoodTerm,
        names: Sequence[str],
        labels: Mapping[str, str],
    ) -> Spectra:
        """Extract the spectra of a MockCMB's `term`. `names` are the sampled parameters."""
        measurement = term.measurement
        observables = expansion.central_values[term.columns]
        gradients = expansion.derivatives[: len(names), term.columns]
        if isinstance(measurement, LensedSpectra):
            difference = measurement.delens_difference(observables - measurement.data)
            observables = measurement.gaussian_spectra.data + difference
            gradients = measurement.delens_difference(gradients)
            measurement = measurement.gaussian_spectra
        assert isinstance(measurement, CMBSpectra)
        lmax = measurement.layout.lmax
        spectrum_names = list(measurement.ell_ranges)
        if measurement.ell_ranges.keys() & CORRELATED_SPECTRA:
            spectrum_names += CORRELATED_SPECTRA

        def split_by_spectrum(vector: Array) -> dict[str, Array]:
            return {name: measurement.get_signal(vector, name, 0, lmax) for name in spectrum_names}

        return cls(
            signal=split_by_spectrum(observables),
            noise={"te": np.zeros(lmax + 1), **measurement.noise},
            derivatives=dict(zip(names, map(split_by_spectrum, gradients))),
            ell_ranges=measurement.ell_ranges,
            fsky=measurement.fsky,
            labels=labels,
        )

    def compute_variance(self, name: str) -> Array:
        """Return the variance of the estimate of the spectrum `name` at each multipole.

        For XY it is (C_XX C_YY + C_XY^2) / ((2l + 1) fsky), where each C includes the noise.
        """
        total = {spectrum: self.signal[spectrum] + self.noise[spectrum] for spectrum in self.signal}
        first_auto, second_auto = _get_auto_spectra(name)
        mode_counts = self.fsky * (2 * np.arange(len(total[name])) + 1)
        return (total[first_auto] * total[second_auto] + total[name] ** 2) / mode_counts

    def plot_derivatives(self) -> Figure:
        """Plot (dC/dp) / C for each spectrum and parameter. TE is divided by sqrt(TT EE)."""
        row_count = len(self.derivatives)
        column_count = len(self.ell_ranges)
        size = (3.4 * column_count + 0.5, 1.7 * row_count + 0.6)
        figure = Figure(figsize=size, layout="constrained")
        grid = figure.subplots(row_count, column_count, sharex="col", squeeze=False)
        for panels, (name, (lmin, lmax)) in zip(grid.T, self.ell_ranges.items()):
            ell = np.arange(lmin, lmax + 1)
            first_auto, second_auto = _get_auto_spectra(name)
            scale = np.sqrt(self.signal[first_auto][ell] * self.signal[second_auto][ell])
            scale = np.where(scale > 0, scale, np.nan)
            for axes, derivatives in zip(panels, self.derivatives.values()):
                axes.plot(ell, derivatives[name][ell] / scale, color=COLOR_CYCLE[0], lw=1)
            panels[0].set_title(f"${_SPECTRUM_SYMBOLS[name]}$")
            panels[-1].set_xlabel(r"$\ell$")
        for axes, parameter in zip(grid[:, 0], self.derivatives):
            symbol, _ = split_unit(get_figure_label(parameter, self.labels))
            axes.set_ylabel(rf"$C_\ell^{{-1}}\,\partial C_\ell / \partial {{{symbol}}}$")
        return figure

    def plot_noise(self, bin_width: int = 100) -> Figure:
        """Plot the signal and noise, with error bars for bins of `bin_width` multipoles."""
        bin_width = options.parse_integer(bin_width, "bin_width", minimum=1)
        figure = Figure(figsize=(4 * len(self.ell_ranges), 3.4), layout="constrained")
        panels = figure.subplots(1, len(self.ell_ranges), squeeze=False)[0]
        for axes, name in zip(panels, self.ell_ranges):
            self._draw_noise_panel(axes, name, bin_width)
        panels[0].legend(frameon=False)
        return figure

    def _draw_noise_panel(self, axes: Axes, name: str, bin_width: int) -> None:
        lmin, lmax = self.ell_ranges[name]
        ell = np.arange(lmin, lmax + 1)
        is_lensing = name == "pp"
        factor = (ell * (ell + 1.0)) ** (2 if is_lensing else 1) / (2 * np.pi)
        signal = factor * self.signal[name][ell]
        bin_starts = np.arange(0, len(ell), bin_width)
        bin_sizes = np.diff(bin_starts, append=len(ell))

        def average_in_bins(values: Array) -> Array:
            return np.add.reduceat(values, bin_starts) / bin_sizes

        axes.plot(ell, signal, lw=1, label="Signal", **get_curve_style(0))
        if name != "te" and signal.max() > 0:
            axes.set_yscale("log")
        signal_limits = axes.get_ylim()
        if self.noise[name][ell].any():
            axes.plot(ell, factor * self.noise[name][ell], label="Noise", **get_curve_style(1))
        mean_variances = average_in_bins(factor**2 * self.compute_variance(name)[ell])
        axes.errorbar(
            average_in_bins(ell),
            average_in_bins(signal),
            np.sqrt(mean_variances / bin_sizes),
            fmt=".k",
            ms=3,
            lw=1,
            label="Binned",
        )
        prefactor = r"[\ell(\ell+1)]^2" if is_lensing else r"\ell(\ell+1)"
        unit = "" if is_lensing else r" [$\mu$K$^2$]"
        axes.set(
            xlabel=r"$\ell$",
            ylabel=rf"${prefactor} C_\ell^{{{_SPECTRUM_SYMBOLS[name]}}} / 2\pi${unit}",
            ylim=signal_limits,
        )


def _get_auto_spectra(name: str) -> tuple[str, str]:
    """Return the auto-spectra of a spectrum's two fields, such as ('tt', 'ee') for 'te'."""
    return 2 * name[0], 2 * name[1]


def draw_step_figure(
    compute_fisher: Callable[[Array], Array],
    names: Sequence[str],
    steps: Array,
    factors: Sequence[float],
    labels: Mapping[str, str],
) -> Figure:
    """Plot the relative change of each Fisher error when all `steps`, (n,), are scaled.

    `compute_fisher` returns the Fisher matrix, (n, n), for given finite-difference steps.
    """
    factors = sorted(options.parse_number(factor, "factors", above=0) for factor in factors)
    matrices = [compute_fisher(factor * steps) for factor in (1, *factors)]
    baseline_errors, *errors = (
        np.sqrt(np.diag(invert_fisher_matrix(matrix, names))) for matrix in matrices
    )
    relative_changes = errors / baseline_errors - 1
    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.add_subplot(
        xscale="log", xlabel="Factor on every step", ylabel="Change in Fisher error [%]"
    )
    for index, (name, changes) in enumerate(zip(names, relative_changes.T)):
        symbol, _ = split_unit(get_figure_label(name, labels))
        axes.plot(factors, 100 * changes, marker="o", label=f"${symbol}$", **get_curve_style(index))
    axes.set_xticks(factors, [f"{factor:g}" for factor in factors])
    axes.minorticks_off()
    figure.legend(loc="outside right center", frameon=False)
    return figure
