"""The staircase figure of Ryan et al. (2022)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, PathPatch
from matplotlib.path import Path

from cobaya_dali.dali.slices import ONE_SIGMA_DELTA_CHI2, TWO_SIGMA_DELTA_CHI2, PosteriorSlice
from cobaya_dali.errors import InputError
from cobaya_dali.io.formats.samples_file import StoredPosteriors
from cobaya_dali.report.figures.contours import ContourRegion, Contours, build_contours
from cobaya_dali.report.figures.style import POSTERIOR_COLORS, POSTERIOR_LINE_STYLES
from cobaya_dali.report.figures.triangle import (
    AXIS_LABEL_INCHES,
    POINTS_PER_INCH,
    Layer,
    TrianglePlot,
    compute_axis_range,
    draw_outlines,
)
from cobaya_dali.report.summary.labels import get_figure_label, split_unit
from cobaya_dali.report.summary.parameter_selection import parse_parameter_names
from cobaya_dali.report.text.summary_view import SummaryView

# The style of the regions where a DALI slice is concave.
CONCAVE_STYLE: dict[str, Any] = {
    "facecolor": POSTERIOR_COLORS["concave"] + "30",
    "edgecolor": POSTERIOR_COLORS["concave"],
    "hatch": "...",
}
# The style of the line at a biased fit's true value.
TRUE_VALUE_STYLE: dict[str, Any] = {"color": "black", "linewidth": 0.9, "linestyle": "-."}
# An axis extends beyond a true value by this fraction of its range.
TRUE_VALUE_MARGIN = 0.06
# An axis includes the Fisher marginal unless that is this many times wider than the best one.
MAX_FISHER_WIDTH_RATIO = 2.5
# The height reserved above the grid for the legend and its title, in font sizes.
LEGEND_HEIGHT = 7.5
# The least half-width of a slice's panel, in sigma.
MIN_SLICE_HALF_WIDTH = 4.0
# A slice's panel is widened to show an onset of concavity up to this delta chi-square (6 sigma).
MAX_SHOWN_ONSET = 36


def draw_staircase_figure(
    view: SummaryView, posteriors: StoredPosteriors, parameters: Sequence[str] | None
) -> Figure:
    """Draw marginals below the diagonal, and slices through the expansion point above it.

    If `parameters` is None, the default parameters of `posteriors` are drawn.
    """
    contours = build_contours(posteriors)
    if not contours:
        raise InputError("This result was saved without samples, so it cannot be plotted.")
    names = posteriors.default_parameters
    if parameters is not None:
        names = parse_parameter_names(parameters, next(iter(contours.values())).names, "plots")
    contours.pop("fisher_bounded", None)
    if not set(names) <= set(posteriors.fisher.names):
        # Fisher has no ellipse for a parameter that it does not constrain.
        contours.pop("fisher", None)
    best_kind = view.verdict.best if view.verdict.best in contours else next(iter(contours))
    layers = _build_layers(view, contours, best_kind)

    bias_entries = view.summary.get("bias", {})
    true_values = {name: bias_entries.get(name, {}).get("true") for name in names}
    axis_ranges = {
        name: _compute_range(view, best_kind, name, posteriors.get_bounds(name), true_values[name])
        for name in names
    }
    font_size = min(9 + len(names) / 2, 18)
    top_margin = AXIS_LABEL_INCHES + LEGEND_HEIGHT * font_size / POINTS_PER_INCH
    plot = TrianglePlot(layers, axis_ranges, posteriors.labels, top_margin=top_margin)

    handles = [layer.create_legend_handle() for layer in layers]
    if any(value is not None for value in true_values.values()):
        handles.append(_draw_true_values(plot, list(true_values.values())))
    title = f"The Fisher forecast is {view.verdict.fisher}."
    if bias_entries:
        title = f"This fit is biased. {title}"
    concavity_flags = _draw_slices(plot, view, posteriors, names)
    if concavity_flags:
        title += "\nBelow the diagonal, marginals. Above it, slices of DALI and Fisher."
        if "dali" not in contours:
            color = POSTERIOR_COLORS["dali"]
            handles.append(
                Line2D([], [], color=color, ls=POSTERIOR_LINE_STYLES["dali"], label="DALI")
            )
    if any(concavity_flags):
        handles.append(Patch(label="DALI bends inwards", **CONCAVE_STYLE))
    legend_bottom = plot.grid_box.y1 + 0.3 / plot.figure.get_figheight()
    legend = plot.add_legend(
        handles,
        loc="lower center",
        bbox_to_anchor=(plot.grid_box.intervalx.mean(), legend_bottom),
        ncols=4 if len(names) > 2 else 2,
        title=title,
        fontsize=font_size,
        title_fontsize=font_size,
    )
    legend.get_title().set_multialignment("center")
    return plot.figure


def _build_layers(view: SummaryView, contours: dict[str, Contours], best_kind: str) -> list[Layer]:
    """Return the filled layer of `best_kind`, then the others. An untrusted DALI is drawn thin."""
    layers = []
    for kind in dict.fromkeys([best_kind, *contours]):
        is_thin = kind == "dali" and kind != best_kind and not view.verdict.dali_trusted
        layer = Layer(
            contours[kind],
            title=view.titles[kind],
            color=POSTERIOR_COLORS[kind],
            line_style=POSTERIOR_LINE_STYLES[kind],
            line_width=0.8 if is_thin else 1.5,
            is_filled=kind == best_kind,
        )
        layers.append(layer)
    return layers


def _compute_range(
    view: SummaryView,
    best_kind: str,
    name: str,
    bounds: Sequence[float | None],
    true_value: float | None,
) -> tuple[float, float]:
    """Return limits that show the best marginal, Fisher's if it is comparable, and `true_value`."""
    best_marginal = view.marginals[best_kind][name]
    fisher_marginal = view.marginals["fisher"].get(name)
    marginals = [best_marginal]
    if fisher_marginal and fisher_marginal.std < MAX_FISHER_WIDTH_RATIO * best_marginal.std:
        marginals.append(fisher_marginal)
    lower, upper = compute_axis_range(marginals, bounds)
    if true_value is None:
        return lower, upper
    margin = TRUE_VALUE_MARGIN * float(np.ptp([lower, upper, true_value]))
    return min(lower, true_value - margin), max(upper, true_value + margin)


def _draw_true_values(plot: TrianglePlot, true_values: Sequence[float | None]) -> Line2D:
    """Draw a line at each parameter value of the mock data, and return the legend handle."""
    for (row, column), axes in plot.panels.items():
        x = true_values[column]
        y = true_values[row]
        if x is not None:
            axes.axvline(x, **TRUE_VALUE_STYLE)
        if column < row and y is not None:
            axes.axhline(y, **TRUE_VALUE_STYLE)
    return Line2D([], [], label="True value", **TRUE_VALUE_STYLE)


def _draw_slices(
    plot: TrianglePlot, view: SummaryView, posteriors: StoredPosteriors, names: Sequence[str]
) -> list[bool]:
    """Draw the panels above the diagonal, and return whether each shows a concave region."""
    symbols = [f"${split_unit(get_figure_label(name, posteriors.labels))[0]}$" for name in names]
    concavity_flags = []
    for posterior_slice, entry in zip(posteriors.slices, view.summary["slices"]):
        pair = entry["parameters"]
        onset = entry["concave_from"]
        if not set(pair) <= set(names):
            continue
        row, column = sorted(names.index(name) for name in pair)
        half_width = MIN_SLICE_HALF_WIDTH
        if onset is not None and onset <= MAX_SHOWN_ONSET:
            half_width = max(half_width, 1.25 * np.sqrt(onset))
        limits = (-half_width, half_width)
        axes = plot.add_panel(row, column, limits, limits)
        is_concave = _draw_slice(axes, posterior_slice, onset, transpose=names[row] == pair[0])
        concavity_flags.append(is_concave)
        if row == 0:
            axes.set_title(symbols[column], fontsize=11, y=1)
        if column == len(names) - 1:
            style: dict[str, Any] = {"rotation": 90, "va": "center", "fontsize": 11}
            axes.annotate(symbols[row], (1, 0.5), (5, 0), axes.transAxes, "offset points", **style)
    return concavity_flags


def _draw_slice(
    axes: Axes, posterior_slice: PosteriorSlice, onset: float | None, *, transpose: bool
) -> bool:
    """Draw one slice, in sigma from its center, and return whether it shows a concave region.

    `onset` is the delta chi-square at which the slice becomes concave, if it does.
    """
    half_width = axes.get_xlim()[1]
    # A polar grid in whitened coordinates, which is densest at the center.
    angles = np.linspace(0, 2 * np.pi, 181)
    radii = half_width * np.linspace(0.001, 1, 80) ** 2 * 4
    delta_chi2, curvature = posterior_slice.evaluate_on_rays(angles, radii)
    unit_circle = np.array([np.cos(angles), np.sin(angles)])
    cholesky_factor = posterior_slice.cholesky_factor
    whitened_to_sigma = cholesky_factor / np.linalg.norm(cholesky_factor, axis=1, keepdims=True)
    if transpose:
        whitened_to_sigma = whitened_to_sigma[::-1]
    x, y = (whitened_to_sigma @ unit_circle)[:, :, None] * radii

    is_visible = np.maximum(np.abs(x), np.abs(y)) < half_width
    is_concave = bool((curvature[is_visible] < 0).any())
    if is_concave:
        concave_region = ContourRegion.from_grid(x, y, -curvature, 0)
        axes.add_artist(PathPatch(concave_region.area, lw=0, **CONCAVE_STYLE))

    # In whitened coordinates, Fisher's chi-square g.z + z.z has its minimum at z = -g / 2.
    fisher_minimum = -posterior_slice.coefficients[[1, 0], [0, 1]][:, None] / 2
    outlines: dict[str, list[Path]] = {"dali": [], "fisher": []}
    for threshold in (ONE_SIGMA_DELTA_CHI2, TWO_SIGMA_DELTA_CHI2):
        outlines["dali"].append(ContourRegion.from_grid(x, y, -delta_chi2, -threshold).outline)
        ellipse = whitened_to_sigma @ (fisher_minimum + np.sqrt(threshold) * unit_circle)
        outlines["fisher"].append(Path(ellipse.T))
    for kind, paths in outlines.items():
        draw_outlines(axes, paths, POSTERIOR_COLORS[kind], POSTERIOR_LINE_STYLES[kind], 1.5)

    if is_concave and onset is not None:
        note = f"from Δχ² = {onset:.3g}"
        box = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1}
        axes.text(
            0.5, 0.04, note, transform=axes.transAxes, ha="center", fontsize=7, bbox=box, zorder=3
        )
    axes.set_facecolor("#F5F5F5")
    for side in ("left", "bottom"):
        axes.spines[side].set_linewidth(2)
    return is_concave
