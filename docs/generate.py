"""Write the option reference from the components' defaults files, and draw the manual's figures."""

import re
from pathlib import Path

import numpy as np
from cobaya.yaml import yaml_load_file

import cobaya_dali
from cobaya_dali.physics.cmb.foregrounds import CORRELATED_FOREGROUNDS, FOREGROUND_CLASSES
from cobaya_dali.report.figures.style import POSTERIOR_COLORS

DOCS_DIRECTORY = Path(__file__).parent
PACKAGE_DIRECTORY = Path(cobaya_dali.__file__).parent
EXAMPLE_PATH = DOCS_DIRECTORY.parent / "yaml_examples" / "hz_wcdm.yaml"
INTRODUCTION = """# Options

This page is generated from the components' defaults files. `cobaya-doc cobaya_dali.NAME`
prints one of those, and `cobaya-bib cobaya_dali.NAME` the papers to cite.
"""
NUISANCE_INTRODUCTION = """## Nuisance parameters

`MockCMB` takes these in `params`, fixed or sampled. Any other keeps its default, and a sampled one
is at its default in the mock unless `fiducial` names it. A real experiment's preset samples those
that `data/cmb_nuisance.yaml` in the package lists for its spectra.
"""
# Matches text in backquotes or in braces, which is formatted as code.
CODE_PATTERN = r"`[^`]*`|\{[^{}]*(\{[^{}]*\}[^{}]*)*\}"
# Matches a top-level option as (preceding comment lines, name, default).
OPTION_PATTERN = re.compile(r"((?:^#.*\n)*)^(\w+): *(.*)", re.MULTILINE)
# The delta chi-square of the 1 and 2 sigma contours of two parameters.
CONTOUR_DELTA_CHI2 = [2.30, 6.18]


def _convert_comment_to_markdown(comment):
    """Join the lines of a YAML comment into text that is safe in a Markdown table."""
    text = " ".join(line.lstrip("# ") for line in comment.splitlines()).replace("|", r"\|")
    return re.sub(CODE_PATTERN, lambda match: f"`{match[0].strip('`')}`", text).strip()


def _format_component(path):
    """Return the section for one defaults file: its header comment and a table of its options."""
    header, _, body = path.read_text().partition("\n\n")
    lines = [f"### {path.stem}", "", _convert_comment_to_markdown(header), ""]
    lines += ["| Option | Default | Meaning |", "|---|---|---|"]
    for comment, name, default in OPTION_PATTERN.findall(body):
        default_cell = f"`{default}`" if default else ""
        lines.append(f"| `{name}` | {default_cell} | {_convert_comment_to_markdown(comment)} |")
    return "\n".join(lines) + "\n"


def _format_nuisance_table():
    """Return the table of MockCMB's nuisance parameters and their defaults."""
    titles = {foreground: f"`{name}`" for name, foreground in FOREGROUND_CLASSES.items()}
    for correlation, pair in CORRELATED_FOREGROUNDS.items():
        titles[correlation] = " and ".join(sorted(map(titles.get, pair)))
    lines = ["| With | Parameters and defaults |", "|---|---|"]
    for foreground, title in titles.items():
        defaults = ", ".join(f"`{name}` = {value}" for name, value in foreground.defaults.items())
        lines.append(f"| {title} | {defaults} |")
    lines.append(
        "| `frequencies_ghz` | `calibration_1` = 1, `beam_error_1` = 0, and so on by channel |"
    )
    return "\n".join(lines) + "\n"


def build_option_reference():
    """Return the content of reference/options.md."""
    sections = [INTRODUCTION]
    for kind in ("samplers", "likelihoods", "theories"):
        paths = sorted((PACKAGE_DIRECTORY / kind).glob("*.yaml"))
        sections += [f"## {kind.title()}\n", *map(_format_component, paths)]
    return "\n".join([*sections, NUISANCE_INTRODUCTION, _format_nuisance_table()])


def _compute_contour_curvature(delta_chi2):
    """Return a grid that is negative where contours below a `delta_chi2` of 12 are concave."""
    dy, dx = np.gradient(delta_chi2)
    dxy, dxx = np.gradient(dx)
    dyy = np.gradient(dy)[0]
    return np.where(delta_chi2 < 12, dxx * dy**2 + dyy * dx**2 - 2 * dxy * dx * dy, 1)


def draw_method_figure():
    """Draw the Fisher, DALI and emulated contours of one example over its true posterior."""
    from matplotlib.figure import Figure

    info = yaml_load_file(str(EXAMPLE_PATH))
    info["params"]["omegam"] = 0.32
    result = cobaya_dali.forecast(info, cheap=False)
    dali_posterior = result.outcome.diagnostics.posterior
    problem = result.compute_fisher.args[0]
    hubble_range = (52, 100)
    w_range = (-3.6, -0.2)
    x, y = np.meshgrid(np.linspace(*hubble_range, 160), np.linspace(*w_range, 160))
    points = np.column_stack([x.ravel(), y.ravel()])

    def evaluate_on_grid(compute_chi2):
        return (compute_chi2(points) - compute_chi2(dali_posterior.center[None])).reshape(x.shape)

    true_chi2 = evaluate_on_grid(problem.with_source(None).compute_chi2)
    dali_chi2 = evaluate_on_grid(dali_posterior.compute_chi2)
    fisher_chi2 = evaluate_on_grid(dali_posterior.compute_fisher_chi2)
    density = result.getdist()["exact"].get2DDensityGridData("H0", "w", num_plot_contours=2)

    figure = Figure(figsize=(10, 3.5), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    titles = "Fisher: first derivatives", "DALI: second derivatives", "Exact: tested by real calls"
    for axes, title in zip(panels, titles):
        axes.contourf(x, y, true_chi2, [-1, *CONTOUR_DELTA_CHI2], colors=["0.7", "0.87"])
        axes.set(title=title, xlabel="$H_0$ [km/s/Mpc]", xlim=hubble_range, ylim=w_range)
    fisher_axes, dali_axes, exact_axes = panels
    fisher_axes.set_ylabel("$w$")
    fisher_axes.contour(x, y, fisher_chi2, CONTOUR_DELTA_CHI2, colors=POSTERIOR_COLORS["fisher"])
    dali_axes.contour(x, y, dali_chi2, CONTOUR_DELTA_CHI2, colors=POSTERIOR_COLORS["dali"])
    curvature = _compute_contour_curvature(dali_chi2)
    hatching = dali_axes.contourf(x, y, curvature, [-np.inf, 0], colors="none", hatches=["..."])
    hatching.set(edgecolor=POSTERIOR_COLORS["concave"], linewidth=0)
    exact_axes.contour(
        density.x, density.y, density.P, density.contours[::-1], colors=POSTERIOR_COLORS["exact"]
    )
    exact_axes.plot(*problem.store.get_points().T, ".k", ms=4, label="Theory calls")
    exact_axes.legend(loc="upper right", handletextpad=0)
    return figure


if __name__ == "__main__":
    figure_directory = DOCS_DIRECTORY / "figures"
    (DOCS_DIRECTORY / "reference" / "options.md").write_text(build_option_reference())
    draw_method_figure().savefig(figure_directory / "method.png", dpi=110)
    example = cobaya_dali.forecast(yaml_load_file(str(EXAMPLE_PATH)))
    example.plot().savefig(figure_directory / "staircase.png", dpi=90, bbox_inches="tight")
