"""The figure of the signal, noise and foreground spectra of mock experiments."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from cobaya_dali.io.formats.curves_file import Curves
from cobaya_dali.report.figures.style import COLOR_CYCLE

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The labels of the x and y axes, for each spectrum.
AXIS_LABELS = {
    "tt": (r"$\ell$", r"$D_\ell^{TT}$ [$\mu$K$^2$]"),
    "ee": (r"$\ell$", r"$D_\ell^{EE}$ [$\mu$K$^2$]"),
    "bb": (r"$\ell$", r"$D_\ell^{BB}$ [$\mu$K$^2$]"),
    "pp": ("$L$", r"CMB lensing, $C_L^{\kappa\kappa}$"),
    "shear": (r"$\ell$", r"Shear, $C_\ell$"),
    "clustering": (r"$\ell$", r"Galaxy clustering, $C_\ell$"),
    "galaxy_power": ("$k$ [1/Mpc]", "Galaxy monopole, $P(k)$ [Mpc$^3$]"),
}
# The legend label and line style of each kind of curve.
CURVE_STYLES: dict[str, dict[str, Any]] = {
    "signal": {"label": "Signal", "linestyle": "-", "linewidth": 1.0},
    "noise": {"label": "Noise", "linestyle": "--"},
    "foregrounds": {"label": "Foregrounds in the deepest channel", "linestyle": ":"},
    "cleaned_noise": {"label": "Noise and foregrounds after cleaning", "linestyle": "-."},
}
# Beams make the noise diverge, so a panel extends only this factor above the largest signal.
UPPER_RANGE_FACTOR = 10
# A panel extends at most this factor below the smallest positive signal.
LOWER_RANGE_FACTOR = 3000


@dataclass(frozen=True)
class ExperimentPart:
    """One sky patch or survey, with its resolved `settings` as JSON values, and its spectra."""

    title: str
    settings: dict[str, Any]
    curves: list[Curves]


def draw_experiment_figure(curve_sets: Sequence[Curves]) -> Figure:
    """Draw one panel for each spectrum, with one color for each sky patch or survey."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    spectrum_names = [
        name for name in AXIS_LABELS if any(curves.spectrum == name for curves in curve_sets)
    ]
    kinds = [kind for kind in CURVE_STYLES if any(kind in curves.values for curves in curve_sets)]
    parts = list(dict.fromkeys(curves.part for curves in curve_sets))
    palette: Any = COLOR_CYCLE
    if len(parts) > len(COLOR_CYCLE):
        palette = colormaps["turbo"](np.linspace(0, 1, len(parts)))
    colors = dict(zip(parts, palette))

    column_count = min(len(spectrum_names), 2)
    row_count = math.ceil(len(spectrum_names) / column_count)
    legend_row_count = math.ceil((len(parts) + len(kinds)) / 2)
    size = (max(4.6 * column_count, 7), 3.2 * row_count + 0.25 * legend_row_count + 0.2)
    figure = Figure(figsize=size, layout="constrained")
    for panel_number, name in enumerate(spectrum_names, start=1):
        xlabel, ylabel = AXIS_LABELS[name]
        axes = figure.add_subplot(
            row_count, column_count, panel_number, xlabel=xlabel, ylabel=ylabel
        )
        _draw_panel(axes, [curves for curves in curve_sets if curves.spectrum == name], colors)

    handles = [Line2D([], [], color="black", **CURVE_STYLES[kind]) for kind in kinds]
    handles += [Line2D([], [], color=colors[part], linewidth=4) for part in parts]
    titles = [CURVE_STYLES[kind]["label"] for kind in kinds] + parts
    legend = figure.legend(handles, titles, loc="outside lower center", ncols=2, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _draw_panel(axes: Axes, curve_sets: Sequence[Curves], colors: dict[str, Any]) -> None:
    for curves in curve_sets:
        for kind, values in curves.values.items():
            positive_values = np.where(values > 0, values, np.nan)
            axes.loglog(
                curves.scale, positive_values, color=colors[curves.part], **CURVE_STYLES[kind]
            )
    signal = np.concatenate([curves.values["signal"] for curves in curve_sets])
    noise = np.concatenate([curves.values["noise"] for curves in curve_sets])
    positive_signal = signal[signal > 0]
    if len(positive_signal):
        smallest_value = np.concatenate([positive_signal, noise[noise > 0]]).min()
        bottom = max(smallest_value / 2, positive_signal.min() / LOWER_RANGE_FACTOR)
        top = max(UPPER_RANGE_FACTOR * signal.max(), 10 * noise.min())
        axes.set_ylim(bottom, top)
