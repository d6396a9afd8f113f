"""The figure that compares profile likelihoods with marginal posteriors."""

import logging
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from cobaya_dali.io.formats.samples_file import StoredPosteriors
from cobaya_dali.log_filters import suppress_logging
from cobaya_dali.report.figures.style import POSTERIOR_COLORS
from cobaya_dali.report.summary.labels import get_figure_label
from cobaya_dali.report.summary.profiles import interpolate_profile
from cobaya_dali.report.summary.samples import to_mc_samples
from cobaya_dali.statistics.profiles import INTERVAL_DELTA_CHI2, MAX_DELTA_CHI2

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The number of panels in a row.
MAX_COLUMNS = 3
# A floor on the density relative to its maximum, which keeps its logarithm finite.
MIN_RELATIVE_DENSITY = 1e-9


def draw_profile_figure(entries: Mapping[str, Any], posteriors: StoredPosteriors) -> Figure:
    """Draw each of a summary's profile `entries` beside -2 ln of the best marginal posterior."""
    from matplotlib.figure import Figure

    column_count = min(len(entries), MAX_COLUMNS)
    row_count = math.ceil(len(entries) / column_count)
    size = (max(3.6 * column_count, 5.2), 3 * row_count + 0.5)
    figure = Figure(figsize=size, layout="constrained")
    best_samples = next(iter(posteriors.chains.values()))
    chain = to_mc_samples(best_samples, posteriors.ranges, entries)
    for panel_number, (name, entry) in enumerate(entries.items(), start=1):
        axes = figure.add_subplot(row_count, column_count, panel_number)
        # GetDist logs its smoothing choices to the root logger.
        with suppress_logging(logging.WARNING):
            density = chain.get1DDensity(name)
        for threshold in INTERVAL_DELTA_CHI2:
            axes.axhline(threshold, color="0.7", lw=0.8)
        relative_density = (density.P / density.P.max()).clip(MIN_RELATIVE_DENSITY)
        axes.plot(
            density.x,
            -2 * np.log(relative_density),
            "--",
            color=POSTERIOR_COLORS["exact"],
            label="Marginal posterior",
        )
        axes.plot(*interpolate_profile(entry), color="black", label="Profile")
        axes.plot(entry["values"], entry["delta_chi2"], ".k", label="Real evaluations")
        axes.set(xlabel=f"${get_figure_label(name, posteriors.labels)}$", ylabel=r"$\Delta\chi^2$")
        axes.set(xlim=(entry["values"][0], entry["values"][-1]), ylim=(-0.1, MAX_DELTA_CHI2 + 1))
        axes.locator_params("x", nbins=4)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    return figure
