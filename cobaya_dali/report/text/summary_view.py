"""A read-only view of a summary, which provides the text and tables of the log and the page."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cobaya_dali.report.summary.entries import deserialize_verdict
from cobaya_dali.report.summary.figure_of_merit import format_figure_of_merit
from cobaya_dali.report.summary.marginals import Marginal
from cobaya_dali.report.text.constraints import TEXT, Notation
from cobaya_dali.report.text.option_values import describe_unmodeled_effects
from cobaya_dali.report.text.profile_table import build_profile_table
from cobaya_dali.report.text.tables import (
    TextTable,
    build_bias_table,
    build_comparison_table,
    build_limit_table,
    build_pair_table,
    format_text_table,
    get_posterior_titles,
)
from cobaya_dali.verdict.assessment import Verdict

# With more parameters than this, the log omits the table of pairs. The page always has it.
MAX_PAIR_TABLE_PARAMETERS = 4
# The best-fit table names at most this many measurement priors. The summary has them all.
MAX_LISTED_PRIORS = 4
# The heading for each value in `Verdict.outcomes`.
OUTCOME_HEADINGS = {"failed": "Failed", "doubt": "In doubt", "note": "Passed, or for the record"}


@dataclass(frozen=True)
class SummaryView:
    """Typed values, sentences and tables, computed only from the content of a .summary.json."""

    summary: Mapping[str, Any]

    @cached_property
    def verdict(self) -> Verdict:
        """The grade of the Fisher forecast, with its reasons."""
        return deserialize_verdict(self.summary["verdict"])

    @cached_property
    def marginals(self) -> dict[str, dict[str, Marginal]]:
        """The marginals, by kind of posterior and then by parameter."""
        return {
            kind: {name: Marginal.from_entry(entry) for name, entry in entries.items()}
            for kind, entries in self.summary["marginals"].items()
        }

    @property
    def titles(self) -> dict[str, str]:
        """The display name of each kind of posterior."""
        return get_posterior_titles(self.summary)

    @property
    def min_chi2(self) -> float:
        """The best fit's chi-square, including measurement priors, or NaN without a best fit."""
        best_fit = self.summary.get("best_fit")
        return sum(best_fit["chi2"].values()) + best_fit["prior_chi2"] if best_fit else math.nan

    @property
    def log_evidence(self) -> float:
        """ln Z, or NaN unless the exact posterior has converged."""
        exact = self.summary.get("exact", {})
        is_known = exact.get("converged") and exact.get("log_evidence") is not None
        return exact["log_evidence"] if is_known else math.nan

    @property
    def log_evidence_error(self) -> float:
        """The error of `log_evidence`, or NaN if that is NaN."""
        if math.isnan(self.log_evidence):
            return math.nan
        return self.summary["exact"]["log_evidence_error"]

    def format_headline(self) -> str:
        """Return the verdict and its advice, but never advice to quote a biased fit."""
        verdict = self.verdict
        if "bias" in self.summary and self._has_quotable_limits():
            return f"{verdict.headline} These limits are those of the biased fit."
        return f"{verdict.headline} {verdict.advice}"

    def _has_quotable_limits(self) -> bool:
        """Return whether a forecast's advice is to quote limits, and not to sample further."""
        if "exact" in self.summary:
            return self.summary["exact"]["converged"]
        return self.verdict.fisher == "valid"

    def format_bias_notice(self) -> tuple[str, str]:
        """Return a headline with the largest shift, and a description of its cause."""
        shifts = {}
        for name, entry in self.summary["bias"].items():
            key = "fisher_sigmas" if entry["exact"] is None else "exact_sigmas"
            shifts[name] = entry[key] or 0
        worst_name = max(shifts, key=lambda name: abs(shifts[name]))
        headline = (
            f"This fit is biased, most of all in {worst_name}, by {shifts[worst_name]:+.2f} sigma."
        )
        unmodeled = self.summary["provenance"].get("unmodelled", {})
        return headline, describe_unmodeled_effects(unmodeled)

    def format_figures_of_merit(self) -> str:
        """Return a sentence with each figure of merit, or an empty string if there is none."""
        titles = self.titles
        texts = [
            f"{format_figure_of_merit(value)} ({titles[kind]})"
            for kind, value in reversed(self.summary.get("figure_of_merit", {}).items())
            if value and kind != "fisher_bounded"
        ]
        pair = " and ".join(self.summary.get("figure_of_merit_parameters", ()))
        return f"The figure of merit of {pair} is {', '.join(texts)}." if texts else ""

    def format_cost(self) -> str:
        """Describe the numbers of evaluations, and the accuracy of the exact posterior."""
        sentences = [f"{self.summary['theory_calls']} new theory calls."]
        evaluation_count = max(self.summary.get("likelihood_calls", {}).values(), default=0)
        if evaluation_count:
            sentences.append(f"{evaluation_count:,} likelihood evaluations.")
        exact = self.summary.get("exact")
        if exact and exact["converged"]:
            sentences.append(
                f"The exact means are good to {exact['mean_error']:.3f} sigma and the widths to "
                f"{exact['width_error']:.1%}."
            )
            if exact.get("log_evidence") is not None:
                sentences.append(
                    f"ln Z = {exact['log_evidence']:.3f} +- {exact['log_evidence_error']:.3f}."
                )
            if exact["method"] == "direct":
                sentences.append(
                    f"The theory was sampled directly, and called {exact['calls']:,} times."
                )
        return " ".join(sentences)

    def group_checks(self) -> list[tuple[str, list[str]]]:
        """Return (heading, findings) for each outcome, with the failed checks first."""
        groups = self.verdict.group_evidence_by_outcome()
        groups["note"] = [*groups.get("note", ()), self.format_cost()]
        return [(OUTCOME_HEADINGS[outcome], findings) for outcome, findings in groups.items()]

    def build_best_fit_tables(self) -> list[TextTable]:
        """Return tables of the best fit's chi-squares and parameters, or none without one."""
        best_fit = self.summary.get("best_fit")
        if not best_fit:
            return []
        return [self._build_chi2_table(best_fit), self._build_point_table(best_fit)]

    def _build_chi2_table(self, best_fit: Mapping[str, Any]) -> TextTable:
        chi2_by_term = dict(best_fit["chi2"])
        prior_names = best_fit.get("measurement_priors", ())
        if prior_names or best_fit["prior_chi2"]:
            chi2_by_term[_format_prior_label(prior_names)] = best_fit["prior_chi2"]
        if len(chi2_by_term) > 1:
            chi2_by_term["total"] = self.min_chi2
        # Adding zero turns -0.0 into 0.0.
        rows = [[name, f"{round(chi2, 2) + 0:.2f}"] for name, chi2 in chi2_by_term.items()]
        return [["At the best fit", "Chi-square"], *rows]

    def _build_point_table(self, best_fit: Mapping[str, Any]) -> TextTable:
        marginals = self.marginals[self.verdict.best]
        rows = [
            [name, _format_to_precision(value, marginals[name].std)]
            for name, value in (best_fit["point"] | best_fit["derived"]).items()
            if name in marginals and value is not None
        ]
        header = "Best fit, on an edge" if best_fit.get("on_edge") else "Best fit"
        return [["Parameter", header], *rows]

    def build_profile_table(self, notation: Notation = TEXT) -> TextTable:
        """Return the table of profile intervals, which is empty if nothing was profiled."""
        entries = self.summary.get("profiles")
        if not entries:
            return []
        return build_profile_table(entries, self.marginals[self.verdict.best], notation)

    def build_limit_table(self, notation: Notation = TEXT) -> TextTable:
        """Return the 68% and 95% limits of the best kind of posterior."""
        best_kind = self.verdict.best
        return build_limit_table(self.titles[best_kind], self.marginals[best_kind], notation)

    def build_estimate_table(self, notation: Notation = TEXT) -> TextTable:
        """Return a column of limits for each kind of posterior, best first.

        'fisher_bounded' is omitted if the prior bounds do not change the Fisher marginals.
        """
        marginals = dict(reversed(self.marginals.items()))
        if marginals["fisher_bounded"] == marginals["fisher"]:
            del marginals["fisher_bounded"]
        columns = {self.titles[kind]: column for kind, column in marginals.items()}
        return build_comparison_table(columns, None, notation)

    def build_bias_table(self) -> TextTable:
        """Return the table of shifts, which is empty without the `unmodelled` option."""
        return build_bias_table(self.summary["bias"]) if "bias" in self.summary else []

    def build_pair_table(self) -> TextTable:
        """Return the table of parameter pairs, which is empty unless a chain was compared."""
        entries = self.summary.get("comparison", {}).get("pairs")
        return build_pair_table(entries) if entries else []

    def __str__(self) -> str:
        has_few_parameters = len(self.summary["parameters"]) <= MAX_PAIR_TABLE_PARAMETERS
        paragraphs = []
        bias_table = self.build_bias_table()
        if bias_table:
            paragraphs += ["\n".join(self.format_bias_notice()), format_text_table(bias_table)]
        paragraphs += [
            f"{self.format_headline()}\n{self.verdict.reason}",
            format_text_table(self.build_limit_table()),
            self.format_figures_of_merit(),
            *map(format_text_table, self.build_best_fit_tables()),
            format_text_table(self.build_profile_table()),
            "The evidence:",
            format_text_table(self.build_estimate_table()),
        ]
        if has_few_parameters:
            paragraphs.append(format_text_table(self.build_pair_table()))
        for heading, findings in self.group_checks():
            paragraphs.append("\n- ".join([f"{heading}:", *findings]))
        return "\n\n".join(filter(None, paragraphs))


def _format_prior_label(names: Sequence[str]) -> str:
    """Return the label of the priors' chi-square, which names those that it includes."""
    if len(names) > MAX_LISTED_PRIORS:
        names = [*names[: MAX_LISTED_PRIORS - 1], f"{len(names) - MAX_LISTED_PRIORS + 1} more"]
    return f"priors ({', '.join(names)})" if names else "priors"


def _format_to_precision(value: float, std: float) -> str:
    """Format `value` with enough digits to resolve a hundredth of `std`."""
    if not 0 < std < math.inf:
        return f"{value:.6g}"
    rounded = round(value, 2 - math.floor(math.log10(std))) + 0
    return f"{rounded:.12g}"
