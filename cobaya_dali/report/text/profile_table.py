"""The table that compares profile-likelihood intervals with credible intervals."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cobaya_dali.report.summary.marginals import CREDIBLE_PERCENTAGES, Marginal
from cobaya_dali.report.text.constraints import Notation, format_constraint
from cobaya_dali.report.text.tables import TextTable
from cobaya_dali.statistics.best_fit import MAX_CHI2_ERROR
from cobaya_dali.statistics.profiles import INTERVAL_DELTA_CHI2

# The table notes a prior-volume effect if `volume_shift` exceeds this many standard deviations.
NOTABLE_VOLUME_SHIFT = 0.3
# The kind of limit, by (has a lower limit, has an upper limit).
_LIMIT_KINDS = {
    (True, True): "two-sided",
    (False, True): "upper",
    (True, False): "lower",
    (False, False): "none",
}


def build_profile_table(
    entries: Mapping[str, Any], marginals: Mapping[str, Marginal], notation: Notation
) -> TextTable:
    """Return the intervals of a summary's profile `entries` beside those of `marginals`."""
    table = [
        ["Profile", "Delta chi2 < 1", "Posterior 68%", "Delta chi2 < 3.84", "Posterior 95%", ""]
    ]
    for name, entry in entries.items():
        profile_marginal = _to_marginal(entry)
        cells = [
            format_constraint(marginal, percentage, notation)
            for percentage in CREDIBLE_PERCENTAGES
            for marginal in (profile_marginal, marginals[name])
        ]
        table.append([name, *cells, _format_notes(entry)])
    return table


def _format_notes(entry: Mapping[str, Any]) -> str:
    notes = []
    if _has_disjoint_intervals(entry):
        notes.append("spans several minima")
    if entry["miss"] > MAX_CHI2_ERROR:
        notes.append(f"unconfirmed: may be off by {entry['miss']:.2g} in chi-square")
    elif entry.get("volume_shift", 0) > NOTABLE_VOLUME_SHIFT:
        notes.append("the prior's volume matters")
    return "; ".join(notes)


def _has_disjoint_intervals(entry: Mapping[str, Any]) -> bool:
    """Return whether the values allowed at 68% or at 95% form more than one interval."""
    delta_chi2 = np.array(entry["delta_chi2"])
    return any(
        (np.diff(np.flatnonzero(delta_chi2 <= threshold)) > 1).any()
        for threshold in INTERVAL_DELTA_CHI2
    )


def _to_marginal(entry: Mapping[str, Any]) -> Marginal:
    """Return a profile's intervals as a `Marginal` whose mean is the location of the minimum."""
    lower68, upper68, kind68 = _read_interval(entry, CREDIBLE_PERCENTAGES[0])
    lower95, upper95, kind95 = _read_interval(entry, CREDIBLE_PERCENTAGES[1])
    return Marginal(
        mean=entry["values"][np.argmin(entry["delta_chi2"])],
        std=(upper68 - lower68) / 2,
        lower68=lower68,
        upper68=upper68,
        lower95=lower95,
        upper95=upper95,
        limit=kind95,
        limit68=kind68,
    )


def _read_interval(entry: Mapping[str, Any], percentage: int) -> tuple[float, float, str]:
    """Return (lower, upper, kind of limit). An interval that a bound truncates is one-sided."""
    lower = entry[f"lower{percentage}"]
    upper = entry[f"upper{percentage}"]
    return (
        entry["values"][0] if lower is None else lower,
        entry["values"][-1] if upper is None else upper,
        _LIMIT_KINDS[lower is not None, upper is not None],
    )
