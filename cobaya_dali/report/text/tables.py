"""Tables of results: their construction as rows of cells, and their formatting as text or LaTeX."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from cobaya_dali.report.summary.labels import escape_latex_text, get_latex_label
from cobaya_dali.report.summary.marginals import CREDIBLE_PERCENTAGES, Marginal
from cobaya_dali.report.text.constraints import TEXT, Notation, format_constraint

# The display name of each kind of posterior.
POSTERIOR_TITLES = {
    "fisher": "Fisher",
    "fisher_bounded": "Fisher in bounds",
    "dali": "DALI",
    "checked": "Checked",
    "exact": "Exact",
    "unconverged": "Unconverged",
}
# Column headers that LaTeX tables show as mathematics.
LATEX_HEADERS = {
    "Delta chi2": r"$\Delta\chi^2$",
    "Sigma": r"$\sigma$",
    "Delta ln Z": r"$\Delta\ln Z$",
}
# A row of headers, and then rows that each begin with a name.
TextTable = list[list[str]]


def get_posterior_titles(summary: Mapping[str, Any]) -> dict[str, str]:
    """Return the display name of each kind of posterior, qualified by the summary's verdict."""
    titles = dict(POSTERIOR_TITLES)
    if not summary["verdict"]["dali_trusted"]:
        was_checked = "check" in summary or "comparison" in summary
        titles["dali"] += " (not trusted)" if was_checked else " (not checked)"
    if "comparison" in summary:
        titles |= {"exact": "Chain", "unconverged": "Chain (unconverged)"}
    return titles


def build_limit_table(
    title: str, marginals: Mapping[str, Marginal], notation: Notation = TEXT
) -> TextTable:
    """Return the 68% and 95% limits of each parameter of one posterior."""
    table = [[title, *(f"{percentage}% limits" for percentage in CREDIBLE_PERCENTAGES)]]
    for name, marginal in marginals.items():
        cells = [
            format_constraint(marginal, percentage, notation) for percentage in CREDIBLE_PERCENTAGES
        ]
        table.append([name, *cells])
    return table


def format_limit_cell(marginal: Marginal | None, notation: Notation) -> str:
    """Format a 68% interval, or a 95% limit if either is one-sided, as papers do."""
    if marginal is None:
        return ""
    if marginal.limit == marginal.limit68 == "two-sided":
        return format_constraint(marginal, CREDIBLE_PERCENTAGES[0], notation)
    text = format_constraint(marginal, CREDIBLE_PERCENTAGES[1], notation)
    return text if marginal.limit == "none" else f"{text} (95%)"


def build_comparison_table(
    columns: Mapping[str, Mapping[str, Marginal]],
    names: Sequence[str] | None = None,
    notation: Notation = TEXT,
) -> TextTable:
    """Return a row of limits for each of `names`, or by default for every parameter.

    `columns` maps the title of each posterior to its marginals.
    """
    names = names or list(dict.fromkeys(name for column in columns.values() for name in column))
    table = [["68% limits", *columns]]
    for name in names:
        cells = [format_limit_cell(column.get(name), notation) for column in columns.values()]
        table.append([name, *cells])
    return table


def build_bias_table(bias_entries: Mapping[str, Mapping[str, Any]]) -> TextTable:
    """Return each parameter's shift by an unmodelled effect, without the empty columns."""
    exact_headers = ["Exact shift", "Exact, in sigma"]
    fisher_headers = ["Fisher's formula", "Fisher, in sigma"]
    table = [["Bias", "True value", *exact_headers, *fisher_headers, ""]]
    for name, entry in bias_entries.items():
        table.append(
            [
                name,
                "" if entry.get("true") is None else f"{entry['true']:.6g}",
                *_format_shift_cells(entry, "exact"),
                *_format_shift_cells(entry, "fisher"),
                "the formula fails" if entry["formula_fails"] else "",
            ]
        )
    column_mask = [any(column[1:]) for column in zip(*table)]
    return [[cell for cell, is_used in zip(row, column_mask) if is_used] for row in table]


def _format_shift_cells(entry: Mapping[str, Any], kind: str) -> list[str]:
    """Format the 'exact' or 'fisher' shift, in the parameter's units and in sigma."""
    shift = entry[kind]
    shift_in_sigma = entry[f"{kind}_sigmas"]
    if shift is None:
        return ["", ""]
    # Both kinds are divided by the same sigma, which summaries of release 0.2 do not store.
    if entry.get("sigma"):
        shift_in_sigma = shift / entry["sigma"]
    # Adding zero turns -0.0 into 0.0.
    return [f"{shift:+.3g}", f"{round(shift_in_sigma or 0, 2) + 0:+.2f}"]


def build_pair_table(pair_entries: Iterable[Mapping[str, Any]]) -> TextTable:
    """Return a chain's correlations, and its mass inside the Fisher ellipses, for each pair."""
    table = [["Pair", "Correlation", "Fisher's", "DALI's", "In 68% ellipse", "In 95% ellipse"]]
    table += [
        [
            ", ".join(entry["parameters"]),
            f"{entry['correlation']:+.3f} +- {entry['correlation_error']:.3f}",
            f"{entry['fisher_correlation']:+.3f}",
            f"{entry['dali_correlation']:+.3f}",
            f"{entry['inside68']:.1%} +- {entry['inside68_error']:.1%}",
            f"{entry['inside95']:.1%} +- {entry['inside95_error']:.1%}",
        ]
        for entry in pair_entries
    ]
    return table


def format_text_table(table: Sequence[Sequence[str]]) -> str:
    """Format `table` as plain text with left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*table)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def format_latex_table(
    table: TextTable,
    labels: Mapping[str, str],
    parameter_names: Collection[str],
    footnotes: Sequence[str] = (),
) -> str:
    """Format `table`, whose cells are in `LATEX` notation, as a tabular that needs no package.

    Headers and first cells are escaped as text, except `parameter_names`, which get their labels.
    """

    def format_header(text: str) -> str:
        if text in parameter_names:
            return f"${get_latex_label(text, labels)}$"
        return LATEX_HEADERS.get(text) or escape_latex_text(text)

    headers, *rows = table
    body_lines = [
        " & ".join([format_header(name), *cells]).replace("(95%)", r"(95\%)") + r" \\[3pt]"
        for name, *cells in rows
    ]
    footnote_lines = [
        rf"\multicolumn{{{len(headers)}}}{{l}}{{\small {escape_latex_text(footnote)}}} \\"
        for footnote in footnotes
    ]
    padded_rule = r"\hline\noalign{\vskip 2pt}"
    lines = [
        r"\begin{tabular}{l" + "c" * (len(headers) - 1) + "}",
        padded_rule,
        " & ".join(map(format_header, headers)) + r" \\",
        padded_rule,
        *body_lines,
        r"\hline",
        *footnote_lines,
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"
