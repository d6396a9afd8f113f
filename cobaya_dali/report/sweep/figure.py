"""The figure of a sweep's errors and biases against the option that has the most values."""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from cobaya_dali.report.figures.style import VERDICT_MARKERS, get_curve_style
from cobaya_dali.report.summary.labels import get_figure_label, split_unit
from cobaya_dali.report.sweep.row import SweepRow, format_row_label
from cobaya_dali.report.text.option_values import format_option_value

# The number of panels in a row.
MAX_COLUMNS = 4
# The legend lists at most this many curves.
MAX_LEGEND_CURVES = 12
# If a structured value needs more characters than this, the ticks number the values instead.
MAX_TICK_LENGTH = 28
# The approximate number of characters that fit along a panel's x axis.
PANEL_WIDTH_CHARACTERS = 27


@dataclass(frozen=True)
class _Panel:
    """A plotted quantity: the function that reads it from a row, and whether it is a bias."""

    get_value: Callable[[SweepRow], float]
    is_bias: bool = False


def draw_sweep_figure(rows: Sequence[SweepRow], names: Sequence[str]) -> Figure:
    """Draw a panel for the error and any bias of each of `names`, and for any figure of merit.

    The x axis is the column with the most distinct values. Each combination of the other columns
    is one curve.
    """
    x_column = max(rows[0].values, key=lambda key: len({repr(row.values[key]) for row in rows}))
    x_label, positions = _compute_positions(x_column, [row.values[x_column] for row in rows])
    # Categories get explicit indices, so that they agree between panels with missing values.
    categories = list(dict.fromkeys(x for x in positions if isinstance(x, str)))
    if categories:
        positions = [categories.index(position) for position in positions]
    curves: dict[str, list[tuple[float, SweepRow]]] = {}
    for position, row in zip(positions, rows):
        other_values = {
            column: format_option_value(value)
            for column, value in row.values.items()
            if column != x_column
        }
        curves.setdefault(format_row_label(other_values), []).append((position, row))

    panels = _define_panels(rows, names)
    column_count = min(len(panels), MAX_COLUMNS) or 1
    row_count = math.ceil(len(panels) / column_count)
    size = (max(3.2 * column_count, 6), 2.6 * row_count + 0.9)
    figure = Figure(figsize=size, layout="constrained")
    curve_handles = []
    for panel_number, (y_label, panel) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(row_count, column_count, panel_number, ylabel=y_label)
        if categories:
            _set_category_ticks(axes, categories)
        curve_handles = [
            _draw_curve(axes, index, label, points, panel.get_value)
            for index, (label, points) in enumerate(curves.items())
        ]
        axes.set_xlabel(x_label, parse_math=False)
        if panel.is_bias:
            axes.axhline(0, color="0.7", lw=0.8, zorder=0)

    handles = [
        Line2D([], [], color="black", ls="", marker=marker, label=f"Fisher is {grade}")
        for grade, marker in VERDICT_MARKERS.items()
    ]
    if len(curves) > 1:
        handles += curve_handles[:MAX_LEGEND_CURVES]
    legend = figure.legend(handles=handles, loc="outside upper center", ncols=3, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _define_panels(rows: Sequence[SweepRow], names: Sequence[str]) -> dict[str, _Panel]:
    """Return the panels by y label. Errors are exact if any row's are, and otherwise Fisher's."""
    kind = "exact" if any(row.get_marginals("exact") for row in rows) else "fisher"
    labels: Mapping[str, str] = next((row.result.labels for row in rows if row.result), {})
    symbols = {name: split_unit(get_figure_label(name, labels)) for name in names}
    panels = {}
    for name, (symbol, unit) in symbols.items():
        get_std = partial(SweepRow.get_statistic, kind=kind, name=name)
        panels[rf"{kind.title()} $\sigma({symbol}){unit}$"] = _Panel(get_std)
    if any(row.get_entry("figure_of_merit") for row in rows):
        get_merit = partial(SweepRow.get_figure_of_merit, kind=kind)
        panels[f"{kind.title()} figure of merit"] = _Panel(get_merit)
    for name, (symbol, _) in symbols.items():
        if any(name in row.bias for row in rows):
            get_bias = partial(SweepRow.get_shift_in_sigma, name=name)
            panels[rf"Bias of ${symbol}$ [$\sigma$]"] = _Panel(get_bias, is_bias=True)
    return panels


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _compute_positions(column: str, values: list[Any]) -> tuple[str, list[Any]]:
    """Return the x label, and a number or a category name for each of a column's `values`."""
    if all(map(_is_number, values)):
        return column, values
    # Sequences that differ in only one numeric element are plotted against that element.
    if all(isinstance(value, list | tuple) and len(value) == len(values[0]) for value in values):
        varying_indices = [
            index
            for index, elements in enumerate(zip(*values))
            if len(set(map(repr, elements))) > 1
        ]
        if len(varying_indices) == 1:
            index = varying_indices[0]
            elements = [value[index] for value in values]
            if all(map(_is_number, elements)):
                is_range = len(values[0]) == 2
                qualifier = ("from", "up to")[index] if is_range else f"entry {index + 1}"
                return f"{column}, {qualifier}", elements
    texts = [format_option_value(value) or "none" for value in values]
    are_strings = all(isinstance(value, str) for value in values)
    if max(map(len, texts)) > MAX_TICK_LENGTH and not are_strings:
        distinct_texts = list(dict.fromkeys(texts))
        texts = [f"choice {distinct_texts.index(text) + 1}" for text in texts]
    return column, [text.replace("$", r"\$") for text in texts]


def _set_category_ticks(axes: Axes, categories: Sequence[str]) -> None:
    """Label the ticks with wrapped `categories`, or rotated ones if those would overlap."""
    max_width = PANEL_WIDTH_CHARACTERS // len(categories)
    labels = [textwrap.fill(text, max(max_width, 1), break_long_words=False) for text in categories]
    if max(len(line) for label in labels for line in label.splitlines()) <= max_width:
        axes.set_xticks(range(len(labels)), labels)
    else:
        axes.set_xticks(range(len(labels)), categories, rotation=35, ha="right")
    axes.set_xlim(-0.5, len(labels) - 0.5)


def _draw_curve(
    axes: Axes,
    index: int,
    label: str,
    points: list[tuple[float, SweepRow]],
    get_value: Callable[[SweepRow], float],
) -> Line2D:
    """Draw a line through (x position, row) `points`, with a marker for each row's verdict."""
    points = sorted(points, key=lambda point: point[0])
    positions = [position for position, _ in points]
    values = [get_value(row) for _, row in points]
    style = get_curve_style(index)
    for (position, row), value in zip(points, values):
        marker = VERDICT_MARKERS[row.verdict.fisher]
        axes.plot([position], [value], marker, color=style["color"], ms=6)
    return axes.plot(positions, values, lw=1, label=label, **style)[0]
