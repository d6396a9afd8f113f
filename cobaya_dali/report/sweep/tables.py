"""The tables of a sweep, and the records of its CSV file."""

import math
from collections.abc import Sequence
from typing import Any

from cobaya_dali.report.summary.figure_of_merit import format_figure_of_merit
from cobaya_dali.report.sweep.model_comparison import ModelComparison
from cobaya_dali.report.sweep.row import MODEL_COLUMN, SweepRow
from cobaya_dali.report.text.constraints import Notation
from cobaya_dali.report.text.tables import TextTable, format_limit_cell

# The kinds of posterior that have columns in the CSV file.
RECORDED_KINDS = ("fisher", "dali", "exact")
# The keys of the exact marginals that have columns in the CSV file, besides the standard deviation.
RECORDED_STATISTICS = ("mean", "lower68", "upper68", "lower95", "upper95", "limit")
# The table shows the error of delta ln Z if it exceeds this.
NOTABLE_EVIDENCE_ERROR = 0.1


def compare_models(rows: Sequence[SweepRow]) -> list[ModelComparison]:
    """Compare each row with the row of the first model on the same data."""
    baseline_rows: dict[str, SweepRow] = {}
    comparisons = []
    for row in rows:
        baseline = baseline_rows.setdefault(row.data_label, row)
        if MODEL_COLUMN not in row.values or row.result is None or baseline.result is None:
            comparison = ModelComparison()
        elif row is baseline:
            has_evidence = not math.isnan(row.result.summary_view.log_evidence)
            comparison = ModelComparison(
                delta_chi2=0.0, delta_log_evidence=0.0 if has_evidence else math.nan
            )
        else:
            comparison = ModelComparison.from_results(row.result, baseline.result, row.nesting)
        comparisons.append(comparison)
    return comparisons


def build_sweep_records(rows: Sequence[SweepRow], names: Sequence[str]) -> list[dict[str, Any]]:
    """Return the rows of the CSV file, with columns for the parameters `names`."""
    biased_names = dict.fromkeys(name for row in rows for name in row.bias)
    has_figure_of_merit = any(row.get_entry("figure_of_merit") for row in rows)
    records = []
    for row, comparison in zip(rows, compare_models(rows)):
        record = row.values | {
            "verdict": row.verdict.fisher,
            "dali_trusted": row.verdict.dali_trusted,
            "converged": bool(row.get_marginals("exact")),
        }
        for name in names:
            for kind in RECORDED_KINDS:
                record[f"{kind}_sigma_{name}"] = row.get_statistic(kind, name)
        for statistic in RECORDED_STATISTICS:
            for name in names:
                record[f"exact_{statistic}_{name}"] = row.get_statistic("exact", name, statistic)
        for name in biased_names:
            for kind in ("fisher", "exact"):
                record[f"{kind}_shift_{name}"] = row.get_shift(kind, name)
        if has_figure_of_merit:
            for kind in RECORDED_KINDS:
                record[f"{kind}_figure_of_merit"] = row.get_figure_of_merit(kind)
        record["chi2_min"] = row.result.summary_view.min_chi2 if row.result else math.nan
        record["log_evidence"] = row.result.summary_view.log_evidence if row.result else math.nan
        if MODEL_COLUMN in row.values:
            record |= comparison.to_record()
        record["reasons"] = " ".join(row.verdict.reasons)
        records.append(record)
    return records


def build_sweep_table(
    rows: Sequence[SweepRow], names: Sequence[str], notation: Notation
) -> tuple[TextTable, list[str]]:
    """Return a table of each row's limits on the parameters `names`, and its footnotes.

    Columns without any value are omitted.
    """
    best_marginals = [row.get_marginals(row.verdict.best) for row in rows]
    columns = {
        name: [format_limit_cell(marginals.get(name), notation) for marginals in best_marginals]
        for name in names
    }
    merits = [row.get_figure_of_merit(row.verdict.best) for row in rows]
    columns["Figure of merit"] = [
        "" if math.isnan(merit) else format_figure_of_merit(merit) for merit in merits
    ]
    comparison_columns, footnotes = _build_comparison_columns(compare_models(rows), notation)
    columns |= comparison_columns
    if any(row.verdict.best != "exact" or not row.result for row in rows):
        columns["Posterior"] = [row.verdict.best if row.result else "none" for row in rows]
    columns["Fisher is"] = [row.verdict.fisher for row in rows]
    columns = {header: cells for header, cells in columns.items() if any(cells)}
    body = [[row.label, *cells] for row, *cells in zip(rows, *columns.values())]
    return [["68% limits", *columns], *body], footnotes


def build_sweep_bias_table(rows: Sequence[SweepRow], names: Sequence[str]) -> TextTable:
    """Return each row's biases in sigma. The table is empty if none of `names` has one."""
    biased_names = [name for name in names if any(name in row.bias for row in rows)]
    if not biased_names:
        return []
    table = [["Bias in sigma", *biased_names]]
    for row in rows:
        shifts = [row.get_shift_in_sigma(name) for name in biased_names]
        # Adding zero turns -0.0 into 0.0.
        cells = ["" if math.isnan(shift) else f"{round(shift, 2) + 0:+.2f}" for shift in shifts]
        table.append([row.label, *cells])
    return table


def _build_comparison_columns(
    comparisons: Sequence[ModelComparison], notation: Notation
) -> tuple[dict[str, list[str]], list[str]]:
    """Return the cells that compare models, by header, and a numbered footnote for each caveat."""
    caveats = dict.fromkeys(comparison.caveat for comparison in comparisons if comparison.caveat)
    markers = {caveat: f"[{number}]" for number, caveat in enumerate(caveats, start=1)}
    columns: dict[str, list[str]] = {"Delta chi2": [], "Sigma": [], "Delta ln Z": []}
    for comparison in comparisons:
        significance = comparison.significance
        significance_cell = "" if math.isnan(significance) else f"{significance:.1f}"
        if comparison.caveat:
            significance_cell += f" {markers[comparison.caveat]}"
        columns["Delta chi2"].append(_format_difference(comparison.delta_chi2, notation))
        columns["Sigma"].append(significance_cell)
        columns["Delta ln Z"].append(_format_evidence_cell(comparison, notation))
    return columns, [f"{marker} {caveat}" for caveat, marker in markers.items()]


def _format_difference(value: float, notation: Notation) -> str:
    """Format `value` with its sign. Zero and NaN give an empty cell."""
    return "" if math.isnan(value) or not value else notation.wrapper.format(f"{value:+.2f}")


def _format_evidence_cell(comparison: ModelComparison, notation: Notation) -> str:
    value = comparison.delta_log_evidence
    error = comparison.delta_log_evidence_error
    if error > NOTABLE_EVIDENCE_ERROR:
        return notation.wrapper.format(notation.symmetric.format(f"{value:+.1f}", f"{error:.1f}"))
    return _format_difference(value, notation)
