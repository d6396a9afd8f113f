"""The user-facing result of a sweep, and its output files."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cobaya_dali.io.atomic import write_text
from cobaya_dali.io.csv_files import write_csv
from cobaya_dali.io.formats.curves_file import Curves
from cobaya_dali.io.output_paths import (
    SWEEP_SUFFIX_PATTERN,
    get_output_path,
    require_no_other_outputs,
    stage_outputs,
)
from cobaya_dali.report.figures.experiment import draw_experiment_figure
from cobaya_dali.report.figures.profiles import draw_profile_figure
from cobaya_dali.report.figures.saving import save_figure
from cobaya_dali.report.output_errors import log_output_errors
from cobaya_dali.report.overlay import Overlay
from cobaya_dali.report.result import Result
from cobaya_dali.report.summary.parameter_selection import parse_parameter_names, parse_plots_option
from cobaya_dali.report.sweep.row import MODEL_COLUMN, SweepRow
from cobaya_dali.report.sweep.tables import (
    build_sweep_bias_table,
    build_sweep_records,
    build_sweep_table,
)
from cobaya_dali.report.text.constraints import HTML, LATEX, TEXT
from cobaya_dali.report.text.markup import (
    TextRenderer,
    create_label_renderer,
    render_banner,
    render_headed_list,
    render_image,
    render_paragraph,
    render_section,
    render_table,
)
from cobaya_dali.report.text.option_values import describe_unmodeled_effects
from cobaya_dali.report.text.page import render_page
from cobaya_dali.report.text.tables import format_latex_table, format_text_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# These limits are chosen for legibility. The CSV file has every parameter.
# The default number of parameters in the sweep figure.
MAX_FIGURE_PARAMETERS = 12
# The number of parameters in a table of limits.
MAX_TABLE_PARAMETERS = 4
# The number of parameters in a table of biases, whose cells are shorter.
MAX_BIAS_PARAMETERS = 2 * MAX_TABLE_PARAMETERS
# The default number of parameters in the triangle plot that compares models.
MAX_TRIANGLE_PARAMETERS = 6
# The number of rows in one triangle plot.
MAX_OVERLAID_ROWS = 6


@dataclass(frozen=True, repr=False)
class SweepResult:
    """The forecasts of a sweep, with one row for each model and configuration.

    `theory_calls` is the total number of new theory calls over all rows.
    """

    rows: list[SweepRow]
    provenance: Mapping[str, Any]
    theory_calls: int

    def __repr__(self) -> str:
        return self.format_text(plots=True)

    @property
    def results(self) -> dict[str, Result]:
        """The result of each successful row, by label, in the form that `overlay` takes."""
        return {row.label: row.result for row in self.rows if row.result}

    @property
    def parameters(self) -> list[str]:
        """The parameter names of all rows: for each row the sampled ones, then the derived."""
        names = (name for row in self.rows for name in row.get_marginals("fisher"))
        return list(dict.fromkeys(names))

    def records(self) -> list[dict[str, Any]]:
        """Return the rows of the CSV file, in a form that `pandas.DataFrame` accepts."""
        return build_sweep_records(self.rows, self.parameters)

    def plot(self, parameters: Sequence[str] | None = None) -> Figure:
        """Plot each parameter's error, and any bias, against the option with the most values."""
        from cobaya_dali.report.sweep.figure import draw_sweep_figure

        if parameters is None:
            names = self._rank_parameters()[:MAX_FIGURE_PARAMETERS]
        else:
            names = parse_parameter_names(parameters, self.parameters, "plots")
        return draw_sweep_figure(self.rows, names)

    def save(self, prefix: str | Path, plots: bool | Sequence[str] = True) -> None:
        """Write the CSV file, the figures, the table, the page and each row's result.

        `plots` is False for no figures, or a list of the parameters to show.
        """
        require_no_other_outputs(prefix, SWEEP_SUFFIX_PATTERN)
        plots = parse_plots_option(plots, self.parameters)
        with stage_outputs(prefix, SWEEP_SUFFIX_PATTERN) as staging_prefix:
            self.write_files(staging_prefix, plots)

    def write_files(self, prefix: str, plots: bool | Sequence[str]) -> None:
        """Write the files of `save` directly, with no staging and no check for existing files."""
        records = self.records()
        csv_rows = [list(records[0]), *(list(record.values()) for record in records)]
        write_csv(csv_rows, get_output_path(prefix, "sweep.csv"))
        names = self._get_requested_names(plots)
        images = self._write_figures(prefix, names) if plots else {}
        with log_output_errors("table"):
            write_text(get_output_path(prefix, "table.tex"), self._format_latex(names))
        with log_output_errors("page"):
            page = self._render_page(Path(prefix).name, names or self._rank_parameters(), images)
            write_text(get_output_path(prefix, "report.html"), page)
        row_suffixes = {}
        for number, row in enumerate(self.rows, start=1):
            if row.result:
                row_suffixes[row.label] = f"row{number}"
                row.result.write_data_files(get_output_path(prefix, row_suffixes[row.label]))
        index = {
            "theory_calls": self.theory_calls,
            "rows": row_suffixes,
            "provenance": self.provenance,
        }
        write_text(get_output_path(prefix, "sweep.json"), json.dumps(index, indent=2) + "\n")

    def format_text(self, plots: bool | Sequence[str]) -> str:
        """Return the tables for the log. If `plots` is a list, it selects the parameters."""
        names = self._get_requested_names(plots) or self._rank_parameters()
        is_transposed = self._has_column_per_row
        shown_names = self.parameters if is_transposed else names[:MAX_TABLE_PARAMETERS]
        table, footnotes = build_sweep_table(self.rows, shown_names, TEXT)
        if is_transposed:
            table = [list(column) for column in zip(*table)]
        paragraphs = [
            format_text_table(table),
            "\n".join(footnotes),
            self._format_caption(shown_names),
        ]
        for label, result in self.results.items():
            profile_table = result.summary_view.build_profile_table()
            if profile_table:
                paragraphs.append(f"{label}:\n{format_text_table(profile_table)}")
        bias_table = build_sweep_bias_table(self.rows, names[:MAX_BIAS_PARAMETERS])
        paragraphs.append(format_text_table(bias_table))
        paragraphs.append(f"{self.theory_calls} new theory calls for {len(self.rows)} forecasts.")
        return "\n\n".join(filter(None, paragraphs))

    @property
    def _has_models(self) -> bool:
        return MODEL_COLUMN in self.rows[0].values

    @property
    def _has_column_per_row(self) -> bool:
        """Whether tables list the forecasts as columns: for a few rows of a single model."""
        return bool(self._select_overlaid_results()) and not self._has_models

    @property
    def _labels(self) -> dict[str, str]:
        return {
            name: label for result in self.results.values() for name, label in result.labels.items()
        }

    def _find_model_specific_parameters(self) -> list[str]:
        """Return the parameters that some models sample and others do not, on the same data."""
        sampled_by_data: dict[str, list[set[str]]] = {}
        for row in self.rows:
            if row.result:
                sampled_by_data.setdefault(row.data_label, []).append(set(row.result.parameters))
        specific_names: set[str] = set()
        for name_sets in sampled_by_data.values():
            specific_names |= set.union(*name_sets) - set.intersection(*name_sets)
        return [name for name in self.parameters if name in specific_names]

    def _rank_parameters(self) -> list[str]:
        """Order the parameters for a short table, starting with those that distinguish models."""
        results = self.results.values()
        sampled = list(dict.fromkeys(name for result in results for name in result.parameters))
        derived = [name for name in self.parameters if name not in sampled]
        defaults = [name for result in results for name in result.samples.default_parameters]
        leading = self._find_model_specific_parameters() + derived if self._has_models else []
        return list(dict.fromkeys([*leading, *defaults, *derived, *sampled]))

    def _get_requested_names(self, plots: bool | Sequence[str]) -> list[str] | None:
        """Return the parameters in `plots` that some row's result has, or None if there is none."""
        if isinstance(plots, bool):
            return None
        return [name for name in plots if name in self.parameters] or None

    def _select_overlaid_results(self) -> dict[str, Result]:
        """Return the results for the triangle plot: all, or the largest model's, or else none."""
        results = self.results
        if self._has_models and len(results) > MAX_OVERLAID_ROWS:
            pairs = [(row, row.result) for row in self.rows if row.result]
            largest_row, _ = max(pairs, key=lambda pair: len(pair[1].parameters))
            model = largest_row.values[MODEL_COLUMN]
            results = {
                row.label: result for row, result in pairs if row.values[MODEL_COLUMN] == model
            }
        return results if len(results) <= MAX_OVERLAID_ROWS else {}

    def _draw_triangle(self, results: dict[str, Result], names: Sequence[str] | None) -> Figure:
        if names is None and self._has_models:
            names = self._rank_parameters()[:MAX_TRIANGLE_PARAMETERS]
        available_names = {
            name for result in results.values() for name in result.marginals["fisher"]
        }
        plotted_names = [name for name in names or () if name in available_names]
        return Overlay(results, plotted_names or None).plot()

    def _write_figures(self, prefix: str, names: Sequence[str] | None) -> dict[str, bytes]:
        """Write each figure that applies, and return their PNGs for the page."""
        images = {}
        with log_output_errors("figure"):
            images["sweep"] = save_figure(self.plot(names), get_output_path(prefix, "sweep"))
        overlaid_results = self._select_overlaid_results()
        if overlaid_results:
            with log_output_errors("triangle plot"):
                figure = self._draw_triangle(overlaid_results, names)
                images["triangle"] = save_figure(figure, get_output_path(prefix, "triangle"))
        curves = self._collect_distinct_curves()
        if curves:
            with log_output_errors("figure of the experiments"):
                figure = draw_experiment_figure(curves)
                images["experiment"] = save_figure(figure, get_output_path(prefix, "experiment"))
        for row in self.rows:
            if row.result and row.get_entry("profiles"):
                with log_output_errors("figure of the profiles"):
                    figure = draw_profile_figure(row.get_entry("profiles"), row.result.samples)
                    stem = get_output_path(prefix, f"row{self.rows.index(row) + 1}.profiles")
                    images[f"profiles {row.label}"] = save_figure(figure, stem)
        return images

    def _format_latex(self, names: Sequence[str] | None) -> str:
        if self._has_column_per_row:
            return Overlay(self.results, names).to_latex()
        names = names or self._rank_parameters()[:MAX_TABLE_PARAMETERS]
        table, footnotes = build_sweep_table(self.rows, names, LATEX)
        return format_latex_table(table, self._labels, self.parameters, footnotes)

    def _render_page(self, title: str, names: Sequence[str], images: Mapping[str, bytes]) -> str:
        render_label = create_label_renderer(self.parameters, self._labels)
        shown_names = names[:MAX_TABLE_PARAMETERS]
        table, footnotes = build_sweep_table(self.rows, shown_names, HTML)
        sections = []
        bias_table = build_sweep_bias_table(self.rows, names[:MAX_BIAS_PARAMETERS])
        if bias_table:
            cause = describe_unmodeled_effects(self.provenance.get("unmodelled", {}))
            banner = render_banner("invalid", "These fits are biased.", cause)
            sections.append(banner + render_table(bias_table, escape, render_label))
        row_details = [_render_row_details(row, render_label, images) for row in self.rows]
        sections += [
            render_table(table, escape, render_label),
            *map(render_paragraph, footnotes),
            render_paragraph(self._format_caption(shown_names)),
            render_section("The posteriors", render_image("Triangle plot", images.get("triangle"))),
            render_section("Row by row", render_image("Each row", images.get("sweep"))),
            render_section("Each row in full", *row_details),
            render_section(
                "The experiments", render_image("The experiments", images.get("experiment"))
            ),
        ]
        return render_page(title, sections, self.provenance, self._collect_distinct_settings(), {})

    def _format_caption(self, shown_names: Sequence[str]) -> str:
        """Return the caption of a table that shows the parameters `shown_names`."""
        sentences = []
        if self._has_models:
            baseline = self.rows[0].values[MODEL_COLUMN]
            sentences.append(f"Delta chi2 and Delta ln Z are against {baseline} on the same data.")
            sentences.append(
                "Sigma is the significance of Delta chi2, where Wilks's theorem holds."
            )
        if len(shown_names) < len(self.parameters):
            sentences.append("The CSV file has the other parameters, and `plots` chooses these.")
        return " ".join(sentences)

    def _collect_distinct_settings(self) -> dict[str, Any]:
        """Return each experiment's settings once. A repeated title gets the row's data label."""
        settings_by_title: dict[str, Any] = {}
        for row in self.rows:
            for title, settings in row.get_entry("experiments").items():
                if settings not in settings_by_title.values():
                    key = f"{title}; {row.data_label}" if title in settings_by_title else title
                    settings_by_title[key] = settings
        return settings_by_title

    def _collect_distinct_curves(self) -> list[Curves]:
        """Return each experiment's curves once. If their noise varies, add the row's data label."""
        variants_by_spectrum: dict[tuple[str, str], list[tuple[str, Curves]]] = {}
        for row in self.rows:
            for curves in row.result.curves if row.result else ():
                variants = variants_by_spectrum.setdefault((curves.part, curves.spectrum), [])
                if not any(curves.has_same_noise(earlier) for _, earlier in variants):
                    variants.append((row.data_label, curves))
        varying_parts = {
            part for (part, _), variants in variants_by_spectrum.items() if len(variants) > 1
        }
        return [
            replace(curves, part=f"{curves.part}; {data_label}")
            if curves.part in varying_parts
            else curves
            for variants in variants_by_spectrum.values()
            for data_label, curves in variants
        ]


def _render_row_details(
    row: SweepRow, render_label: TextRenderer, images: Mapping[str, bytes]
) -> str:
    """Return one row's verdict, tables and checks, as a collapsed HTML element."""
    headline = row.result.summary_view.format_headline() if row.result else row.verdict.headline
    fragments = [render_banner(row.verdict.fisher, headline, row.verdict.reason)]
    if row.result:
        view = row.result.summary_view
        tables = [
            view.build_limit_table(HTML),
            *view.build_best_fit_tables(),
            view.build_profile_table(HTML),
        ]
        fragments += [render_table(table, render_label) for table in tables]
        fragments.append(render_image("Profiles", images.get(f"profiles {row.label}")))
        fragments += [render_headed_list(heading, lines) for heading, lines in view.group_checks()]
    return f"<details><summary>{escape(row.label)}</summary>{''.join(fragments)}</details>"
