"""Reproduce Figures 1-11 and Tables IV and V of Ryan et al. (arXiv:2211.06534)."""

import argparse
from pathlib import Path

import numpy as np
from cobaya import get_model
from getdist import plots
from matplotlib.figure import Figure

import cobaya_dali
from cobaya_dali.report.figures.saving import save_figure
from cobaya_dali.report.figures.style import POSTERIOR_COLORS, POSTERIOR_LINE_STYLES
from cobaya_dali.report.text.tables import POSTERIOR_TITLES, format_text_table
from tests.reference.dali_paper import TABLE_IV, get_interval_mev, run_table_iv_row
from tests.reference.example_inputs import load_forecast_example

# The example whose triangle plot is each of these figures.
TRIANGLE_PLOT_EXAMPLES = {
    2: "quasars_lcdm",
    3: "hz_lcdm",
    4: "bao_lcdm",
    5: "hz_wcdm",
    6: "bao_wcdm",
    8: "bbn",
    9: "bbn_weak_lifetime",
}
# The same for the figures of one-parameter toy models.
TOY_EXAMPLES = {10: "toy_quadratic", 11: "toy_sublinear"}
# The key in `TABLE_IV` of the forecast in Figure 7.
FIGURE_7_ROW = ("b", False, 60)


def _format_interval(mean, lower_error, upper_error):
    return f"{mean:.0f} +{upper_error:.0f} -{lower_error:.0f}"


def reproduce_table_iv(output_directory, cache):
    """Save Figure 7, and return Table IV as text."""
    rows = [["Table IV", "Fisher", "paper", "DALI", "paper", "Exact", "paper", "calls", "verdict"]]
    for key, (paper_fisher, paper_dali, paper_exact) in TABLE_IV.items():
        experiment, has_bao, mnu_mev = key
        result = run_table_iv_row(experiment, has_bao, mnu_mev, cache)
        marginals = {kind: by_name["mnu"] for kind, by_name in result.marginals.items()}
        rows.append(
            [
                f"{experiment.upper()}{' + BAO' if has_bao else ''}, {mnu_mev} meV",
                f"{1000 * marginals['fisher'].std:.1f}",
                str(paper_fisher),
                _format_interval(*get_interval_mev(marginals["dali"])),
                _format_interval(*paper_dali),
                _format_interval(*get_interval_mev(marginals["exact"])),
                _format_interval(*paper_exact),
                str(result.outcome.reference_posterior.call_count),
                result.verdict.fisher,
            ]
        )
        if key == FIGURE_7_ROW:
            save_figure(result.plot(), f"{output_directory}/figure_7")
    return format_text_table(rows)


def _draw_figure_1(result):
    """Return the contours of H0 and Omega_m for the `result` of bao_wcdm.yaml."""
    samples = {kind: root for kind, root in result.getdist().items() if kind in POSTERIOR_COLORS}
    plotter = plots.get_single_plotter(width_inch=5)
    plotter.plot_2d(
        list(samples.values()),
        "H0",
        "omegam",
        filled=[True, False, False],
        colors=[POSTERIOR_COLORS[kind] for kind in samples],
        ls=[POSTERIOR_LINE_STYLES[kind] for kind in samples],
    )
    plotter.add_legend([POSTERIOR_TITLES[kind] for kind in samples], legend_loc="upper left")
    return plotter.fig


def reproduce_contour_figures(output_directory, quasar_file):
    """Save Figures 1-6, 8 and 9. `quasar_file` is None to use the table of cobaya-install."""
    for number, name in TRIANGLE_PLOT_EXAMPLES.items():
        info = load_forecast_example(name)
        if name.startswith("quasars") and quasar_file:
            info["likelihood"] = {"cobaya_dali.Quasars": {"data_file": quasar_file}}
        result = cobaya_dali.forecast(info)
        save_figure(result.plot(), f"{output_directory}/figure_{number}")
        if name == "bao_wcdm":
            save_figure(_draw_figure_1(result), f"{output_directory}/figure_1")


def reproduce_table_v():
    """Return Table V as text, with one row for each of four seeds."""
    rows = [["Table V", "var H0, exact", "DALI", "Fisher", "var Omega_m, exact", "DALI", "Fisher"]]
    for seed in range(1, 5):
        result = cobaya_dali.forecast(load_forecast_example("bao_lcdm"), cheap=False, seed=seed)
        variances = [
            f"{result.marginals[kind][name].std ** 2:.4g}"
            for name in ("H0", "omegam")
            for kind in ("exact", "dali", "fisher")
        ]
        rows.append([f"seed {seed}", *variances])
    return format_text_table(rows)


def reproduce_toy_figures(output_directory):
    """Save Figures 10 and 11."""
    for number, name in TOY_EXAMPLES.items():
        info = load_forecast_example(name)
        posterior = cobaya_dali.forecast(info).outcome.diagnostics.posterior
        model = get_model({block: info[block] for block in ("likelihood", "params")})
        points = np.linspace(posterior.priors.lower, posterior.priors.upper, 400)
        chi2_curves = {
            "exact": np.array([-2 * model.loglike(point)[0] for point in points]),
            "dali": posterior.compute_chi2(points),
            "fisher": posterior.compute_fisher_chi2(points),
        }
        figure = Figure(figsize=(5, 3.6), layout="constrained")
        axes = figure.add_subplot(xlabel="$a$", ylabel=r"$\ln P$", ylim=(-6, 0.3))
        for kind, chi2 in chi2_curves.items():
            style = {"color": POSTERIOR_COLORS[kind], "lw": 2, "label": POSTERIOR_TITLES[kind]}
            axes.plot(points, -chi2 / 2, POSTERIOR_LINE_STYLES[kind], **style)
        axes.legend(frameon=False)
        save_figure(figure, f"{output_directory}/figure_{number}")


def main():
    """Write the figures and tables.txt to the output directory, and print the tables."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reproduce", description=__doc__)
    parser.add_argument("--output-directory", default="chains/paper")
    parser.add_argument("--cache", default="chains/theory_cache")
    parser.add_argument("--quasars", help="the quasar table, if cobaya-install has not fetched it")
    parser.add_argument("--skip-cmb", action="store_true", help="leave out the six CMB forecasts")
    arguments = parser.parse_args()
    reproduce_toy_figures(arguments.output_directory)
    reproduce_contour_figures(arguments.output_directory, arguments.quasars)
    tables = [reproduce_table_v()]
    if not arguments.skip_cmb:
        tables.append(reproduce_table_iv(arguments.output_directory, arguments.cache))
    text = "\n\n".join(tables)
    print(text)
    Path(arguments.output_directory, "tables.txt").write_text(text + "\n")


if __name__ == "__main__":
    main()
