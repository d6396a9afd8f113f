"""The triangle plot, which underlies the staircase figure and overlays."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.markers import TICKRIGHT, TICKUP
from matplotlib.patches import Patch, PathPatch
from matplotlib.path import Path
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox, Transform, offset_copy

from cobaya_dali.report.figures.contours import Contours
from cobaya_dali.report.summary.labels import get_figure_label
from cobaya_dali.report.summary.marginals import Marginal

POINTS_PER_INCH = 72

# The remaining constants are layout choices.
# An axis extends this many times as far from the mean as the 95% limits do.
AXIS_RANGE_FACTOR = 1.9
# The side of the grid is min(BASE_GRID_INCHES + INCHES_PER_PANEL * n, MAX_GRID_INCHES).
BASE_GRID_INCHES = 2.0
INCHES_PER_PANEL = 1.2
MAX_GRID_INCHES = 20.0
# The size of one character of a tick label.
DIGIT_WIDTH_INCHES = 0.085
DIGIT_HEIGHT_INCHES = 0.12
# The space for an axis label, and the gap between that and the tick labels.
AXIS_LABEL_INCHES = 0.35
GAP_INCHES = 0.12
# The height of a legend's line, and the width of a handle with its margins, in font sizes.
LEGEND_LINE_HEIGHT = 1.5
LEGEND_HANDLE_WIDTH = 5.0
# This top fraction of an axis has no tick, whose label would collide with the next panel's.
TICK_MARGIN = 0.13
# An axis is divided by a power of ten if its values are smaller, or its tick step larger.
MIN_UNSCALED_TICK = 1e-3
MAX_UNSCALED_STEP = 1e4
# The fraction by which the outer region's color is blended with white.
OUTER_LIGHTENING = 0.6
# The opacity of every filled layer but the first.
FILL_OPACITY = 0.7
# The z-order of outlines, which keeps them above the fills of all layers.
OUTLINE_ZORDER = 2.2


@dataclass(frozen=True)
class Layer:
    """The contours of one posterior, with their legend title and their style."""

    contours: Contours
    title: str
    color: str
    line_style: str = "-"
    line_width: float = 1.5
    is_filled: bool = False

    def create_legend_handle(self) -> Any:
        """Return the artist that represents this layer in a legend."""
        if self.is_filled:
            return Patch(color=self.color, label=self.title)
        return Line2D(
            [], [], color=self.color, ls=self.line_style, lw=self.line_width, label=self.title
        )

    def draw_panel(self, axes: Axes, x_name: str, y_name: str) -> None:
        """Draw the regions of two parameters, or the 1D density if the names are equal.

        Nothing is drawn if this posterior lacks either parameter.
        """
        if not {x_name, y_name} <= set(self.contours.names):
            return
        if x_name == y_name:
            values, density = self.contours.compute_density(x_name)
            axes.plot(values, density, color=self.color, ls=self.line_style, lw=self.line_width)
            return
        regions = self.contours.compute_regions(x_name, y_name)
        line_width = self.line_width
        if self.is_filled:
            inner_color = np.array(to_rgb(self.color))
            outer_color = inner_color + OUTER_LIGHTENING * (1 - inner_color)
            opacity = FILL_OPACITY if axes.patches else 1
            for region, color in zip(regions, (outer_color, inner_color)):
                axes.add_artist(PathPatch(region.area, facecolor=color, alpha=opacity, lw=0))
            regions = regions[:1]
            line_width = self.line_width / 2
        outlines = [region.outline for region in regions]
        draw_outlines(axes, outlines, self.color, self.line_style, line_width)


def draw_outlines(
    axes: Axes, paths: Sequence[Path], color: str, line_style: str, line_width: float
) -> None:
    """Draw `paths` as unfilled lines, above every fill."""
    path = Path.make_compound_path(*paths)
    axes.add_artist(
        PathPatch(path, fill=False, ec=color, ls=line_style, lw=line_width, zorder=OUTLINE_ZORDER)
    )


@dataclass(frozen=True)
class _AxisScale:
    """One parameter's axis: its limits, the label at each tick value, and the axis label."""

    limits: tuple[float, float]
    tick_labels: dict[float, str]
    label: str

    @classmethod
    def from_limits(cls, limits: tuple[float, float], symbol: str) -> _AxisScale:
        """Choose the ticks, and a power of ten by which to divide the math-mode `symbol`."""
        lower = limits[0]
        upper = limits[1] - TICK_MARGIN * (limits[1] - limits[0])
        ticks = np.asarray(MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(lower, upper))
        step = ticks[1] - ticks[0]
        ticks = ticks[(ticks >= lower) & (ticks <= upper)]
        magnitude = max(abs(lower), abs(upper))
        is_unscaled = magnitude > MIN_UNSCALED_TICK and step < MAX_UNSCALED_STEP
        exponent = 0 if is_unscaled else math.floor(math.log10(magnitude))
        # The factor 1.01 keeps a step of 0.1, rounded to 0.0999..., from adding a decimal.
        decimals = max(0, exponent - math.floor(math.log10(1.01 * step)))
        texts = [
            f"{tick / 10.0**exponent:z.{decimals}f}".replace("-", "\N{MINUS SIGN}")
            for tick in ticks
        ]
        label = rf"${symbol}\,/\,10^{{{exponent}}}$" if exponent else f"${symbol}$"
        return cls(limits, dict(zip(ticks.tolist(), texts)), label)

    @property
    def tick_label_inches(self) -> float:
        """The width of the longest tick label."""
        return DIGIT_WIDTH_INCHES * max(map(len, self.tick_labels.values()), default=0)


class TrianglePlot:
    """A square grid of panels, with `layers` drawn in order on and below the diagonal.

    The layout is computed in inches, since measuring every label takes as long as drawing it.

    Parameters
    ----------
    axis_ranges : mapping
        The (lower, upper) limits of each parameter's axis, in the order of the columns.
    labels : mapping
        The user's LaTeX labels, by name.
    top_margin, right_margin : float
        The space to reserve beside the grid, in inches.

    Attributes
    ----------
    grid_box : Bbox
        The extent of the grid, in figure coordinates.
    panels : dict
        The axes on and below the diagonal, by (row, column).
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        axis_ranges: Mapping[str, tuple[float, float]],
        labels: Mapping[str, str],
        top_margin: float = 0,
        right_margin: float = 0,
    ) -> None:
        names = list(axis_ranges)
        count = len(names)
        scales = [
            _AxisScale.from_limits(limits, get_figure_label(name, labels))
            for name, limits in axis_ranges.items()
        ]

        side = count * _compute_panel_inches(count)
        tick_width = max(scale.tick_label_inches for scale in scales)
        has_wide_ticks = tick_width + DIGIT_WIDTH_INCHES > TICK_MARGIN * side / count
        rotation = 45 if count > 1 and has_wide_ticks else 0
        y_tick_width = max((scale.tick_label_inches for scale in scales[1:]), default=0)
        y_label_offset = GAP_INCHES + y_tick_width
        x_label_offset = (
            GAP_INCHES + DIGIT_HEIGHT_INCHES + math.sin(math.radians(rotation)) * tick_width
        )
        left = y_label_offset + AXIS_LABEL_INCHES
        bottom = x_label_offset + AXIS_LABEL_INCHES
        width = left + side + max(right_margin, AXIS_LABEL_INCHES)
        height = bottom + side + top_margin + GAP_INCHES

        self.figure = Figure(figsize=(width, height))
        self.grid_box = Bbox.from_bounds(left / width, bottom / height, side / width, side / height)
        edges = dict(zip(("left", "bottom", "right", "top"), self.grid_box.extents))
        self._grid = self.figure.add_gridspec(count, count, wspace=0, hspace=0, **edges)
        self.panels: dict[tuple[int, int], Axes] = {}
        for column, row in combinations_with_replacement(range(count), 2):
            axes = self.add_panel(row, column, scales[column].limits, scales[row].limits)
            self.panels[row, column] = axes
            if row == column:
                axes.set_ylim(0, 1.1)
            for layer in layers:
                layer.draw_panel(axes, names[column], names[row])
            _draw_tick_marks(axes, scales[column], None if row == column else scales[row])
            if row == count - 1:
                _label_axis(axes.xaxis, scales[column], rotation)
                axes.xaxis.set_label_coords(0.5, 0, _offset_transform(axes, 0, -x_label_offset))
            if column == 0 and row > 0:
                _label_axis(axes.yaxis, scales[row], 0)
                axes.yaxis.set_label_coords(0, 0.5, _offset_transform(axes, -y_label_offset, 0))

    def add_panel(
        self, row: int, column: int, xlim: tuple[float, float], ylim: tuple[float, float]
    ) -> Axes:
        """Add axes with fixed limits and no ticks."""
        axes = self.figure.add_subplot(self._grid[row, column], xlim=xlim, ylim=ylim)
        axes.xaxis.set_visible(False)
        axes.yaxis.set_visible(False)
        # Without an explicit y, Matplotlib repositions the title at every draw, even if empty.
        axes.set_title("", y=1)
        return axes

    def add_legend(self, handles: Sequence[Any], **legend_options: Any) -> Legend:
        """Add a legend. Its entries are user text, and so are not parsed as mathematics."""
        texts = [handle.get_label() for handle in handles]
        legend = self.figure.legend(handles, texts, frameon=False, **legend_options)
        for text in legend.get_texts():
            text.set_parse_math(False)
        return legend


def compute_axis_range(
    marginals: Iterable[Marginal], bounds: Sequence[float | None]
) -> tuple[float, float]:
    """Return axis limits that show all `marginals` of one parameter, within its `bounds`."""
    extents = [
        marginal.mean + AXIS_RANGE_FACTOR * (limit - marginal.mean)
        for marginal in marginals
        for limit in (marginal.lower95, marginal.upper95)
    ]
    lower_bound, upper_bound = bounds
    return (
        min(extents) if lower_bound is None else max(min(extents), lower_bound),
        max(extents) if upper_bound is None else min(max(extents), upper_bound),
    )


def compute_legend_overhang(titles: Sequence[str], font_size: float, parameter_count: int) -> float:
    """Return the inches by which a legend must extend right of the grid to cover no panel.

    The legend lies in the upper right corner. `font_size` is in points.
    """
    font = FontProperties(size=font_size)
    font_inches = font_size / POINTS_PER_INCH
    panel_inches = _compute_panel_inches(parameter_count)
    text_widths = [
        text_to_path.get_text_width_height_descent(title, font, False)[0] for title in titles
    ]
    legend_width = max(text_widths) / POINTS_PER_INCH + LEGEND_HANDLE_WIDTH * font_inches
    legend_height = (LEGEND_LINE_HEIGHT * len(titles) + 1) * font_inches
    free_column_count = max(parameter_count - math.ceil(legend_height / panel_inches), 0)
    return max(legend_width - free_column_count * panel_inches, 0)


def _compute_panel_inches(parameter_count: int) -> float:
    """Return the side of one panel."""
    grid_inches = min(BASE_GRID_INCHES + INCHES_PER_PANEL * parameter_count, MAX_GRID_INCHES)
    return grid_inches / parameter_count


def _offset_transform(axes: Axes, x_inches: float, y_inches: float) -> Transform:
    """Return the axes coordinates shifted by a distance that does not scale with the figure."""
    return offset_copy(axes.transAxes, axes.get_figure(root=True), x_inches, y_inches)


def _draw_tick_marks(axes: Axes, x_scale: _AxisScale, y_scale: _AxisScale | None) -> None:
    """Draw the ticks as markers, which render far faster than Matplotlib's tick objects."""
    style: dict[str, Any] = {"color": "black", "ls": "", "ms": 3.5, "mew": 0.8, "zorder": 3}
    x_ticks = list(x_scale.tick_labels)
    transform = axes.get_xaxis_transform()
    axes.plot(x_ticks, np.zeros(len(x_ticks)), marker=TICKUP, transform=transform, **style)
    if y_scale is not None:
        y_ticks = list(y_scale.tick_labels)
        transform = axes.get_yaxis_transform()
        axes.plot(np.zeros(len(y_ticks)), y_ticks, marker=TICKRIGHT, transform=transform, **style)


def _label_axis(axis: Axis, scale: _AxisScale, rotation: float) -> None:
    """Show the axis label, and the tick labels rotated by `rotation` degrees."""
    axis.set_visible(True)
    axis.set_tick_params(length=0, labelsize=10, labelrotation=rotation)
    axis.set_ticks(list(scale.tick_labels), list(scale.tick_labels.values()))
    axis.set_label_text(scale.label, fontsize=13)
