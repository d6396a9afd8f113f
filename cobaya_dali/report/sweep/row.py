"""One forecast of a sweep."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cobaya_dali.pipeline.nesting import NOT_NESTED, Nesting
from cobaya_dali.report.result import Result
from cobaya_dali.report.summary.marginals import Marginal
from cobaya_dali.verdict.assessment import Verdict

# The keys of `SweepRow.values` that hold the names of the row's configuration and model.
CONFIGURATION_COLUMN = "configuration"
MODEL_COLUMN = "model"


def format_row_label(values: Mapping[str, Any]) -> str:
    """Return the label of the row with those column `values`, for legends and look-ups."""
    return ", ".join(
        str(value) if column in (CONFIGURATION_COLUMN, MODEL_COLUMN) else f"{column} = {value}"
        for column, value in values.items()
    )


@dataclass(frozen=True)
class SweepRow:
    """The settings and the result of one forecast in a sweep.

    Attributes
    ----------
    values : dict
        The swept options, configuration and model, by column name.
    result : Result or None
        None if the row has no proper posterior, which `failure_reason` then explains.
    nesting : Nesting
        The relation of the row's model to the first model on the same data.
    """

    values: dict[str, Any]
    result: Result | None
    failure_reason: str = ""
    nesting: Nesting = NOT_NESTED

    @property
    def label(self) -> str:
        """The name of the row in legends and look-ups."""
        return format_row_label(self.values)

    @property
    def data_label(self) -> str:
        """The label without the model, which is the same for rows that fit the same data."""
        return format_row_label(
            {column: value for column, value in self.values.items() if column != MODEL_COLUMN}
        )

    @property
    def verdict(self) -> Verdict:
        """The verdict on Fisher, which is 'invalid' for a failed row."""
        if self.result:
            return self.result.verdict
        return Verdict("invalid", (self.failure_reason,), False)

    @property
    def bias(self) -> Mapping[str, Any]:
        """The summary's `bias` entry, which is empty without the `unmodelled` option."""
        return self.get_entry("bias")

    def get_entry(self, key: str) -> Mapping[str, Any]:
        """Return the summary's mapping at `key`, or an empty one."""
        return self.result.summary_view.summary.get(key, {}) if self.result else {}

    def get_shift(self, key: str, name: str) -> float:
        """Return the value at `key`, such as 'fisher', of a parameter's bias entry, or NaN."""
        shift = self.bias.get(name, {}).get(key)
        return math.nan if shift is None else shift

    def get_shift_in_sigma(self, name: str) -> float:
        """Return a parameter's bias in sigma: exact if any shift is, or else Fisher's estimate."""
        is_exact = any(entry["exact"] is not None for entry in self.bias.values())
        return self.get_shift("exact_sigmas" if is_exact else "fisher_sigmas", name)

    def get_figure_of_merit(self, kind: str) -> float:
        """Return the figure of merit of one `kind` of posterior, or NaN."""
        return self.get_entry("figure_of_merit").get(kind) or math.nan

    def get_marginals(self, kind: str) -> Mapping[str, Marginal]:
        """Return the marginals of one `kind` of posterior, or an empty mapping."""
        return self.result.marginals.get(kind, {}) if self.result else {}

    def get_statistic(self, kind: str, name: str, key: str = "std") -> Any:
        """Return the value at `key` of the summary's entry for a marginal, or NaN."""
        marginal = self.get_marginals(kind).get(name)
        return math.nan if marginal is None else marginal.to_entry()[key]
