"""Comparison of several results in one triangle plot and one table."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cobaya_dali import options
from cobaya_dali.errors import InputError
from cobaya_dali.io.atomic import write_text
from cobaya_dali.io.output_paths import (
    OVERLAY_SUFFIX_PATTERN,
    get_output_path,
    require_no_other_outputs,
    stage_outputs,
)
from cobaya_dali.report.figures.saving import save_figure
from cobaya_dali.report.figures.style import get_curve_style
from cobaya_dali.report.loading import load_result
from cobaya_dali.report.result import Result
from cobaya_dali.report.summary.figure_of_merit import (
    compute_figure_of_merit,
    format_figure_of_merit,
    parse_merit_pair,
)
from cobaya_dali.report.summary.parameter_selection import parse_parameter_names
from cobaya_dali.report.text.constraints import LATEX, TEXT, Notation
from cobaya_dali.report.text.tables import (
    TextTable,
    build_comparison_table,
    format_latex_table,
    format_text_table,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from cobaya_dali.report.figures.triangle import Layer

# With more results than this, filled contours would hide one another, so outlines are drawn.
MAX_FILLED_LAYERS = 4


def overlay(
    results: Mapping[str, Any], parameters: Sequence[str] | None = None, figure_of_merit: Any = None
) -> Overlay:
    """Compare the best posteriors of several results.

    Parameters
    ----------
    results : mapping
        From each label to a `Result` or its output prefix, such as a sweep's `results`.
    parameters : list, optional
        By default the figure has up to 8 that the results share, and the table has all.
    figure_of_merit : pair, optional
        By default the pair stored in the results, or else the two dark energy parameters.
    """
    sources = options.parse_mapping(results, None, "overlay")
    if not sources:
        raise InputError("overlay needs at least one result.")
    loaded_results = {
        str(label): source if isinstance(source, Result) else load_result(source)
        for label, source in sources.items()
    }
    return Overlay(loaded_results, parameters, figure_of_merit)


class Overlay:
    """The best posteriors of several results. See `overlay` for the arguments.

    The title of a posterior is its label, followed by its kind unless that is 'exact'.
    """

    def __init__(
        self,
        results: Mapping[str, Result],
        parameters: Sequence[str] | None,
        merit_pair: Any = None,
    ) -> None:
        self._results: dict[str, Result] = {}
        self._labels: dict[str, str] = {}
        for label, result in results.items():
            self._results[_format_title(label, result)] = result
            self._labels = dict(result.labels) | self._labels
        self._marginals = {
            title: result.marginals[result.verdict.best] for title, result in self._results.items()
        }
        self._all_names = list(
            dict.fromkeys(name for marginals in self._marginals.values() for name in marginals)
        )
        self._selected_names = None
        if parameters is not None:
            self._selected_names = parse_parameter_names(parameters, self._all_names, "parameters")
        if merit_pair is None:
            stored_pairs = (_get_stored_merit_pair(result) for result in results.values())
            merit_pair = next(filter(None, stored_pairs), None)
        self._merit_pair = parse_merit_pair(merit_pair, self._all_names, self._all_names)

    @property
    def figures_of_merit(self) -> dict[str, float | None]:
        """The figure of merit of each posterior. It is empty if no parameter pair is defined."""
        if not self._merit_pair:
            return {}
        merits = {}
        for title, result in self._results.items():
            best_kind = result.verdict.best
            # Prefer the stored value, since a sweep thins the samples after computing it.
            if _get_stored_merit_pair(result) == self._merit_pair:
                merits[title] = result.summary_view.summary["figure_of_merit"][best_kind]
            else:
                merits[title] = compute_figure_of_merit(result.samples, best_kind, self._merit_pair)
        return merits

    def to_latex(self) -> str:
        """Return the table of limits as a LaTeX tabular."""
        return format_latex_table(self._build_table(LATEX), self._labels, self._all_names)

    def plot(self) -> Figure:
        """Draw the triangle plot, with narrower posteriors on top."""
        from cobaya_dali.report.figures.triangle import TrianglePlot, compute_legend_overhang

        layers = self._build_layers()
        names = self._select_plotted_names(layers)
        axis_ranges = {name: self._compute_range(name, layers) for name in names}
        mean_log_widths = []
        for marginals in self._marginals.values():
            log_widths = [
                np.log(marginals[name].std / np.ptp(axis_ranges[name]))
                for name in names
                if name in marginals
            ]
            mean_log_widths.append(np.mean(log_widths or [0]))
        ordered_layers = [layers[index] for index in np.argsort(mean_log_widths)[::-1]]

        font_size = min(10 + len(names), 20)
        overhang = compute_legend_overhang(list(self._results), font_size, len(names))
        plot = TrianglePlot(ordered_layers, axis_ranges, self._labels, right_margin=overhang)
        corner = (plot.grid_box.x1 + overhang / plot.figure.get_figwidth(), plot.grid_box.y1)
        handles = [layer.create_legend_handle() for layer in layers]
        plot.add_legend(handles, loc="upper right", bbox_to_anchor=corner, fontsize=font_size)
        return plot.figure

    def save(self, prefix: str | Path) -> None:
        """Write PREFIX.triangle.pdf, .triangle.png and .table.tex."""
        require_no_other_outputs(prefix, OVERLAY_SUFFIX_PATTERN)
        with stage_outputs(prefix, OVERLAY_SUFFIX_PATTERN) as staging_prefix:
            write_text(get_output_path(staging_prefix, "table.tex"), self.to_latex())
            save_figure(self.plot(), get_output_path(staging_prefix, "triangle"))

    def __repr__(self) -> str:
        return format_text_table(self._build_table(TEXT))

    def _build_table(self, notation: Notation) -> TextTable:
        table = build_comparison_table(self._marginals, self._selected_names, notation)
        merits = self.figures_of_merit.values()
        if any(merits):
            title = f"Figure of merit ({', '.join(self._merit_pair or ())})"
            table.append([title, *map(format_figure_of_merit, merits)])
        return table

    def _build_layers(self) -> list[Layer]:
        """Return a layer for the best posterior of each result, in order."""
        from cobaya_dali.report.figures.contours import build_contours
        from cobaya_dali.report.figures.triangle import Layer

        is_filled = len(self._results) <= MAX_FILLED_LAYERS
        layers = []
        for index, (title, result) in enumerate(self._results.items()):
            contours = build_contours(result.samples).get(result.verdict.best)
            if contours is None:
                raise InputError(f"{title} was saved without samples, so it cannot be plotted.")
            style = get_curve_style(index)
            line_style = "-" if is_filled else style["linestyle"]
            layers.append(Layer(contours, title, style["color"], line_style, is_filled=is_filled))
        return layers

    def _select_plotted_names(self, layers: Sequence[Layer]) -> list[str]:
        """Return the selected parameters that any layer has, or the defaults that all share."""
        default_lists = [result.samples.default_parameters for result in self._results.values()]
        shared_defaults = [
            name
            for name in dict.fromkeys(name for defaults in default_lists for name in defaults)
            if all(name in layer.contours.names for layer in layers)
        ]
        candidates = self._selected_names or shared_defaults[: max(map(len, default_lists))]
        names = [
            name for name in candidates if any(name in layer.contours.names for layer in layers)
        ]
        if not names:
            raise InputError(
                "The results share no parameter that varies. List those to plot in `parameters`."
            )
        return names

    def _compute_range(self, name: str, layers: Sequence[Layer]) -> tuple[float, float]:
        """Return axis limits for the parameter `name` that cover every layer that has it."""
        from cobaya_dali.report.figures.triangle import compute_axis_range

        ranges = [
            compute_axis_range([self._marginals[title][name]], result.samples.get_bounds(name))
            for (title, result), layer in zip(self._results.items(), layers)
            if name in layer.contours.names
        ]
        return min(lower for lower, _ in ranges), max(upper for _, upper in ranges)


def _format_title(label: str, result: Result) -> str:
    best_kind = result.verdict.best
    # Flatten the title's parentheses: "DALI (not checked)" becomes "DALI, not checked".
    qualifier = result.summary_view.titles[best_kind].replace(" (", ", ").rstrip(")")
    return label if best_kind == "exact" else f"{label} ({qualifier})"


def _get_stored_merit_pair(result: Result) -> list[str] | None:
    return result.summary_view.summary.get("figure_of_merit_parameters")
